"""MicroPython's flash check, against MicroPython's own file systems on block devices in RAM."""

import pytest
from support.command import run_failing_command, run_json_command
from support.corpus import get_model_path, get_shared_file
from support.devices import prepare_device_session
from support.programs import require_micropython, run_program

from micro import Board
from micro.export.bundle import ExportBundle
from micro.export.folder import export_micropython
from micro.hardware.boards import find_board, load_boards
from micro.resources.footprint import estimate_board_footprint, measure_checkpoint

MLP = get_model_path("mlp_digits")
COPY_AND_SAVE = """
import os, sys, vfs, model

class BlockDevice:
    def __init__(self, size, block_bytes):
        self.content, self.block_bytes = bytearray(size), block_bytes

    def readblocks(self, block, buffer, offset=0):
        start = block * self.block_bytes + offset
        buffer[:] = memoryview(self.content)[start : start + len(buffer)]

    def writeblocks(self, block, buffer, offset=0):
        start = block * self.block_bytes + offset
        self.content[start : start + len(buffer)] = buffer

    def ioctl(self, operation, argument):
        return {4: len(self.content) // self.block_bytes, 5: self.block_bytes}.get(operation, 0)

filesystem, block_bytes = {"fat": (vfs.VfsFat, 512), "littlefs": (vfs.VfsLfs2, 4096)}[sys.argv[1]]
device = BlockDevice(int(sys.argv[2]), block_bytes)
filesystem.mkfs(device)
vfs.mount(filesystem(device), "/board")
try:
    os.mkdir("/board/model")
    for name in os.listdir("model"):
        with open("model/" + name, "rb") as source, open("/board/model/" + name, "wb") as copy:
            copy.write(source.read())
    trainer = model.Trainer()
    for _ in range(3):
        trainer.save("/board/model.ckpt")
    print("fits")
except OSError as error:
    print("ENOSPC" if error.errno == 28 else error)
"""


@pytest.mark.parametrize("filesystem_type", ["littlefs", "fat"])
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mlp_digits", {}),
        ("mlp_digits", {"optimizer": "sgd", "batch_size": 1, "train_last": 1}),
        ("conv1d_har", {"store": 10}),
        ("gru_seq", {}),
    ],
)
def test_the_estimate_holds_the_package_and_repeated_saves(tmp_path, filesystem_type, name, settings):
    pytest.importorskip("ziglang")
    session = prepare_device_session(name, **settings)
    export_micropython(session, tmp_path, arch="armv7emsp")
    board = Board("board", 1 << 20, 1 << 20, 1 << 20, "armv7emsp", filesystem=1 << 18, filesystem_type=filesystem_type)
    required_bytes = estimate_board_footprint(session.program, board, "micropython").flash_bytes

    def copy_and_save(size):
        output = run_program(
            require_micropython(), "-X", "heapsize=8M", "-c", COPY_AND_SAVE, filesystem_type, size, cwd=tmp_path
        )
        return output.splitlines()[-1]

    assert copy_and_save(required_bytes) == "fits"
    assert copy_and_save(required_bytes - (24 << 10)) == "ENOSPC"
    assert 0 <= measure_checkpoint(session.program)[0] - ExportBundle(session).checkpoint_bytes <= 2


def test_digits_do_not_fit_the_small_file_systems():
    checks = [check for check in run_json_command("plan", MLP)["boards"] if check["outcome"] == "too little flash"]
    assert {check["runtime"] for check in checks} == {"micropython"}
    assert {check["board"] for check in checks} == {"nano33ble", "blackpill", "pyboard", "f746-discovery", "openmv-h7"}
    command = ("plan", MLP, "--to", "micropython", "--board")
    assert "its file system has 114,688" in run_failing_command(*command, "pyboard")
    assert run_json_command(*command, "pyboard,filesystem=64M")["fits"]  # an SD card


def test_a_file_system_defaults_to_the_flash_and_shrinks_with_it():
    assert all(0 < board.filesystem < board.flash for board in load_boards().values())
    assert find_board("ram=96k,heap=64k,flash=512k").get_flash_bytes("micropython") == 512 << 10
    assert find_board("pico,flash=100k").get_flash_bytes("micropython") == 100 << 10
    assert find_board("pico").get_flash_bytes("c") == 2 << 20


def test_an_arena_cannot_span_the_regions_of_a_teensy():
    flags = get_shared_file("public/mlperf_ad01_float.tflite"), "--optimizer", "sgd", "--batch-size", 1
    assert 512 << 10 < run_json_command("plan", *flags, "--train-last", 5)["arena_bytes"] < 768 << 10
    assert "bytes of RAM" in run_failing_command("plan", *flags, "--train-last", 5, "--board", "teensy40")


@pytest.mark.parametrize(
    ("board", "store"), [("esp32-s3", 0), ("esp32-c6", 0), ("esp32-psram", 200), ("esp32-s3-psram", 600)]
)
def test_the_heap_of_an_esp32_grows(board, store):
    flags = ("--board", board, "--to", "micropython", "--store", store)
    assert run_json_command("plan", get_model_path("cnn_fashion"), *flags)["fits"]
