"""Reads and atomically writes whole files, translating OSError to MicroError."""

import os
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from micro.base import limits
from micro.base.errors import MicroError, OMStatus

PathLike = str | os.PathLike[str]


@contextmanager
def translate_os_errors(action: str, path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MicroError(f"cannot {action} {path}: {error.strerror or error}", OMStatus.FILE_ERROR) from error


def read_file(path: PathLike) -> bytes:
    with translate_os_errors("read", path), Path(path).open("rb") as file:
        limits.FILE_BYTES.check(size := Path(path).stat().st_size)
        return file.read(size or limits.FILE_BYTES.maximum)  # a device or a pipe has no size to check


def write_file(path: PathLike, content: bytes | str) -> None:
    """Writes atomically: after any failure, `path` has either its old content or all of the new."""
    write_files({path: content})


def write_files[Key: PathLike](contents: Mapping[Key, bytes | str | None]) -> None:
    """Replaces all of the files, or after an error or an interrupt none. A content of None deletes its file.

    Everything that needs disk space is staged first, so the commit and the rollback only rename and unlink.
    """
    changes = [FileChange(path, content) for path, content in contents.items()]
    with ExitStack() as cleanup:
        for change in changes:
            cleanup.callback(change.delete_temporary_files)
            change.stage(with_backup=len(changes) > 1)
        with ExitStack() as rollback:
            for change in changes:
                rollback.callback(change.roll_back)
                change.commit()
            rollback.pop_all()


class FileChange:
    """One file of `write_files`. Writing follows a symbolic link, and deleting removes the link itself."""

    def __init__(self, path: PathLike, content: bytes | str | None) -> None:
        self.path, self.content = path, content.encode() if isinstance(content, str) else content
        self.target = Path(path).absolute() if content is None else Path(path).resolve()
        self.staged, self.backup = (self.target.parent / f".microtrain-{secrets.token_hex(8)}" for _ in range(2))
        self.existed = os.path.lexists(self.target)

    def stage(self, with_backup: bool) -> None:
        with translate_os_errors("write", self.path):
            if self.target.exists() and not self.target.is_file():  # Renaming would replace a device or a pipe.
                raise MicroError(f"cannot write {self.path}: it is not a regular file", OMStatus.FILE_ERROR)
            if self.content is not None:
                self.staged.touch(self.target.stat().st_mode & 0o777 if self.existed else 0o666, exist_ok=False)
                with self.staged.open("wb") as file:
                    file.write(self.content)
                    file.flush()
                    os.fsync(file.fileno())
            if with_backup and self.existed:  # A copy: FAT has no hard links, and a rename would leave no target.
                shutil.copy2(self.target, self.backup, follow_symlinks=False)

    def commit(self) -> None:
        with translate_os_errors("write", self.path):
            if self.content is None:
                self.target.unlink(missing_ok=True)
            else:
                self.staged.replace(self.target)

    def roll_back(self) -> None:
        with translate_os_errors("write", self.path):
            if self.staged.exists():  # not committed
                return
            if os.path.lexists(self.backup):
                self.backup.replace(self.target)
            elif not self.existed:
                self.target.unlink(missing_ok=True)

    def delete_temporary_files(self) -> None:
        with translate_os_errors("write", self.path):
            self.staged.unlink(missing_ok=True)
            self.backup.unlink(missing_ok=True)
