"""What the Hub allows, and how we keep within it. Planning reads this too, so it imports nothing."""

from __future__ import annotations

COMMIT_LIMIT = 128  # an hour; the Hub does not publish it, and this is the lowest that its refusals have named
COMMITS_PER_HOUR = 100.0  # what the runs of one machine allow themselves
BURST = 20  # on top of that, which leaves a few for last saves
PACE_S = 300.0  # between a run's heartbeats, and between its checkpoints


def bucket_advice(uri: str) -> str | None:
    """Why the URI is refused and what to write instead, if it names a bucket on the Hub."""
    if not f"{uri}/".startswith("hf://buckets/"):
        return None
    owner, _, path = uri[len("hf://buckets/") :].partition("/")
    return (
        f"{uri} is a bucket on the Hub, which is reached through its S3 gateway. Write s3://{path or 'BUCKET'}, with "
        f"the endpoint https://s3.hf.co/{owner or 'OWNER'} (storage.endpoint_url or --endpoint-url), and export S3 "
        "credentials generated from your token as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
    )
