"""Questions about paths that need no look at the disk."""


def is_below(path: str, folder: str) -> bool:
    """Whether a path is the folder, or lies in it. Links and `..` are not followed."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")
