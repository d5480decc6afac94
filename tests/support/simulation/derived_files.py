"""Damages derived files, and clears the caches that would hide the damage from this process."""

from agent.pipeline.analysis.loading import anatomy_cache
from agent.storage import artifacts, tombstones


def clear_file_caches():
    """Forget the contents of files, as a new process has."""
    for module in (anatomy_cache, artifacts, tombstones):
        for value in vars(module).values():
            if hasattr(value, "cache_clear") and value.__module__ == module.__name__:
                value.cache_clear()


def damage_file(path, damage="truncate"):
    """Apply `damage` to the file at `path`: "truncate", "empty", "garble" or "delete"."""
    content = path.read_bytes()
    half = content[: len(content) // 2]
    # A backup may hold a hard link to the file.
    path.unlink()
    if damage != "delete":
        path.write_bytes({"truncate": half, "empty": b"", "garble": half + b"\xff" * 8}[damage])
    clear_file_caches()
