"""Tables read back as csv, pandas, `datasets` and Excel wrote them. What can be read two ways is refused."""

import csv
import datetime
import json
import random
import time

import pytest
from helpers import raw_text

from common import finding
from common.console import UserError
from common.settings import FileSettings
from common.tables import json_rows
from common.tables.rows import read_rows, rows_for

PIECES = ["word", "two words", " ", '"', '"', '""', "\t", "\n", "\n", ",", ";", "|", "\\", "é小", "7", "'", "\u2028"]
PAIRS = [{"prompt": "Who?", "response": "Me, I think."}, {"prompt": "Où?", "response": "Là."}]


def values(path, **options):
    return [row.fields() for row in read_rows(path, **options)]


def saved(path, text):
    path.write_bytes(text.encode())
    return path


def random_table(rng, pieces=PIECES):
    """Without blank rows, which are left out."""
    names = ["prompt", "response", "note"][: rng.randint(1, 3)]
    rows = [
        {name: "".join(rng.choices(pieces, k=rng.randint(0, 5))) for name in names} for _ in range(rng.randint(1, 5))
    ]
    return [row for row in rows if "".join(row.values()).strip()] or [dict.fromkeys(names, "word")]


def by_csv(rows, path, separator, **options):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=separator, **options)
        writer.writeheader()
        writer.writerows(rows)


def by_csv_quoting_all(rows, path, separator):
    by_csv(rows, path, separator, quoting=csv.QUOTE_ALL)


def by_pandas(rows, path, separator):
    pytest.importorskip("pandas").DataFrame(rows).to_csv(path, sep=separator, index=False)


def by_excel(rows, path, separator):
    """With a BOM, CRLF between rows and LF within a cell. A comma is quoted even where tabs separate."""

    def cell(text):
        return '"' + text.replace('"', '""') + '"' if set(text) & {*'",\n', separator} else text

    lines = [list(rows[0]), *(row.values() for row in rows)]
    saved(path, "\ufeff" + "".join(separator.join(map(cell, line)) + "\r\n" for line in lines))


@pytest.mark.parametrize("writer", [by_csv, by_csv_quoting_all, by_pandas, by_excel])
@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
def test_a_table_reads_back_as_it_was_written(tmp_path, writer, name, separator):
    rng, refused = random.Random(0), 0
    for _ in range(300):
        rows = random_table(rng)
        if separator == ";" and len(rows[0]) == 1:
            continue  # a header of one name cannot show its separator
        writer(rows, tmp_path / name, separator)
        try:
            assert values(tmp_path / name) == rows
        except UserError as error:
            assert "--quotes=True" in str(error), rows
            refused += 1
    assert refused <= (3 if separator == "\t" else 0)


def test_a_tsv_that_quotes_nothing_never_has_its_rows_merged(tmp_path):
    rng, refused = random.Random(0), 0
    cells = ["He left.", "Yes, now.", '"Wait.', 'Now."', '"Go," he said.', 'a 5" nail', 'Say "hi"', '"Hello."', "7"]
    for _ in range(1000):
        rows = [{name: rng.choice(cells) for name in ("prompt", "response")} for _ in range(rng.randint(3, 6))]
        rows.append({"prompt": "He left.", "response": "Yes, now."})
        rng.shuffle(rows)
        text = "prompt\tresponse\n" + "".join(f"{row['prompt']}\t{row['response']}\n" for row in rows)
        try:
            assert values(saved(tmp_path / "a.tsv", text)) == rows
        except UserError as error:
            assert "a.tsv, line" in str(error)
            refused += 1
    assert refused < 50


@pytest.mark.parametrize(
    ("lines", "line"),
    [
        (["a\tb", 'c\t"Wait.', 'd\tNow."', "e\tf"], 3),  # two rows, or one with a tab in a cell
        (['a\t"Say ""hi"""', 'b\ta 5" nail'], 2),
        (['a\t"one', 'two"', 'b\t"Go," he said.'], 2),
    ],
)
def test_a_tsv_that_can_be_read_two_ways_is_refused_at_its_line(tmp_path, lines, line):
    with pytest.raises(UserError, match=f"a.tsv, line {line}: .*--quotes=True"):
        values(saved(tmp_path / "a.tsv", "\n".join(["prompt\tresponse", *lines])))


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.parquet", "saved"])
def test_what_datasets_wrote_reads_back(tmp_path, name):
    rng, path = random.Random(0), tmp_path / name
    rows = [{key: "a" + "".join(rng.choices(PIECES, k=4)) for key in ("prompt", "response")} for _ in range(50)]
    table = pytest.importorskip("datasets").Dataset.from_list(rows)
    writers = {
        "a.csv": table.to_csv,
        "a.tsv": lambda path: table.to_csv(path, sep="\t"),
        "a.jsonl": table.to_json,
        "a.parquet": table.to_parquet,
        "saved": table.save_to_disk,
    }
    writers[name](str(path))
    assert [
        row for file in finding.files_for(FileSettings(), [str(path)], "train").files for row in values(file)
    ] == rows


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "table"])
def test_every_json_layout_of_pandas_reads_back(tmp_path, orient):
    frame = pytest.importorskip("pandas").DataFrame(PAIRS)
    frame.to_json(tmp_path / "a.json", orient=orient, index=False if orient == "table" else None)
    assert values(tmp_path / "a.json") == PAIRS


@pytest.mark.parametrize(("name", "method"), [("a.xlsx", "to_excel"), ("a.feather", "to_feather")])
def test_the_binary_formats_of_pandas_read_back(tmp_path, name, method):
    pytest.importorskip("openpyxl")
    rng = random.Random(0)
    for rows in (random_table(rng) for _ in range(15)):
        options = {"index": False} if method == "to_excel" else {}
        getattr(pytest.importorskip("pandas").DataFrame(rows), method)(tmp_path / name, **options)
        assert values(tmp_path / name) == rows


@pytest.mark.parametrize(
    "whole",
    [
        {"data": PAIRS},
        {"version": 2, "source": "a survey", "tags": ["a"], "examples": PAIRS},
        {"conversations": PAIRS},
        {"prompt": ["Who?", "Où?"], "response": ["Me, I think.", "Là."]},
    ],
)
def test_rows_that_an_object_wraps_are_found(tmp_path, whole):
    assert values(saved(tmp_path / "a.json", json.dumps(whole, indent=1))) == PAIRS


def test_a_single_conversation_is_a_row_and_two_lists_of_rows_are_refused(tmp_path):
    row = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    assert values(saved(tmp_path / "a.json", json.dumps(row))) == [row]
    with pytest.raises(UserError, match=r"any of \['train', 'test'\]"):
        values(saved(tmp_path / "a.json", json.dumps({"train": PAIRS, "test": PAIRS})))


@pytest.mark.parametrize("title", ["Our questions\n", "Our questions;\n;\n", "Exported 3 May, by Ann\nSheet 1\n\n"])
@pytest.mark.parametrize("header_names", [None, {"prompt", "response"}])
def test_a_title_above_the_header_is_left_out_and_reported(tmp_path, capsys, title, header_names):
    path = saved(tmp_path / "a.csv", title + "prompt;response\nWho?;Me, I think.\nOù?;Là.\n")
    assert values(path, header_names=header_names) == PAIRS
    assert "is the header. What stands above it is left out" in capsys.readouterr().err


def test_a_word_that_could_name_a_column_does_not_cut_a_dictionary_short(tmp_path):
    path = saved(tmp_path / "a.tsv", "cat\tKatze\nquestion\tFrage\ndog\tHund\n")
    assert [row["1"] for row in values(path, header_names={"question", "answer"})] == ["cat", "question", "dog"]


def workbook(path, **sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_gives_its_cells_as_text_and_names_the_sheets_it_leaves_out(tmp_path, capsys):
    rows = [["Our questions"], [], ["Prompt", "Response"], ["2 + 2", 4.0], ["When?", datetime.date(2020, 3, 1)]]
    path = workbook(tmp_path / "a.xlsx", About=[["Made by Ann"]], Rows=[*rows, ["0.1 + 0.2", 0.1 + 0.2]])
    assert [row["Response"] for row in values(path)] == ["4", "2020-03-01", "0.3"]
    assert "['About'] have no known column" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        ({"a": [["text"], ["=1+1"]]}, "row 2: the formula in A2 has no stored result"),
        ({"a": [["text"], ["#NAME?"]]}, "row 2: the cell A2 holds the error #NAME?"),
        ({"train": [["text"], ["a"]], "test": [["text"], ["b"]]}, "are splits"),
    ],
)
def test_a_workbook_that_would_be_misread_is_refused(tmp_path, sheets, message):
    with pytest.raises(UserError, match=message):
        values(workbook(tmp_path / "a.xlsx", **sheets))


def test_the_null_padding_of_parquet_stays_out_of_tools_and_calls(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

    def row(name):
        call = {"function": {"name": "find", "arguments": {name: "x", "near": {name: [1]}}}}
        tool = {"name": "find", "parameters": {"properties": {name: {"type": "string"}}}}
        return {"messages": [{"role": "assistant", "content": "", "tool_calls": [call]}], "tools": [tool]}

    rows = [row("city"), row("hill")]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert values(tmp_path / "a.parquet") == rows


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_json_is_read_up_to_its_limits_and_refused_past_them(tmp_path, name):
    def nested(depth):
        return saved(tmp_path / name, '{"text": "a", "b": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}")

    assert values(nested(json_rows.MAX_DEPTH))[0]["text"] == "a"
    for depth in (json_rows.MAX_DEPTH + 1, 100_000):
        with pytest.raises(UserError, match="line 1: JSON may be nested up to 100 levels"):
            values(nested(depth))
    with pytest.raises(UserError, match="line 1: an integer may have up to 4,300 digits"):
        values(saved(tmp_path / name, '{"id": ' + "1" * 5000 + "}"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '{"text": "a"}\n' + json.dumps({"text": "a" * 2000})),
        ("a.json", '[{"text": "a"},\n' + json.dumps({"text": "a" * 2000}) + "]"),
        ("a.csv", 'text\n"' + "a\n" * 1000 + '"'),
        ("a.tsv", "text\n" + "a" * 2000),
    ],
    ids=["jsonl", "json", "csv", "tsv"],
)
def test_a_row_past_the_limit_is_refused_at_its_line(tmp_path, monkeypatch, request, name, text):
    limit = csv.field_size_limit()
    request.addfinalizer(lambda: csv.field_size_limit(limit))
    monkeypatch.setattr(finding, "BLOCK", 100)
    monkeypatch.setattr(finding, "MAX_ROW", 1000)
    with pytest.raises(UserError, match="line 2: a row may have up to 1,000 characters"):
        values(saved(tmp_path / name, text))


@pytest.mark.parametrize(
    ("quotes", "rows"), [(True, [["c", "Wait.\nd\tNow."]]), (False, [["c", '"Wait.'], ["d", 'Now."']])]
)
def test_the_setting_quotes_decides_between_two_readings(tmp_path, quotes, rows):
    path = saved(tmp_path / "a.tsv", 'prompt\tresponse\nc\t"Wait.\nd\tNow."\n')
    cfg = FileSettings(quotes=quotes)
    assert [list(row.value.values()) for row in rows_for(cfg, str(path))] == rows
    assert [piece.text for piece in raw_text(path, text_field="response", quotes=quotes).pieces()] == [
        row[1] for row in rows
    ]


def test_one_column_keeps_its_commas_whether_or_not_they_are_quoted(tmp_path):
    path = saved(tmp_path / "a.csv", 'question\r\nHello, you\r\n"Hello, me"\r\n"a; ""b"""\r\n')
    assert [row["question"] for row in values(path)] == ["Hello, you", "Hello, me", 'a; "b"']


def test_text_under_no_name_or_an_ambiguous_one_is_refused_but_an_index_is_not(tmp_path):
    with pytest.raises(UserError, match="line 3: 'then right' stands under no name"):
        values(saved(tmp_path / "a.csv", "question,answer,\nWhen?,At nine,\nWhere?,Left, then right\n"))
    with pytest.raises(UserError, match="names a column twice"):
        values(saved(tmp_path / "a.csv", "question,answer,Answer\na,b,c\n"))
    assert values(saved(tmp_path / "a.csv", ",text,\n0,a,\n"))[0]["text"] == "a"


def test_time_is_linear_in_the_columns(tmp_path):
    def seconds(columns):
        header = ",".join(f"c{number}" for number in range(columns))
        path = saved(tmp_path / "a.csv", f"text,{header}\n" + ("a" + "," * columns + "\n") * (400_000 // columns))
        start = time.process_time()
        values(path)
        return time.process_time() - start

    assert seconds(20_000) < 5 * seconds(200) + 0.1


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (15, "0\\%", "15%"),
        (0.15, "0.0%_)", "15.0%"),
        (21340001, "00000\\-0000", "02134-0001"),
        (5551234567, "(000) 000-0000", "(555) 123-4567"),
        (1234.5, '"$"#,##0.00', "$1,234.50"),
        (-1234.5, "#,##0.00\\ [$€-407]", "-1,234.50 €"),
        (-3, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$(3.00)"),
        (0, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', "$-"),
        (-2, "0.0;[Red]0.0", "2.0"),
        (1234, "0,000,000", "0,001,234"),
        (2.675, "0.00", "2.68"),
        (2.5, "0", "3"),
        (0.5, "#.##", ".5"),
        (1234567, '0.0,,"M"', "1.2M"),
        (12345, "0.00E+00", "1.23E+04"),
        (-7, 'General" kg"', "-7 kg"),
        (7, "@", "7"),
        (datetime.time(9, 30), "hh:mm", "09:30"),
        (1.5, "# ?/?", None),
        (5, '[>3]"many";0', None),
    ],
)
def test_a_number_reads_as_excel_shows_it_or_is_refused(tmp_path, value, number_format, text):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active["A1"], book.active["A2"] = "text", value
    book.active["A2"].number_format = number_format
    book.save(tmp_path / "a.xlsx")
    if text:
        assert values(tmp_path / "a.xlsx") == [{"text": text}]
    else:
        with pytest.raises(UserError, match="A2 has the number format"):
            values(tmp_path / "a.xlsx")


def test_a_merged_cell_counts_in_each_of_its_rows(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in (["Our FAQ"], ["question", "answer"], ["Open?", "9 to 5"], ["Hours?"], ["Tall?", "Yes"], [], ["Why?"]):
        book.active.append(row)
    for cells in ("A1:B1", "B3:B4", "A5:A6", "B5:B6"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "a.xlsx")
    assert [row["answer"] for row in values(tmp_path / "a.xlsx")] == ["9 to 5", "9 to 5", "Yes", ""]
