"""Board checks, and the suggestions for a model that does not fit."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.command import run_command, run_failing_command, run_json_command
from support.corpus import create_training_info, get_model_path, get_shared_file
from support.graphs import draw_problems
from support.integer_graphs import generate_integer_problem

import micro
from micro import examples
from micro.compiler import driver
from micro.graph.training import PRECISIONS
from micro.hardware.boards import find_board, load_boards
from micro.report.text import render_text
from micro.resources.footprint import estimate_footprint
from tools.measure_footprint import measure_on_core

CNN, MLP, GRU = (get_model_path(name) for name in ("cnn_fashion", "mlp_digits", "gru_seq"))


def get_board_check(plan, runtime="c"):
    """For the board that was asked for."""
    return next(item for item in plan["boards"] if item["runtime"] == runtime)


def get_plan_error(*arguments):
    status, out, _ = run_command("plan", *arguments, "--json")
    plan = json.loads(out)
    assert (status, plan["fits"]) == (1, False)
    return plan["refusal"]


def create_session(name, **settings):
    session = micro.Session(get_model_path(name))
    session.set_train_info(create_training_info(name, **settings))
    return session


def test_every_board_is_checked_for_both_runtimes():
    plan = run_json_command("plan", CNN, "--freeze", 0)
    assert len(plan["boards"]) == 2 * len(load_boards()) == 30
    for item in plan["boards"]:
        assert item["fits"] == all(
            item[f"{memory}_needed"] <= item[f"{memory}_available"] for memory in ("ram", "flash")
        )
        assert item["ram"]["arena"] == plan["arena_bytes"] and item["ram"]["stack"] > 0
        assert item["flash_needed"] >= plan["flash_bytes"] + item["flash"]["code"] > plan["flash_bytes"]
        in_heap = plan["table_bytes"] + plan["constant_bytes"] + item["ram"].get("code", 0)
        beside = item["ram_needed"] - plan["arena_bytes"] - item["ram"]["stack"]
        assert beside == (in_heap if item["runtime"] == "micropython" else 0)


@pytest.mark.parametrize("runtime", ["c", "micropython"])
def test_board_checks_agree_with_the_exit_status(runtime):
    checks = [item for item in run_json_command("plan", CNN, "--store", 20)["boards"] if item["runtime"] == runtime]
    assert {item["fits"] for item in checks} == {True, False}
    for item in checks:
        status = run_command("plan", CNN, "--store", 20, "--board", item["board"], "--to", runtime).status
        assert (status == 0) == item["outcome"].startswith("fits")


@pytest.mark.parametrize("runtime", ["c", "micropython"])
def test_a_board_fits_to_the_byte(runtime):
    def create_board(ram, flash):
        return "--board", f"ram={ram},heap={ram},flash={flash}", "--to", runtime

    needs = get_board_check(run_json_command("plan", CNN, *create_board("1M", "1M")), runtime)
    ram, flash = needs["ram_needed"], needs["flash_needed"]
    assert get_board_check(run_json_command("plan", CNN, *create_board(ram, flash)), runtime)["fits"]
    for arguments, memory, needed in (
        (create_board(ram - 1, flash), "RAM", ram),
        (create_board(ram, flash - 1), "flash", flash),
    ):
        actual = get_plan_error(CNN, *arguments)
        assert (actual["needed_bytes"], actual["available_bytes"]) == (needed, needed - 1)
        assert f"{needed:,} bytes of {memory}" in actual["reason"]


def test_a_small_board_adds_recomputation_and_keeps_the_result():
    default = create_session("gru_seq").report(board="ram=1M,flash=1M").selected_board_check
    board = micro.Board("tight", ram=default.ram_needed - 200, flash=1 << 20)
    x, y = np.random.default_rng(0).normal(size=(8, *create_session("gru_seq").input_shapes[0])), np.zeros(8)
    outputs = []
    for limits in ({}, {"board": board}):
        session = create_session("gru_seq")
        session.prepare(**limits)
        session.train_step(x, y)
        outputs.append(session.predict(x).tobytes())
    assert session.plan.recomputed_multiply_adds > 0
    assert session.plan.arena_bytes + default.ram["stack"] <= board.ram
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(("quick_steps", "outcome"), [(10_000, "fits with --board"), (0, "try --board")])
def test_a_board_that_needs_recomputation_says_so(quick_steps, outcome, monkeypatch):
    needed = create_session("gru_seq").report(board="pico").selected_board_check.ram_needed
    monkeypatch.setattr(driver, "MAX_FAST_SEARCH_GROUPS", quick_steps)
    monkeypatch.setitem(load_boards(), "pico", find_board(f"pico,ram={needed - 200}"))
    assert create_session("gru_seq").report().board_checks[0].outcome == outcome


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_estimates_cover_a_model_that_was_not_measured(precision):
    pytest.importorskip("unicorn")
    session = create_session("conv1d_har", batch_size=2, precision=precision)
    session.prepare()
    needs, measured = estimate_footprint(session.program, "armv7emsp", "c"), measure_on_core(session, "armv7emsp")
    assert measured["c"] <= needs.flash["code"] <= 1.5 * measured["c"], "run python tools/measure_footprint.py"
    assert measured["stack"] <= needs.ram["stack"] <= 1.5 * measured["stack"]


def test_custom_boards(tmp_path):
    (path := tmp_path / "logger.toml").write_text('ram = "96K"\nflash = 524288\narch = "armv7emsp"\n')
    assert find_board(str(path)) == micro.Board("logger", 96 << 10, 512 << 10, arch="armv7emsp")
    assert find_board("Pico, ram=180k").ram == 180 << 10 and find_board("pico,ram=180k").flash == 2 << 20
    assert find_board("Nano 33 BLE") == find_board("nano-33-ble") == load_boards()["nano33ble"]
    assert "Fits logger in C" in run_command("plan", MLP, "--board", path).stdout
    assert run_command("plan", MLP, "--board", path, "--html", tmp_path / "plan.html").status == 0
    path.write_text("ram = 96K")
    assert "is not TOML" in run_failing_command("plan", MLP, "--board", path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--board uno", "unknown board 'uno': choose from pico"),
        ("--board ram=96k", "needs both ram and flash"),
        ("--board pico,sram=1k", "unknown board setting 'sram'"),
        ("--board pico,ram=lots", "'lots' is not a size"),
        ("--board pico,flash=0", "must be above 0"),
        ("--board pico,arch=avr", "unknown arch 'avr'"),
        ("--board missing.toml", "cannot read missing.toml"),
        ("--board ram=96k,flash=1M --to micropython", "needs the board's heap"),
        ("--board pico --to rust", "unknown runtime 'rust'"),
    ],
)
def test_bad_boards(flags, message):
    assert message in run_failing_command("plan", MLP, *flags.split())


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (CNN, "--ram 52k"),
        (CNN, "--ram 30k"),
        (CNN, "--ram 88k --optimizer sgd --momentum 0.9 --store 30"),
        (CNN, "--board blackpill,filesystem=1M --to micropython"),
        (CNN, "--board pico --ram 60k"),
        (CNN, "--board pico,ram=60k --ram min"),
        (CNN, "--board pico,ram=60k,heap=20k --to micropython"),
        (MLP, "--ram 37000"),
        (MLP, "--ram 12500 --batch-size 32"),
        (GRU, "--ram 4k"),
    ],
)
def test_every_suggestion_fits_at_exactly_its_size(model, flags):
    suggestions = get_plan_error(model, *flags.split())["suggestions"]
    ranks = [item["same_result"] for item in suggestions]
    assert ranks == sorted(ranks, reverse=True) and 1 <= ranks.count(False) <= 8
    for item in suggestions:
        assert (
            run_json_command("plan", model, *flags.split(), *item["flags"].split())["arena_bytes"]
            == item["arena_bytes"]
        )


@settings(max_examples=settings().max_examples // 4)
@given(draw_problems(max_blocks=2), st.sampled_from(PRECISIONS), st.integers(30, 100))
def test_any_model_gets_a_report_and_valid_suggestions(problem, precision, percent):
    def create_session_for_info(info):
        session = micro.Session(problem.builder.model)
        session.set_train_info(info)
        return session

    if precision == "int8":  # Most drawn operators have no integer form.
        problem = generate_integer_problem(percent, batch_size=problem.info.batch_size)
    session = create_session_for_info(replace(problem.info, precision=precision))
    budget = session.report().program.arena_bytes * percent // 100
    report = session.report(budget)
    assert f"{report.program.arena_bytes:,}" in render_text(report)
    assert report.as_json()["fits"] == (report.program.arena_bytes <= budget)
    for suggestion in report.error.suggestions if report.error else ():
        session = create_session_for_info(suggestion.info)
        session.prepare(suggestion.constraints.ram, input_rows=suggestion.input_rows)
        assert session.plan.arena_bytes == suggestion.arena_bytes <= suggestion.constraints.budget


def test_suggestions_are_minimal():
    budget = run_json_command("plan", MLP, "--train-last", 2)["arena_bytes"]
    flags = [item["flags"] for item in get_plan_error(MLP, "--ram", budget)["suggestions"]]
    assert "--train-last 2" in flags and "--train-last 1" not in flags
    options = [set(re.findall(r"--\S+(?: \w+)?", item)) for item in flags]
    assert not any(some < more for some in options for more in options)


def test_an_infeasible_budget_is_reported():
    status, out, err = run_command("plan", CNN, "--ram", 100)
    assert (status, out) == (1, "")
    assert "the budget is 100" in err and "No training setting was found" in err


def test_the_api_refuses_with_settings_that_can_be_used():
    session = create_session("cnn_fashion")
    with pytest.raises(micro.MicroError, match=r"(?s)at least 9\d,\d+ bytes.*53,248.*--optimizer sgd") as caught:
        session.prepare("52k")
    assert caught.value.status == micro.OMStatus.OUT_OF_MEMORY
    suggestion = next(item for item in caught.value.suggestions if not item.same_result)
    session.set_train_info(suggestion.info)
    session.prepare("52k")
    assert session.plan.arena_bytes == suggestion.arena_bytes <= 52 << 10


@pytest.mark.parametrize("limit", ["--ram 20k", "--board pico,ram=20k"])
@pytest.mark.parametrize("command", ["plan", "fit", "emulate", "export"])
def test_every_command_refuses_with_suggestions(command, limit, tmp_path):
    arguments = {"plan": [], "export": ["--to", "c", "-o", tmp_path]}.get(command, [examples.DIGITS])
    status, out, err = run_command(command, MLP, *arguments, *limit.split())
    assert (status, out) == (1, "")
    assert "20,480" in err and re.search(r"^  \d\. arena +[\d,]+ bytes: --optimizer sgd ", err, re.M)


def test_int8_and_update_schemes_are_suggested_first_with_their_time():
    suggestions = get_plan_error(CNN, "--board", "pico,ram=70k")["suggestions"]
    first, *others = (item for item in suggestions if not item["same_result"])
    assert first["flags"] == "--precision int8" and "accuracy" in first["effect"]
    assert all(re.search(r"about [\d,.]+ ms per sample", item["effect"]) for item in (first, *others))
    flags = [item["flags"] for item in get_plan_error(MLP, "--ram", "30k")["suggestions"] if not item["same_result"]]
    assert flags[:2] == ["--precision int8", "--update-scheme 0:0.5,1:0.5,2:1"]


def test_input_rows_are_suggested_where_they_alone_make_the_plan_fit():
    flags = (
        get_shared_file("public/mlperf_vww_int8.tflite"),
        "--train-last",
        1,
        "--optimizer",
        "sgd",
        "--batch-size",
        1,
    )
    size = run_json_command("plan", *flags, "--ram", "min", "--input-rows", 1)["arena_bytes"]
    _, rows, *_ = get_plan_error(*flags, "--ram", size)["suggestions"]
    assert (rows["flags"], rows["same_result"], rows["arena_bytes"]) == ("--input-rows 1", True, size)
