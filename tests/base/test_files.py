"""Results that span several files are replaced atomically."""

import errno
import itertools
import os

import pytest
from support.devices import prepare_device_session, prepare_tiny_session

from micro import MicroError
from micro.base.files import write_files
from micro.export.folder import export_c, export_micropython


def read_tree(directory):
    return {str(path.relative_to(directory)): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def contents(tmp_path):
    for name in ("first", "deleted", "last", "unrelated"):
        (tmp_path / name).write_text(f"old {name}")
    new_contents = {"first": "1", "created": b"2", "deleted": None, "absent": None, "last": "3"}
    return {tmp_path / name: content for name, content in new_contents.items()}


def test_files_are_replaced_created_and_deleted(tmp_path, contents):
    (tmp_path / "first").chmod(0o600)
    write_files(contents)
    assert read_tree(tmp_path) == {"first": b"1", "created": b"2", "last": b"3", "unrelated": b"old unrelated"}
    assert (tmp_path / "first").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("function_name", ["fsync", "replace"])
@pytest.mark.parametrize("failing_call", range(3))
@pytest.mark.parametrize("is_interrupt", [False, True])
def test_a_failure_at_any_call_changes_no_file(
    tmp_path, monkeypatch, contents, function_name, failing_call, is_interrupt
):
    expected, function, call_indices = read_tree(tmp_path), getattr(os, function_name), itertools.count()

    def inject_failure(*arguments):
        is_failing = next(call_indices) == failing_call
        if is_failing and not is_interrupt:
            raise OSError(errno.ENOSPC, "No space left on device")
        function(*arguments)
        if is_failing:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, function_name, inject_failure)
    with pytest.raises(KeyboardInterrupt if is_interrupt else MicroError):
        write_files(contents)
    assert read_tree(tmp_path) == expected


def test_writing_follows_a_symbolic_link_and_deleting_does_not(tmp_path):
    for name in ("written", "deleted"):
        (tmp_path / f"{name}.target").write_text("old")
        (tmp_path / name).symlink_to(f"{name}.target")
    write_files({tmp_path / "written": "new", tmp_path / "deleted": None})
    assert read_tree(tmp_path) == {"written": b"new", "written.target": b"new", "deleted.target": b"old"}


@pytest.mark.parametrize("export", [export_c, export_micropython])
def test_an_export_that_exceeds_the_file_size_limit_leaves_the_old_export_intact(tmp_path, export):
    resource = pytest.importorskip("resource")
    export(prepare_device_session("regress_tanh", "sgd", 1), tmp_path)
    expected, session, limits = (
        read_tree(tmp_path),
        prepare_device_session("cnn_fashion"),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (16 << 10, limits[1]))
    try:
        with pytest.raises(MicroError, match="File too large"):
            export(session, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_tree(tmp_path) == expected


@pytest.mark.parametrize("arch", [None, "xtensawin"])
def test_an_export_deletes_stale_native_code_and_keeps_user_files(tmp_path, arch):
    pytest.importorskip("ziglang")
    session, users_files = prepare_tiny_session(), {"model_example.py": b"edited", "model/notes.txt": b"user content"}
    export_micropython(session, tmp_path / "old", arch="armv7m")
    for name, content in users_files.items():
        (tmp_path / "old" / name).write_bytes(content)
    export_micropython(session, tmp_path / "old", arch=arch)
    export_micropython(session, tmp_path / "new", arch=arch)
    assert read_tree(tmp_path / "old") == read_tree(tmp_path / "new") | users_files


def test_native_code_that_the_user_built_stays_until_its_source_changes(tmp_path):
    export_micropython(prepare_tiny_session(), tmp_path, arch="xtensawin")
    (native := tmp_path / "model/native.mpy").write_bytes(b"M\x06\x2b\x1f")
    export_micropython(prepare_tiny_session(seed=1), tmp_path, arch="xtensawin")
    assert native.exists()
    export_micropython(prepare_device_session("cnn_fashion"), tmp_path, arch="xtensawin")
    assert not native.exists()
