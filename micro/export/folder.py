"""Exports a prepared session to an output directory."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from micro.backends.micropython.native_kernels import MPY_SUBVERSION
from micro.base.errors import MicroError, OMStatus, require
from micro.base.files import PathLike, read_file, write_files
from micro.export.bundle import ExportBundle
from micro.export.c_trainer import generate_c_files
from micro.export.micropython_trainer import generate_micropython_files
from micro.hardware.architectures import ARCHITECTURES, SDK_ARCHITECTURES
from micro.session import Session

GENERATED_MARKER = "Written by microtrain"  # in every text file but the examples
XTENSAWIN_MPY_FLAGS = bytes([ARCHITECTURES["xtensawin"].mpy_number << 2 | MPY_SUBVERSION])  # byte 2 of the .mpy


def export_c(session: Session, folder: PathLike, name: str = "model") -> list[Path]:
    return write_export(folder, generate_c_files(ExportBundle(session, name)))


def export_micropython(session: Session, folder: PathLike, name: str = "model", arch: str | None = None) -> list[Path]:
    """With no `arch`, the package has only the plain kernels."""
    files = generate_micropython_files(ExportBundle(session, name), arch)
    native, source = Path(folder, name, "native.mpy"), f"{name}_native/native.c"
    # For such an `arch` the user builds native.mpy, which stays valid while its source is unchanged.
    is_sdk_module = arch in SDK_ARCHITECTURES and read_if_present(native)[2:3] == XTENSAWIN_MPY_FLAGS
    is_user_built = is_sdk_module and read_if_present(Path(folder, source)) == str(files[source]).encode()
    return write_export(folder, files, stale_paths=[] if is_user_built else [native])


def read_if_present(path: Path) -> bytes:
    return read_file(path) if path.is_file() else b""


def is_exported(path: Path, is_text: bool) -> bool:
    """A binary file has no GENERATED_MARKER, so this checks its package's __init__.py."""
    return GENERATED_MARKER.encode() in read_if_present(path if is_text else path.with_name("__init__.py"))


def write_export(directory: PathLike, files: Mapping[str, str | bytes], stale_paths: Sequence[Path] = ()) -> list[Path]:
    """Atomically replaces an earlier export, and deletes its binary files in `stale_paths`.

    An existing example file is kept, since the user may have edited it.
    """
    contents = {Path(directory, name): content for name, content in files.items()}
    changes: dict[Path, str | bytes | None] = {}
    for path, content in contents.items():
        if isinstance(content, str) and GENERATED_MARKER not in content and path.exists():
            continue
        message = f"{path} is not from an export: choose another output directory or `name`"
        require(not path.is_file() or is_exported(path, isinstance(content, str)), message, OMStatus.FILE_ERROR)
        changes[path] = content
    changes |= {path: None for path in stale_paths if path not in contents and is_exported(path, is_text=False)}
    try:
        for path in contents:
            path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MicroError(f"cannot create directory {error.filename}: {error.strerror}", OMStatus.FILE_ERROR) from error
    write_files(changes)
    return list(contents)
