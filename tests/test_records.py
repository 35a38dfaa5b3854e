"""The readers give back what the standard writers wrote, and the search for files passes nothing over in silence."""

import csv
import gzip
import io
import json
from unittest.mock import patch

import pytest
from helpers import raw_text
from hypothesis import given
from hypothesis import strategies as st

from common import finding
from common.console import UserError
from common.settings import FileSettings
from common.tables.rows import read_rows

TEXT = st.text(st.sampled_from('ab ,;|\t\n"\\[]{}é小😀\u2028\x85'), max_size=12)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3))
ROWS = st.lists(st.fixed_dictionaries({"id": st.just("7"), "text": TEXT}), max_size=6)
PACKING = st.sampled_from(["", ".gz"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("records")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(text.encode()) if path.suffix == ".gz" else text.encode())
    return path


def values(path):
    return [row.value for row in read_rows(path)]


def documents(path, field="text"):
    return [piece.text for piece in raw_text(path, text_field=field).pieces()]


@given(st.lists(VALUES, max_size=5), st.integers(1, 9), st.sampled_from([None, 1]), st.booleans(), PACKING)
def test_a_json_array_streams_whatever_the_block_size(folder, items, block, indent, escaped, gz):
    path = write(folder / f"a.json{gz}", json.dumps(items, indent=indent, ensure_ascii=escaped))
    with patch.object(finding, "BLOCK", block):
        assert values(path) == items


@pytest.mark.parametrize("block", range(1, 14))
def test_a_number_is_not_cut_at_the_end_of_a_block(folder, block):
    with patch.object(finding, "BLOCK", block):
        assert values(write(folder / "a.json", "[12345.5e+10, -678]")) == [12345.5e10, -678]


@given(ROWS, st.integers(1, 9), st.data())
def test_a_json_array_that_breaks_off_is_never_taken_for_whole(folder, rows, block, data):
    text = json.dumps(rows)
    path = write(folder / "a.json", text[: data.draw(st.integers(1, len(text) - 1))])
    with patch.object(finding, "BLOCK", block), pytest.raises(UserError, match="broken JSON"):
        values(path)


@pytest.mark.parametrize("block", [1, 7, 1000])
def test_json_rows_know_their_line(folder, block):
    path = write(folder / "a.json", '[\n{"a":\n1},\n\n{"a": 2},\n{"a": oops}]')
    with patch.object(finding, "BLOCK", block):
        rows = read_rows(path)
        assert [next(rows).where, next(rows).where] == [f"{path}, line 2", f"{path}, line 5"]
        with pytest.raises(UserError, match="line 6: broken JSON"):
            next(rows)


@given(ROWS, st.sampled_from(["\n", "\r\n", "\n\n"]), st.sampled_from(["jsonl", "ndjson", "json"]), PACKING)
def test_json_lines_split_only_at_line_ends(folder, rows, end, kind, gz):
    text = "\ufeff" + end.join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert values(write(folder / f"a.{kind}{gz}", text)) == rows


@given(ROWS, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), PACKING)
def test_csv_is_read_with_any_usual_separator(folder, rows, separator, quoting, gz):
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, ["id", "text"], delimiter=separator, quoting=quoting)
    writer.writeheader()
    writer.writerows(rows)
    assert values(write(folder / f"a.csv{gz}", "\ufeff" + buffer.getvalue())) == rows


@given(ROWS, st.integers(1, 4))
def test_parquet_is_read_across_row_groups(folder, rows, group):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "a.parquet", row_group_size=group)
    (folder / "a.parquet.gz").write_bytes(gzip.compress((folder / "a.parquet").read_bytes()))
    assert values(folder / "a.parquet") == values(folder / "a.parquet.gz") == rows


@given(TEXT, st.integers(1, 5), st.sampled_from(["\n", "\r\n", "\r"]), PACKING)
def test_text_loses_its_bom_and_carriage_returns_and_nothing_else(folder, text, block, end, gz):
    path = write(folder / f"a.txt{gz}", "\ufeff" + text.replace("\n", end))
    with patch.object(finding, "BLOCK", block):
        assert "".join(finding.read_text(path, "utf-8")) == text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "sep=;\nid;Text \n1;one, two\n;\n2;three\n"),
        ("a.csv", 'id, text\n1, "one, two"\n2, three\n'),
        ("A.TSV", "text\none, two\nthree"),
        ("a.json", '["one, two", "three"]'),
        ("a.jsonl", '\ufeff{"text": "one, two"}\n\ufeff{"text": "three"}\n'),
    ],
)
def test_tables_as_people_save_them_give_the_same_documents(tmp_path, name, content):
    assert documents(write(tmp_path / name, content)) == ["one, two", "three"]


def test_a_csv_cell_keeps_its_indentation(tmp_path):
    assert documents(write(tmp_path / "a.csv", "id,code\n1,  pass\n"), "code") == ["  pass"]


def test_a_folder_is_read_in_order_and_the_rest_is_reported(tmp_path):
    kept = [write(tmp_path / name, "words") for name in ("a.txt", "b/c.ts", "b/d.md.gz", "notes")]
    for name in (".git/config", "cover.png", "paper.pdf", "run/training-meta.json"):
        write(tmp_path / name, "words")
    write(tmp_path / "blank.txt", " \n")
    write(tmp_path / "program", "a\0b")
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    found, _, passed, _ = finding.files_for(FileSettings(), [str(tmp_path), str(kept[0])], "train")
    assert found == kept
    assert {path.name for path in passed} == {".git", "cover.png", "paper.pdf", "run", "blank.txt", "program"}


def test_a_recursive_glob_stays_out_of_a_run_folder(tmp_path):
    text = write(tmp_path / "a.txt", "words")
    write(tmp_path / "run" / "training-meta.json", "{}")
    write(tmp_path / "run" / "log.txt", "step 1")
    assert finding.files_for(FileSettings(), [f"{tmp_path}/**/*"], "train").files == [text]


def test_a_comma_separates_names_unless_a_file_has_it(tmp_path):
    name = str(write(tmp_path / "war, peace [1].txt", "words"))
    assert finding.as_list(name) == [name]
    assert finding.as_list("a.txt, b.txt") == ["a.txt", "b.txt"]
