"""A sensor log gives the same samples however it was saved, or a message that names the line."""

import numpy as np
import pytest
from support.corpus import ROOT
from support.mutations import generate_mutations

from micro.base.errors import MicroError
from micro.data import csv_text
from micro.data.datasets import extract_windows
from micro.data.options import DataOptions
from micro.data.sources import read_source
from micro.formats.data_metadata import DataMetadata

CASES = ROOT / "tests" / "cases"
HEADER = "time,ax,ay,az,label\n"
ROWS = "0,0.125,-1.5,1002.25,walk\n20,0.25,-1.25,998.5,run\n40,0.5,1.75,1010.5,walk\n60,0.75,2.5,1000,sit\n"
CLEAN = HEADER + ROWS
X = [[0.125, -1.5, 1002.25], [0.25, -1.25, 998.5], [0.5, 1.75, 1010.5], [0.75, 2.5, 1000]]
Y = ["walk", "run", "walk", "sit"]


@pytest.fixture
def load(tmp_path):
    def load_source(content, shape=(3,), metadata=None, **options):
        path = tmp_path / "log.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_source(path, DataOptions(**options), metadata or DataMetadata(), [shape])

    return load_source


@pytest.fixture
def read(load):
    def read_samples(*arguments, **options):
        samples = load(*arguments, **options).dataset.splits["train"]
        return samples.x[0][:].tolist(), samples.y[0][:].ravel().tolist()

    return read_samples


@pytest.fixture
def small_blocks(monkeypatch):
    """Makes a short file take the path of a large one."""
    monkeypatch.setattr(csv_text, "BLOCK_CHARACTERS", 1000)


def map_lines(change, text=CLEAN):
    return "".join(change(line) + "\n" for line in text.splitlines())


SAME = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "spaces": CLEAN.replace(",", "  "),
    "quoted decimal commas": map_lines(lambda line: '"' + line.replace(",", '","').replace(".", ",") + '"'),
    "spaces after commas": CLEAN.replace(",", ", "),
    "title": "Wrist sensor, run 2\n\n" + CLEAN,
    "padded export details": "Wrist sensor,,,,\nRate,50,,,\n,,,,\n" + CLEAN,
    "units": HEADER + "ms,g,g,g,\n" + ROWS,
    "group names": ",acceleration,,,\n" + CLEAN,
    "blank rows": CLEAN.replace("run\n", "run\n\n  \n,,,,\n") + "\n\n",
    "trailing separators": map_lines(lambda line: line + ","),
    "restarted logger": CLEAN.replace("run\n", "run\n" + HEADER),
    "dates": HEADER + map_lines(lambda line: "2024-03-01 10:00:" + line, ROWS),
    "clock with another name": CLEAN.replace("time", "tick"),
    "serial monitor's timestamps": map_lines(lambda line: "10:00:01.123 -> " + line),
    "no header": ROWS,
    "boot text and half a line": "boot ok\n.5,sit\n" + ROWS,
    "row numbers": "," + HEADER + map_lines(lambda line: "7," + line, ROWS),
    "label first": map_lines(lambda line: ",".join(line.rsplit(",", 1)[::-1])),
    "row terminators": map_lines(lambda line: line + ";"),
    "brackets": HEADER + map_lines(lambda line: "{},[{},{},{}],{}".format(*line.split(",")), ROWS),
    "unit suffix": HEADER + map_lines(lambda line: " V,".join(line.rsplit(",", 1)), ROWS),
    "percent": HEADER + map_lines(lambda line: "%,".join(line.rsplit(",", 1)), ROWS),
    "currency": CLEAN.replace(",100", ",$100").replace(",998", ",$998").replace(",1010", ",$1010"),
    "thousands commas": CLEAN.replace("1002.25", '"1,002.25"').replace("1000", '"1,000"'),
    "thousands points": CLEAN.replace(",", ";").replace(".", ",").replace(";10", ";1.0"),
    "thousands spaces": CLEAN.replace(",", ";").replace(".", ",").replace(";10", ";1\u202f0"),
    "accounting negatives": CLEAN.replace("-1.5", "(1.5)"),
    "plotter": map_lines(lambda line: "time:{},ax:{},ay:{},az:{},label:{}".format(*line.split(",")), ROWS),
    "plotter with spaces": map_lines(lambda line: "ax: {1} ay: {2} az: {3} {4}".format(*line.split(",")), ROWS),
    "plotter with tabs": "boot\n"
    + map_lines(lambda line: "ax={1}\tay={2}\taz={3}\t{4}".format(*line.split(",")), ROWS),
    "comments": CLEAN.replace("run\n", "run\n# battery at 80\nReconnecting\n"),
    "quotes after spaces": CLEAN.replace("walk", ' "walk"'),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("name", SAME)
def test_same_samples(read, name):
    assert read(SAME[name]) == (X, Y)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN.replace("0.25,", ","), "line 3, column 'ax': the cell is empty"),
        (CLEAN.replace("0.125", "n/a"), "line 2, column 'ax': 'n/a' is not a finite number"),
        (CLEAN.replace("0,0.125,-1.5", "0,n/a,n/a"), "line 2, column 'ax'"),
        (ROWS.replace("0.125", "nan"), "line 1, column 2: 'nan' is not a finite number"),
        (CLEAN.replace("998.5", "1e99"), "line 3, column 'az'"),
        (CLEAN.replace("1002.25", '"10,02.25"'), "line 2, column 'az': '10,02.25' is not a finite number"),
        (CLEAN.replace("998.5", '"998,5"'), "line 3, column 'az': '998,5' is not .* decimal mark '.'"),
        ("a;b;c;y\n1;2;3;1,203\n4;5;6;987\n", "line 2, column 'y': .* decimals or thousands"),
        ("a\tb\tc\ty\n1\t2\t3\t1.203\n4\t5\t6\t987\n", "line 2, column 'y': .* decimals or thousands"),
        ("a,b,c,y\n1,2,3 V,0\n4,5,6 mV,1\n7,8,9 V,1\n", "line 3, column 'c': '6 mV' has another unit"),
        ("a,b,c,y\n1,2,45%,0\n4,5,0.5,1\n7,8,9%,1\n", "line 3, column 'c': '0.5' has another unit"),
        ("1,5,6,kr 1.50,0\n2,5,6,kr 2.50,1\n", "line 1, column 4: 'kr 1.50'"),
        ("1,5,6,0x1F,0\n2,5,6,0x2A,1\n", "line 1, column 4: '0x1F'"),
        ("a:1,b:2,c:3,0\nb:4,a:5,c:6,1\na:7,b:8,c:9,1\n", "line 2, column 'a': 'b:4'"),
        ('a,b,c,label\n"1,002",3,4,0\n5,6,7,1\n', "line 2, column 'a': .* decimals or thousands"),
        (CLEAN.replace("run", ""), "line 3, column 'label': the cell is empty"),
        (CLEAN + "80,0.5\n" + ROWS, "line 6 has 2 cells, and the other rows have 5"),
        (CLEAN.replace("998.5", "998,5"), "line 3 has 6 cells"),
        (CLEAN.replace("run", "caf\xe9").encode("latin-1"), "line 3 is not utf-8"),
        (CLEAN.replace("run", "run\0"), "line 3 has a NUL"),
        (CLEAN.replace("run", "\x1b[32mrun"), "line 3, column 'label': .* control character"),
        ("t,a,b,c,label\n1,5,6,7,0\n2,5,6,,1\n3,5,6,,0\n", "line 3, column 'c': the cell is empty"),
        ("t,a,b,c,label\n1,5,6,nan,0\n2,5,6,nan,1\n", "line 2, column 'c': 'nan' is not a finite number"),
        ("7,0,255,0\n2,0,128,0\n", "the last column never changes.*`label`"),
        (HEADER, "no rows of numbers"),
        ("", "no rows of numbers"),
        (map_lines(lambda line: line + ",5").replace("label,5", "label,volts"), r"4 features \(columns ax, ay, az, v"),
    ],
)
def test_errors_name_the_line_and_the_cause(read, content, cause):
    with pytest.raises(MicroError, match=cause):
        read(content)


def test_options_override_detection(read):
    assert read(CLEAN.encode("utf-16"), encoding="utf-16") == (X, Y)
    assert read(CLEAN.replace(",", ":"), delimiter=":") == (X, Y)
    assert read('a,b,c,label\n"1,125",3,4,0\n', decimal=",") == ([[1.125, 3, 4]], [0])
    assert read('a,b,c,label\n"1,125",3,4,0\n', decimal=".") == ([[1125, 3, 4]], [0])


def test_columns_by_name_position_and_range(read):
    assert read(CLEAN, features=["AZ", "2", "ay"], label=["-1"]) == (np.array(X)[:, [2, 0, 1]].tolist(), Y)
    assert read(CLEAN, (2,), features=["ax:ay"], label=["az"]) == ([row[:2] for row in X], [row[2] for row in X])
    with pytest.raises(MicroError, match="no column 'gx': its columns are time, ax, ay, az, label"):
        read(CLEAN, features=["gx"])


def test_y_is_the_label_unless_it_is_an_axis(read):
    assert read("y,x1,x2,x3\n5,6,7,8\n") == ([[6, 7, 8]], [5])
    assert read("x,y,z,force\n5,6,7,8\n") == ([[5, 6, 7]], [8])


def test_columns_of_the_training_file_are_found_again_by_name(read):
    metadata = DataMetadata(features=("ax", "ay", "az"), labels=("label",), by_name=True)
    assert read(map_lines(lambda line: ",".join(line.split(",")[::-1])), metadata=metadata) == (X, Y)


def test_a_header_of_column_numbers_is_not_a_sample(read):
    assert read("0,1,2,label\n5,6,7,0\n8,9,10,1\n") == ([[5, 6, 7], [8, 9, 10]], [0, 1])


def test_damaged_logs_are_read_or_refused(read):
    outcomes = set()
    for damaged in generate_mutations(CLEAN.encode(), 300):
        try:
            outcomes.add(bool(np.isfinite(read(damaged)[0]).all()))
        except MicroError:
            outcomes.add(MicroError)
    assert outcomes == {True, MicroError}


@pytest.mark.parametrize(
    "name",
    sorted(
        SAME.keys()
        - {
            "boot text and half a line",
            "plotter with tabs",
            "clock with another name",
            "no header",
            "plotter",
            "plotter with spaces",
        }
    ),
)
def test_concatenated_files_give_the_same_samples_in_every_block(read, small_blocks, name):
    assert read(SAME[name] * 60) == (X * 60, Y * 60)


@pytest.mark.parametrize(("cell", "cause"), [("", "empty"), ("nan", "finite"), ("1e99", "finite"), ("1,5", "6 cells")])
def test_an_error_in_a_later_block_names_its_line(read, small_blocks, cell, cause):
    with pytest.raises(MicroError, match=f"line 203.*{cause}"):
        read(HEADER + ROWS * 50 + ROWS.replace("998.5", cell) + ROWS * 50)


def test_a_decimal_mark_that_first_appears_in_a_later_block(read, small_blocks):
    integers = "1;2;3;0\n4;5;6;1\n" * 200
    assert read(integers + "1;2;3,5;0\n" + integers)[0][400] == [1, 2, 3.5]
    with pytest.raises(MicroError, match=r"line 401, .* decimals or thousands"):
        read(integers + "1;2;1.203;0\n" + integers)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_three_decimals_are_not_thousands(read, delimiter):
    assert read("1.125,2,0.5,1\n9.750,3,1.250,0\n".replace(",", delimiter))[0] == [[1.125, 2, 0.5], [9.75, 3, 1.25]]


def test_thousands_are_refused_only_if_ambiguous(read):
    with pytest.raises(MicroError, match=r"line 2, column 'power': .*'1\.203'.*`decimal`"):
        read((CASES / "thousands.csv").read_text())
    assert read((CASES / "thousands.csv").read_text(), decimal=",")[1][:2] == [1203, 987]
    assert read("1;2;3;1.203\n4;5;6;1.234.567\n")[1] == [1203, 1234567]
    assert read("1,2,3,1.203\n4,5,6,987\n")[1] == [1.203, 987]


def test_a_row_terminator_does_not_hide_the_last_column(load):
    source = load((CASES / "suffix_column.csv").read_text())
    assert source.metadata.features == ("4", "5", "6")
    np.testing.assert_allclose(source.dataset.splits["train"].x[0][:1], [[0.13, -0.13, 0.64]], rtol=1e-7)
    source = load((CASES / "row_terminator_a.csv").read_text(), (16, 3), label=["2"], features=["4:6"])
    assert len(extract_windows(source.dataset.splits["train"], 16, 16, True, source.breaks)) == 10


def test_labels_with_units(read):
    assert read("1,2,3,45%\n4,5,6,12.5%\n")[1] == [45, 12.5]
    assert read("1,2,3,5kg\n4,5,6,10kg\n" * 2)[1] == ["5kg", "10kg"] * 2


@pytest.mark.parametrize("has_index", [False, True])
@pytest.mark.parametrize("is_integer", [False, True])
@pytest.mark.parametrize("column_count", [2, 3, 4, 7, 30])
def test_pandas_header(read, column_count, is_integer, has_index):
    table = np.random.default_rng(0).integers(-200, 200, (16, column_count)) / (1 if is_integer else 8)
    rows = [[""] * has_index + list(map(str, range(column_count)))]
    rows += [[str(index)] * has_index + [f"{value:g}" for value in row] for index, row in enumerate(table)]
    assert read("\n".join(map(",".join, rows)) + "\n", (column_count - 1,)) == (
        table[:, :-1].tolist(),
        table[:, -1].tolist(),
    )


def test_a_header_numbered_from_one(read):
    assert len(read((CASES / "numeric_header.csv").read_text().replace("0,1,2,3", "1,2,3,4", 1))[0]) == 16


def test_a_numeric_header_keeps_positions_usable(read):
    content = (CASES / "numeric_header.csv").read_text()
    assert len(read(content)[0]) == 16
    assert read(content, features=["1:3"], label=["4"]) == read(content, features=["0:2"], label=["3"]) == read(content)


@pytest.mark.parametrize("content", ["0,1,2,3\n1,2,3,4\n2,3,4,5\n", "0,1,2,walk\n1.5,2.5,3.5,walk\n7.5,2.5,1.5,run\n"])
def test_a_sample_that_counts_from_zero_is_kept(read, content):
    assert read(content)[0][0] == [0, 1, 2]


@pytest.mark.parametrize("row", ["Total,1,2,3,4", "Grand Total,1,2,3,", "Average,1,2,3,\nMax,1,2,3,", ",1,2,3,Total"])
def test_summary_rows_are_reported_and_left_out(read, caplog, row):
    assert read(CLEAN + row + "\n") == (X, Y)
    assert "left out line 6" in caplog.text


def test_a_summary_word_can_be_a_class(read):
    content = "label,a,b,c\ngood,1,2,3\naverage,4,5,6\naverage,7,8,9\n"
    assert read(content + "Grand Total,12,15,18\n")[1] == ["good", "average", "average"]


@pytest.mark.parametrize(
    "row_format", ["{0:.2f},{0:.2f},{0:.2f},walking", "walking,{0:.2f},{0:.2f},{0:.3f}", "a:{0:.2f},b:1,c:2,y:{0:.2e}"]
)
def test_a_log_cut_anywhere_in_its_last_line(read, caplog, row_format):
    lines = [row_format.format(-12.125 + index) for index in range(6)]
    head = "\n".join(lines[:5]).replace("walking", "idle", 1) + "\n"
    assert len(read(head + lines[5])[0]) == 6
    for length in range(1, len(lines[5])):
        caplog.clear()
        assert read(head + lines[5][:length]) == read(head), length
        assert "left out line 6" in caplog.text


def test_no_window_spans_a_gap(load):
    source = load((CASES / "recording_gap.csv").read_text(), (26, 3))
    assert len(extract_windows(source.dataset.splits["train"], 26, 26, True, source.breaks)) == 2


START = np.datetime64("2024-01-31T23:59:30")
CLOCK_FORMATS = {
    "milliseconds": lambda time: f"{(time - START.item()).total_seconds() * 1000:.0f},",
    "whole seconds": lambda time: f"{(time - START.item()).total_seconds() // 1:.0f},",
    "ISO": lambda time: time.isoformat() + "Z,",
    "day first": lambda time: f"{time:%d.%m.%Y %H:%M:%S},",
    "month first": lambda time: f"{time.month}/{time.day}/{time:%Y %I:%M:%S %p},",
    "month name": lambda time: f"{time:%d-%b-%Y %H:%M:%S.%f},",
    "date and time columns": lambda time: f"{time:%Y-%m-%d,%H:%M:%S.%f},",
    "time of day": lambda time: f"{time:%H:%M:%S.%f},",
    "serial monitor": lambda time: f"{time:%H:%M:%S.%f}"[:12] + " -> ",
}


@pytest.mark.parametrize("name", CLOCK_FORMATS)
@pytest.mark.parametrize(("jump_ms", "expected"), [(0, []), (3_600_000, [250]), (10_000, [250]), (-20_000, [250])])
def test_breaks_follow_the_clock(load, small_blocks, name, jump_ms, expected):
    """The clock has 30% jitter, and passes midnight at the end of a month."""
    generator, indices = np.random.default_rng(0), np.arange(400)
    offsets_ms = 200 * indices + generator.integers(0, 60, 400) + jump_ms * (indices >= 250)
    times = (START + offsets_ms.astype("timedelta64[ms]")).tolist()
    lines = [CLOCK_FORMATS[name](time) + "{:.2f},{:.2f},{:.2f},0\n".format(*generator.normal(size=3)) for time in times]
    assert load("".join(lines), (8, 3), label=["-1"]).breaks == expected


def test_a_repeated_header_is_a_break(load):
    assert load("a,b,c,label\n5,2,3,0\n1,5,6,0\n3,1,1,1\n" * 2, (2, 3)).breaks == [3]


def test_breaks_in_an_npy_table(tmp_path):
    table = np.random.default_rng(0).normal(size=(90, 5))
    table[:, 0] = np.concatenate([np.arange(30), np.arange(500, 530), np.arange(30)])
    np.save(tmp_path / "log.npy", table)
    for options in (DataOptions(), DataOptions(features=["2:4"])):
        assert read_source(tmp_path / "log.npy", options, DataMetadata(), [(8, 3)]).breaks == [30, 60]


def test_nul_padding_after_a_power_failure(read):
    assert read(CLEAN + "80,0.\0\0\0\0") == (X, Y)


def test_subtotals_in_any_block(read, small_blocks):
    assert read(HEADER + ROWS * 50 + "0,1,2,3,walk Total\n" + ROWS * 50) == (X * 100, Y * 100)


def test_a_constant_text_column_is_not_the_label_of_a_large_file(read, small_blocks):
    assert read("wrist,1,2,3,0\nwrist,4,5,6,1\n" * 200)[1] == [0, 1] * 200


def test_labels_keep_their_marks_beside_decimal_commas(read, small_blocks):
    assert read("1,5;2;3;v1.0\n4;5;6;a, b\n" * 200)[1] == ["v1.0", "a, b"] * 200


def test_a_date_in_the_last_column_is_not_the_label(read):
    assert read("5,2,3,7.5,2024-03-01\n4,5,6,8.5,2024-03-02\n")[1] == [7.5, 8.5]


def test_a_timestamp_does_not_replace_a_missing_column(read):
    content = (CASES / "suffix_column.csv").read_text()
    assert read(content.replace("idle", "*idle*", 1))[0] == read(content)[0]
    with pytest.raises(MicroError, match="gives 4 features"):
        read(map_lines(lambda line: line.rsplit(",", 1)[0], content))


VALUES = np.random.default_rng(0).integers(-40, 400, (30, 4)) / 4


def format_table(header, template):
    return header + "\n" + "".join(template.format(*row, index=index) + "\n" for index, row in enumerate(VALUES))


@pytest.mark.parametrize(
    "content",
    [
        format_table("file,a,b,c,price", "take_{index}.wav,{},{},{},{}"),
        format_table("a,b,c,price,timestamp", "{},{},{},{},{index}"),
        format_table("a,b,c,time", "{},{},{},{}"),
        format_table("410,435,460,target", "{},{},{},{}"),
        format_table("a,b,c,y", "{},{},{},{}") + "{},{},{},{}\n".format(*VALUES.sum(axis=0)),
        format_table("id,a,b,c,y", "{index},{},{},{},{}") + ",{},{},{},{}\n".format(*VALUES.sum(axis=0)),
        format_table("id,a,b,c,y", "{index},{},{},{},{}") + "Totaal,{},{},{},{}\n".format(*VALUES.sum(axis=0)),
    ],
    ids=["file names", "clock last", "duration", "wavelengths", "sums", "sums beside ids", "unknown caption"],
)
def test_regression_tables_give_the_same_samples(read, content):
    assert read(content) == (VALUES[:, :3].tolist(), VALUES[:, 3].tolist())


def test_a_counter_does_not_replace_a_feature_that_is_text(read):
    rows = [f"{index},{a},{b},{c > 50},{y}\n" for index, (a, b, c, y) in enumerate(VALUES)]
    content = "sample,a,b,door,target\n" + "".join(rows)
    with pytest.raises(MicroError, match="'sample' increases like a clock, and column 'door' holds text"):
        read(content)
    assert read(content, shape=(2,))[0] == VALUES[:, :2].tolist()


@pytest.mark.parametrize("name", ["t", "elapsed_ms"])
def test_a_clock_does_not_replace_a_missing_feature(read, name):
    content = format_table(f"{name},a,b,target", "{index},{},{},{}")
    with pytest.raises(MicroError, match=f"'{name}' increases like a clock"):
        read(content)
    assert read(content, features=("1:3",))[0][5] == [5, *VALUES[5, :2]]
