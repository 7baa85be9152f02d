"""The HTML report, and users' text in every report."""

import re
from html.parser import HTMLParser

import pytest
from support.command import run_command, run_json_command
from support.corpus import get_model_path

import micro

ODD_NAME = '<b id="x">&lt $\\frac{$ {{ 7 }} [red]\x1b[2J\n名'
SHOWN_AS = ODD_NAME.replace("\x1b", "\\x1b").replace("\n", "\\n")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.source, self.tags, self.attributes, self.texts = path.read_text("utf-8"), [], [], []
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes += attributes

    def handle_data(self, text):
        self.texts.append(text)

    def says(self, words):
        return any(words in text for text in self.texts)


@pytest.mark.parametrize("name", ["cnn_fashion", "lstm_seq_fused"])
def test_page_is_complete_and_self_contained(name, tmp_path):
    plan = run_json_command("plan", get_model_path(name), "--html", tmp_path / "plan.html")
    page = Page(tmp_path / "plan.html")
    assert page.tags.count("svg") == 2
    assert not {"script", "link", "img", "iframe"} & set(page.tags)
    assert all(value.startswith("#") for key, value in page.attributes if key.endswith(("href", "src")))
    assert not re.search(r"url\((?!#)|@import", page.source)
    assert page.says(f"peak: {plan['lower_bound_bytes']:,} bytes live")
    assert all(page.says(board["title"]) for board in plan["boards"])
    for buffer in plan["buffers"]:
        assert page.says(f"{buffer['size']:,} bytes at 0x{buffer['offset']:x}"), "it is missing from the plot"


def test_page_of_a_failed_fit_has_the_suggestions(tmp_path):
    outcome = run_command("plan", get_model_path("cnn_fashion"), "--ram", "52k", "--html", tmp_path / "plan.html")
    page = Page(tmp_path / "plan.html")
    assert outcome.status == 1
    assert page.says("Does not fit") and page.says("--optimizer sgd")


def test_names_stay_text(tmp_path):
    model = micro.sequential((200,), [micro.layers.Dense(300, "relu"), micro.layers.Dense(2)])
    model.main.operators[0].outputs[0].name = f"model/{ODD_NAME}/Relu"
    micro.Session(model).save(path := tmp_path / "a&b.tflite")
    status, out, _ = run_command("plan", path, "--html", tmp_path / "plan.html")
    page = Page(tmp_path / "plan.html")
    assert status == 0
    assert SHOWN_AS in out and "\x1b" not in out + page.source
    assert SHOWN_AS in page.texts and page.says(f"{SHOWN_AS}: output") and "a&b.tflite" in page.texts
    assert ("id", "x") not in page.attributes
    assert run_json_command("plan", path)["layers"][0]["name"] == ODD_NAME
