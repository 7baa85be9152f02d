"""Locates the cache of compiled code. HOME can be unset or read-only, as in a container or a service."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path


def find_cache_directory(name: str) -> Path | None:
    """Returns a writable directory in the user's cache, or else in the temporary directory, or else None."""
    for get_root in (user_cache_path, create_private_temporary_directory):
        with suppress(OSError, RuntimeError):  # RuntimeError means that the user has no home directory.
            if (directory := get_root() / name).is_absolute():
                directory.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=directory).close()
                return directory
    return None


def create_private_temporary_directory() -> Path:
    """Cached code is executed, so no other user may be able to write it."""
    if os.name == "nt":  # Each user has a temporary directory.
        return Path(tempfile.gettempdir())
    directory = Path(tempfile.gettempdir(), f"microtrain-{os.getuid()}")
    directory.mkdir(0o700, exist_ok=True)
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{directory} is writable by other users")
    return directory
