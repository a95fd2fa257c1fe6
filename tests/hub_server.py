"""A Hugging Face Hub on loopback, with as much of its API as the real client needs to read and commit (no Xet)."""

import base64
import contextlib
import hashlib
import json
import re
import threading
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

USER = "tester"
TOKEN = "hf_write"
READ_TOKEN = "hf_read"


@dataclass(frozen=True)
class File:
    data: bytes
    lfs: bool = False

    @property
    def oid(self):
        return hashlib.sha1(b"blob %d\0" % len(self.data) + self.data).hexdigest()

    @property
    def sha256(self):
        return hashlib.sha256(self.data).hexdigest()


@dataclass(frozen=True)
class Commit:
    repo: str
    sha: str
    title: str
    files: dict  # the whole tree after it
    changed: tuple = ()


@dataclass(frozen=True)
class Repo:
    private: bool
    log: list


@dataclass(frozen=True)
class Reply:
    status: int
    body: object = b""
    headers: dict = field(default_factory=dict)


@dataclass
class Fault:
    request: str
    times: int
    status: int
    headers: dict
    how: str
    call: object


def refusal(status, message, code=None):
    return Reply(status, {"error": message}, {"X-Error-Message": message, **({"X-Error-Code": code} if code else {})})


class Hub:
    """Repos are named `owner/name` or `datasets/owner/name`."""

    user, token, read_token = USER, TOKEN, READ_TOKEN

    def __init__(self, url):
        self.url = url
        self.env = {
            "HF_ENDPOINT": url,
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        self.tokens = {TOKEN: {"role": "write"}, READ_TOKEN: {"role": "read"}}
        self.repos = {}
        self.objects = {}
        self.commits = []  # those that clients made
        self.commit_lines = []  # what they sent for each, parsed
        self.requests = []  # "METHOD /path"
        self.ranges = []  # where each download of a range began
        self.faults = []
        self.page_size = 50
        self.lfs_from = 64 * 1024
        self.lock = threading.RLock()
        self.closing = threading.Event()

    def fail(self, request, status=503, *, times=1, headers=None, how="refuse", call=None):
        """Spoil the next requests whose "METHOD /path" the regex is found in.

        `how`: "refuse" answers with the status; "landed" does the work and then answers so; "hang" does the work and
        never answers; "cut" sends half the body; "corrupt" changes a byte; "call" runs `call()` first, and no more.
        """
        self.faults.append(Fault(request, times, status, headers or {}, how, call))

    def count(self, request):
        return sum(bool(re.search(request, line)) for line in self.requests)

    def files(self, repo):
        return {path: file.data for path, file in self.repos[repo].log[-1].files.items()}

    def put(self, repo, files, private=True):
        """Commit as somebody else would have, making the repo if need be. Returns the commit's hash."""
        with self.lock:
            if repo not in self.repos:
                self._make(repo, private)
            added = {path: File(data, self._is_lfs(path, len(data))) for path, data in files.items()}
            return self._append(repo, "put", {**self.repos[repo].log[-1].files, **added}, files).sha

    def take_fault(self, line):
        with self.lock:
            self.requests.append(line)
            for fault in self.faults:
                if fault.times > 0 and re.search(fault.request, line):
                    fault.times -= 1
                    return fault
        return None

    def answer(self, method, target, token, body):
        url = urlsplit(target)
        access = self.tokens.get(token)
        if match := re.fullmatch(r"/lfs/(\w+)", url.path):
            return self._object(method, match[1], body)
        if token and not access:
            return refusal(401, "Invalid credentials in Authorization header")
        if url.path == "/api/whoami-v2":
            who = {"type": "user", "name": USER, "orgs": [], "auth": {"type": "access_token", "accessToken": access}}
            return Reply(200, who) if access else refusal(401, "Invalid username or password.")
        if url.path == "/api/validate-yaml":
            return Reply(200, {"errors": [], "warnings": []})
        if url.path == "/api/repos/create":
            return self._create(json.loads(body), access)
        match = re.fullmatch(
            r"/api/(?:models/|(datasets/))([^/]+/[^/]+)(?:/(\w+)/([^/]+)(?:/(.*))?)?", url.path
        ) or re.fullmatch(r"/(datasets/)?([^/]+/[^/]+?)(?:\.git)?/(resolve|info)/([^/]+)/(.*)", url.path)
        if not match:
            return refusal(404, "No such route")
        name, verb, path = (match[1] or "") + match[2], match[3] or "revision", unquote(match[5] or "")
        repo = self.repos.get(name)
        if repo is None or (repo.private and not self._owns(name, access)):
            return refusal(404 if access else 401, "Repository not found", "RepoNotFound")
        if method == "POST" and not (self._owns(name, access) and access["role"] != "read"):
            return refusal(403 if access else 401, "You need a write token for this repository")
        if verb == "info":
            return self._batch(json.loads(body))
        revision = unquote(match[4] or "main")
        at = repo.log[-1] if revision == "main" else next((one for one in repo.log if one.sha == revision), None)
        if at is None:
            return refusal(404, "Invalid rev id", "RevisionNotFound")
        if verb == "revision":
            siblings = [{"rfilename": path} for path in at.files]
            return Reply(200, {"id": match[2], "sha": at.sha, "private": repo.private, "siblings": siblings})
        if verb == "commits":
            date = "2025-01-01T00:00:00.000Z"
            log = [{"id": one.sha, "title": one.title, "message": "", "authors": [], "date": date} for one in repo.log]
            return self._page(log[::-1], url)
        if verb == "tree":
            return self._tree(at, path, url)
        if verb == "resolve":
            return self._resolve(at, path, method)
        if verb == "preupload":
            return Reply(200, {"files": [self._mode(at, file) for file in json.loads(body)["files"]]})
        if verb == "commit":
            return self._commit(at, [json.loads(line) for line in body.splitlines()])
        return refusal(404, "No such route")

    def _owns(self, name, access):
        return bool(access) and name.split("/")[-2] == USER

    def _is_lfs(self, path, size):
        return size >= self.lfs_from or path.endswith((".pt", ".bin", ".safetensors"))

    def _make(self, name, private):
        self.repos[name] = Repo(private, [])
        self._append(name, "initial commit", {".gitattributes": File(b"*.bin filter=lfs\n")}, ())

    def _append(self, name, title, files, changed):
        commit = Commit(name, hashlib.sha1(uuid.uuid4().bytes).hexdigest(), title, files, tuple(changed))
        self.repos[name].log.append(commit)
        return commit

    def _create(self, asked, access):
        name = f"{asked.get('organization') or USER}/{asked['name']}"
        name = f"datasets/{name}" if asked.get("type") == "dataset" else name
        if not self._owns(name, access) or access["role"] == "read":
            return refusal(403 if access else 401, "You don't have the rights to create a repo in this namespace")
        if name in self.repos:
            return Reply(409, {"error": "You already created this repo", "url": f"{self.url}/{name}"})
        self._make(name, bool(asked.get("private")) or asked.get("visibility") == "private")
        return Reply(200, {"url": f"{self.url}/{name}"})

    def _page(self, rows, url):
        query = parse_qs(url.query)
        start = int(query.get("cursor", ["0"])[0])
        end = start + self.page_size
        link = f'<{self.url}{url.path}?recursive={query.get("recursive", ["false"])[0]}&cursor={end}>; rel="next"'
        return Reply(200, rows[start:end], {"Link": link} if end < len(rows) else {})

    def _tree(self, at, folder, url):
        recursive = parse_qs(url.query).get("recursive", [""])[0].lower() in ("true", "1")
        prefix, rows = f"{folder}/" if folder else "", {}
        for path, file in sorted(at.files.items()):
            if not path.startswith(prefix):
                continue
            parts = path[len(prefix) :].split("/")
            for depth in range(1, len(parts) if recursive else min(2, len(parts))):
                inner = prefix + "/".join(parts[:depth])
                rows[inner] = {"type": "directory", "path": inner, "oid": "0" * 40, "size": 0}
            if recursive or len(parts) == 1:
                rows[path] = {"type": "file", "path": path, "oid": file.oid, "size": len(file.data)}
                if file.lfs:
                    rows[path]["lfs"] = {"oid": file.sha256, "size": len(file.data), "pointerSize": 130}
        if folder and not rows:
            return refusal(404, "Entry not found", "EntryNotFound")
        return self._page(list(rows.values()), url)

    def _resolve(self, at, path, method):
        file = at.files.get(path)
        if file is None:
            return refusal(404, "Entry not found", "EntryNotFound")
        headers = {"ETag": f'"{file.sha256 if file.lfs else file.oid}"', "X-Repo-Commit": at.sha}
        if file.lfs and method == "GET":
            self.objects[file.sha256] = file.data
            return Reply(302, b"", {**headers, "Location": f"{self.url}/lfs/{file.sha256}"})
        return Reply(200, file.data, headers)

    def _mode(self, at, asked):
        old = at.files.get(asked["path"])
        mode = "lfs" if self._is_lfs(asked["path"], asked["size"]) else "regular"
        oid = old and (old.sha256 if old.lfs else old.oid)
        return {"path": asked["path"], "uploadMode": mode, "shouldIgnore": False, "oid": oid}

    def _batch(self, asked):
        for one in asked["objects"]:
            if one["oid"] not in self.objects:
                one["actions"] = {"upload": {"href": f"{self.url}/lfs/{one['oid']}"}}
        return Reply(200, {"transfer": "basic", "objects": asked["objects"]})

    def _object(self, method, oid, body):
        if method != "PUT":
            return Reply(200, self.objects[oid])
        if hashlib.sha256(body).hexdigest() != oid:
            return refusal(400, "The content does not match its SHA-256")
        self.objects[oid] = body
        return Reply(200)

    def _commit(self, at, lines):
        header, files = lines[0]["value"], dict(at.files)
        if header.get("parentCommit", at.sha) != at.sha:
            return refusal(412, "A commit has happened since. Please refresh and try again.")
        for line in lines[1:]:
            kind, value = line["key"], line["value"]
            if kind == "file":
                files[value["path"]] = File(base64.b64decode(value["content"]))
            elif kind == "lfsFile":
                if value["oid"] not in self.objects:
                    return refusal(400, "An LFS pointer points to a file that does not exist")
                files[value["path"]] = File(self.objects[value["oid"]], lfs=True)
            elif kind == "deletedFolder":
                files = {key: file for key, file in files.items() if not key.startswith(value["path"].strip("/") + "/")}
            elif files.pop(value["path"], None) is None:
                return refusal(404, "A file with this name doesn't exist", "EntryNotFound")
        commit = self._append(at.repo, header["summary"], files, [line["value"]["path"] for line in lines[1:]])
        self.commits.append(commit)
        self.commit_lines.append(lines)
        return Reply(200, {"commitOid": commit.sha, "commitUrl": f"{self.url}/{at.repo}/commit/{commit.sha}"})


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):  # tests kill their clients
            super().handle()

    def serve(self):
        hub, body = self.server.hub, self.body()
        fault = hub.take_fault(f"{self.command} {unquote(urlsplit(self.path).path)}")
        how = fault.how if fault else None
        if how == "call":
            fault.call()
        if how != "refuse":
            token = self.headers.get("Authorization", "").removeprefix("Bearer ")
            with hub.lock:
                reply = hub.answer(self.command, self.path, token, body)
        if how in ("refuse", "landed"):
            reply = Reply(
                fault.status, {"error": fault.headers.get("X-Error-Message", "injected fault")}, fault.headers
            )
        elif reply.status == 200 and (asked := re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))):
            start, size = int(asked[1]), len(reply.body)
            hub.ranges.append(start)
            reply = Reply(206, reply.body[start:], {"Content-Range": f"bytes {start}-{size - 1}/{size}"})
        if how in ("hang", "cut"):
            self.close_connection = True
        if how == "hang":
            hub.closing.wait()
            return
        raw = isinstance(reply.body, bytes)
        data = reply.body if raw else json.dumps(reply.body).encode()
        if how == "corrupt" and data:
            data = bytes([data[0] ^ 1]) + data[1:]
        self.send_response(reply.status)
        kind = "application/octet-stream" if raw else "application/json"
        for name, value in {"Content-Type": kind, "Content-Length": len(data), **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data[: len(data) // 2] if how == "cut" else data)

    def body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.exactly(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while not chunks or chunks[-1]:
            chunks.append(self.exactly(int(self.rfile.readline().strip() or b"0", 16) + 2)[:-2])
        return b"".join(chunks)

    def exactly(self, size):
        data = self.rfile.read(size)
        if len(data) < size:
            raise ConnectionError("the client went away")
        return data

    do_GET = do_HEAD = do_POST = do_PUT = serve


class Server(ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def serve_hub():
    """The caller applies `.env`. Xet is also turned off in this process, whose client may have read it already."""
    with Server(("127.0.0.1", 0), Handler) as server, mock.patch("huggingface_hub.constants.HF_HUB_DISABLE_XET", True):
        server.hub = Hub(f"http://127.0.0.1:{server.server_port}")
        thread = threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True)
        thread.start()
        try:
            yield server.hub
        finally:
            server.hub.closing.set()
            server.shutdown()
            thread.join()
