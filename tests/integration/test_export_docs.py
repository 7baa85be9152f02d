"""The examples of the pages on devices run. The unix port and a directory substitute for the board."""

import pytest
from support.corpus import ROOT
from support.documentation import run_examples


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("c.md", ["self-test passed", '"matches_host": true']),
        ("micropython.md", ["self-test passed", "That was gesture 2", "after 100 steps"]),
        ("streaming.md", ["row streaming", "self-test passed", "Learned an image of 28 rows"]),
        ("checkpoints.md", ["Saved trained.tflite"]),
    ],
)
def test_examples_run(page, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = run_examples((ROOT / "docs" / page).read_text("utf-8"))
    assert [text for text in expected if text not in printed] == []
