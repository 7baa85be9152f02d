"""The checked-in plans are those that the compiler makes today."""

import json

import pytest
from support.command import run_json_command

from micro import examples
from tools import rebuild_plans

STALE = "run python tools/rebuild_plans.py"


@pytest.fixture(scope="module")
def reports():
    return rebuild_plans.build_bundled_reports()


def test_plans_are_fresh(reports):
    stored = {path.name: path.read_text("utf-8") for path in rebuild_plans.PLANS_DIRECTORY.glob("[!.]*")}
    assert stored == rebuild_plans.render_plan_files(reports), STALE


def test_picture_is_fresh(reports):
    stamp = rebuild_plans.compute_image_stamp(reports[rebuild_plans.IMAGE_PLAN])
    assert stamp.encode() in rebuild_plans.IMAGE_PATH.read_bytes(), STALE


def test_plans_are_what_the_command_gives(reports):
    built = json.loads(rebuild_plans.render_plan_files(reports)["cnn_fashion-sgd-1.json"])
    assert built == run_json_command("plan", examples.CNN_FASHION, "--optimizer", "sgd", "--batch-size", 1)
