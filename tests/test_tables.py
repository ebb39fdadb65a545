"""Tables as spreadsheets and Windows save them give the clean file's result, or a clear error."""

import contextlib
import csv
import datetime as dt
import io
import itertools
import random
import sys
import unicodedata
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from pandas.testing import assert_frame_equal

from mouse_feats.core.errors import DataError
from mouse_feats.data.bouts import BOUT_COLUMNS, check_bouts_path, read_bouts, write_bouts
from mouse_feats.data.cells import decode, read_cells
from mouse_feats.data.dataset import load_dataset
from mouse_feats.data.tables import (
    read_table,
    to_numbers,
    to_seconds,
    whole_numbers,
    write_table,
)
from mouse_feats.data.tracks import Tracks
from mouse_feats.data.writer import Recording, write_dataset
from mouse_feats.formats.reading import read_observations

BOUTS = [
    [*BOUT_COLUMNS, "start_s", "trained_on"],
    [1, "mouse1", "mouse2", "attack; brief", 0, 1000, 1.125, True],
    [2**40, "mouse2", "self", "léchage, long", 1200, 12345, 40.125, False],
]
VIDEOS = [
    ["lab_id", "video_id", "frames_per_second", "behaviors_labeled", "mouse1_name", "cnt_frames"],
    ["Zürich", 1, 29.97, '["mouse1,mouse2,attack", "mouse1,self,rear"]', "Zoé", 18000],
    ["Lyon", 2, 23.976, '["mouse2,self,rear"]', "resident", 900],
]


def delimited(rows, delimiter=",", decimal=".", encoding="utf-8", end="\n", before=""):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=end).writerows(
        [str(c).replace(".", decimal) if isinstance(c, float) else c for c in row] for row in rows
    )
    return (before + text.getvalue()).encode(encoding)


def workbook(*sheets):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file.getvalue()


def titled(rows):
    return [["Cohort 3, day 1; room B"], ["Scored by", "AB"], [], *rows]


def retyped(rows):
    return [[f" {name.replace('_', ' ').title()}\xa0" for name in rows[0]], *rows[1:]]


def gappy(rows):
    return [["", *row, "", ""] for row in [*rows[:2], [""] * len(rows[0]), *rows[2:]]]


SAVED = {
    "semicolons": lambda rows: delimited(rows, ";"),
    "decimal commas": lambda rows: delimited(rows, ";", ",", "cp1252", "\r\n"),
    "tabs": lambda rows: delimited(rows, "\t"),
    "sep line": lambda rows: delimited(rows, ";", before="sep=;\n"),
    "old Mac lines": lambda rows: delimited(rows, end="\r"),
    "title": lambda rows: delimited(titled(rows)),
    "names retyped": lambda rows: delimited(retyped(rows)),
    "empty rows and columns": lambda rows: delimited(gappy(rows)),
    "joined": lambda rows: delimited([*rows[:2], rows[0], *rows[2:]]),
    "stray spaces": lambda rows: delimited(rows, "|").replace(b"|", b" | "),
    "workbook": lambda rows: workbook(titled(retyped(rows))),
    "everything": lambda rows: delimited(titled(gappy(retyped(rows))), ";", ",", "utf-16", "\r\n"),
} | {
    name: lambda rows, name=name: delimited(rows, encoding=name)
    for name in ("utf-8-sig", "utf-16", "utf-16-le", "cp1252")
}


def column(*cells):
    return pd.Series(cells, index=range(2, len(cells) + 2), name="start")


@pytest.fixture
def saved(tmp_path):
    def save(content, name="train.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.mark.parametrize("way", SAVED)
def test_bouts_are_the_same_however_saved(saved, way):
    path = saved(SAVED[way](BOUTS))
    assert_frame_equal(read_bouts(path), pd.DataFrame(BOUTS[1:], columns=BOUTS[0]))
    check_bouts_path(path)


@pytest.mark.parametrize("way", SAVED)
def test_a_dataset_is_the_same_however_saved_and_can_be_added_to(saved, way):
    root = saved(SAVED[way](VIDEOS)).parent
    clean = pd.DataFrame(VIDEOS[1:], columns=VIDEOS[0])
    assert_frame_equal(load_dataset(root).table, clean)
    still = Tracks(np.ones((5, 1, 1, 2), "float32"), (1,), ("nose",))
    write_dataset(root, [Recording({"lab_id": "A", "video_id": 3, "frames_per_second": 30}, still)])
    assert_frame_equal(pd.read_csv(root / "train.csv")[VIDEOS[0]][:2], clean)


def test_a_list_in_a_cell_is_no_decimal_comma(saved):
    table = read_table(saved('fps,cages\n23.976,"1,2"\n'))
    assert table.to_dict("list") == {"fps": [23.976], "cages": ["1,2"]}


def test_bouts_in_other_languages(saved):
    action = unicodedata.normalize("NFD", "léchage")
    bouts = read_bouts(saved(delimited([BOUTS[0], [1, 1, 2, action, 0, 9, "1:02,5", "WAHR"]], ";")))
    assert bouts.loc[0, ["action", "start_s", "trained_on"]].tolist() == ["léchage", 62.5, True]


def test_only_bouts_are_written_over(saved, tmp_path):
    bouts = read_bouts(saved(delimited(BOUTS)))
    for content in (delimited(VIDEOS), workbook(VIDEOS), bytes(range(256)), b" \n"):
        with pytest.raises(DataError, match="not a bouts file"):
            write_bouts(bouts, path := saved(content))
        assert path.read_bytes() == content
    with pytest.raises(DataError, match="bouts are CSV"):
        write_bouts(bouts, tmp_path / "bouts.xlsx")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1.234", "5", "", None, "NaN"], [1.234, 5, np.nan, np.nan, np.nan]),
        (["1,234", "0,500"], [1.234, 0.5]),
        (["1,234", "2.5"], [1234, 2.5]),
        (["1.234", "1.234,5", "\u22122"], [1234, 1234.5, -2]),
        (["1\u202f234,5", "1,5E-3"], [1234.5, 0.0015]),
        (["1,234,567", "1,000"], [1234567, 1000]),
        (["1.000", "2.000"], [1, 2]),
    ],
)
def test_numbers_in_any_spelling(cells, expected):
    assert_array_equal(to_numbers(column(*cells), "t.csv"), expected)


@pytest.mark.parametrize(
    ("read", "cells", "message"),
    [
        (to_numbers, ["5", "1,234"], "thousands"),
        (to_numbers, ["0.5", "0,5"], "one decimal mark"),
        (to_numbers, ["5", "1e999"], "finite"),
        (to_numbers, [5, np.inf], "finite"),
        (to_numbers, ["5", "1_0"], "must be a number"),
        (to_numbers, ["5", "#DIV/0!"], "must be a number"),
        (to_seconds, ["1:00", "1:75"], "must be a time"),
        (to_seconds, ["1:00", "1:75:00"], "must be a time"),
        (to_seconds, ["1:00", "0:01:02:15"], "must be a time"),
        (whole_numbers, ["5", "1.000"], "thousands"),
        (whole_numbers, ["5", "1,000"], "thousands"),
        (whole_numbers, ["5", "9" * 19], "whole number"),
        (whole_numbers, ["5", None], "whole number"),
    ],
)
def test_a_doubtful_number_names_its_row(read, cells, message):
    with pytest.raises(DataError, match=f"t.csv, row 3: start is .*{message}"):
        read(column(*cells), "t.csv")


def test_the_file_settles_what_a_column_leaves_open(saved):
    for content in ("a;b\n1,234;x\n", "a\tb\n1,234\t0,5\n"):
        assert to_numbers(read_table(saved(content), text=True)["a"], "t") == [1.234]
    for content in ("a\tb\n1,234\tx\n", "a;b\n1.234;0,5\n", "a;b\n1.000;x\n5;y\n"):
        with pytest.raises(DataError, match=r"row 2.*thousands"):
            to_numbers(read_table(saved(content))["a"], "t")


@given(st.integers(0, 10**8), st.sampled_from(".,"))
def test_a_clock_time_is_exactly_its_seconds(millis, mark):
    minutes, rest = divmod(millis, 60_000)
    tail = f"{rest // 1000:02}{mark}{rest % 1000:03}"
    times = column(f"{minutes}:{tail}", f"-{minutes // 60}:{minutes % 60:02}:{tail}")
    assert to_seconds(times, "t").tolist() == [millis / 1000, -millis / 1000]


def test_times_in_a_workbook(saved):
    rows = [["t"], [dt.time(0, 1, 2, 250_000)], [dt.timedelta(hours=25)], [0.1], ["2:00"]]
    times = to_seconds(read_table(saved(workbook(rows)))["t"], "t")
    assert times.tolist() == [62.25, 90_000, 0.1, 120]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'a,b\n1,"x\n2,y\n3,"z"\n', "row 2: a double quote"),
        (b'a,b\n1,2\n3,"x', "row 3: a double quote"),
        (b"a,b\n1,2\n3,4,5\n", "row 3: 3 cells under 2"),
        (b"a,b\n1,2\n3,4,\n", "row 3: 3 cells under 2"),
        (b"a,A \n1,2\n", "two columns called 'a'"),
        (b"x,y\n1\n", "has no column a"),
        (b"\x89HDF\r\n\x1a\n\0\0", "not text"),
        (b"a\n\x81\x8d\n", "encoding"),
        (b"\xd0\xcf\x11\xe0", r"\.xls\)"),
        pytest.param(workbook(BOUTS)[:-40], "not a whole", id="cut workbook"),
        pytest.param(workbook(BOUTS, VIDEOS), "several sheets", id="two sheets"),
        pytest.param(workbook([["a"], ["=1+1"]]), "row 2: the formula in A2", id="formula"),
    ],
)
def test_a_bad_file_names_its_cause(saved, content, message):
    with pytest.raises(DataError, match=f"train.csv.*{message}"):
        read_table(saved(content), columns=["a"])


def test_a_workbook_names_the_missing_extra(saved, monkeypatch):
    path = saved(workbook(BOUTS))
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(DataError, match=r"pip install.*excel"):
        read_cells(path)


def test_a_file_over_the_limit_can_only_be_sniffed(saved, monkeypatch):
    monkeypatch.setattr("mouse_feats.data.cells._MAX_TABLE_BYTES", 1000)
    path = saved("\na;b\n" + "1;2\n" * 1000 + '"1;2\n')
    assert read_cells(path, limit=2).rows == {2: ["a", "b"], 3: ["1", "2"]}
    with pytest.raises(DataError, match="limit"):
        read_cells(path)


def test_an_accent_far_down_a_windows_file(saved):
    path = saved(("name\n" + "x\n" * 9000 + "Zoé\n").encode("cp1252"))
    assert read_table(path)["name"].iloc[-1] == "Zoé"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize("word", ["5 µg", "Müller", "20 °C", "±", "€", "ÄÖÜ"])
def test_a_short_table_in_each_encoding(saved, encoding, word):
    for delimiter, last in itertools.product(",;\t", ["1", "12"]):  # an odd and an even length
        rows = [["video_name", "note"], ["day1", word], ["day2", last]]
        cells = read_cells(saved(delimited(rows, delimiter, encoding=encoding)))
        assert list(cells.rows.values()) == rows


WORDS = "ID Sex M F 1 12 0,5 3.25 +/+ Größe Käfig Müller Weiß Öl durée Émilie cœur Noël « » … año"
WORDS += " Muñoz ¿Qué? sí Nº µg 5µg °C 20°C ± 3±1 € ‰ ½ ² ™ charset=cp1252"


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        *itertools.product(["", "\ufeff"], ["utf-8", "utf-16-le"]),
        ("\ufeff", "utf-16-be"),
        ("", "cp1252"),
    ],
)
def test_no_made_up_table_is_misread(mark, encoding):
    rng, words = random.Random(0), WORDS.split()
    for length in [1, 2, 2, 3, 5] * 400 + [3000] * 5:
        delimiter, newline, width = (
            rng.choice(",;\t"),
            rng.choice(["\n", "\r\n"]),
            rng.randint(2, 4),
        )
        rows = (rng.choices(words[: rng.choice([9, 99])], k=width) for _ in range(length))
        text = newline.join(map(delimiter.join, rows)) + rng.choice([newline, ""])
        assert decode((mark + text).encode(encoding), "a.csv")[0] == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_the_start_of_a_long_file_may_end_inside_a_character(saved, monkeypatch, encoding):
    path = saved(("animal,scorer\n" + "1,Müller\n" * 50).encode(encoding))
    for size in range(100, 112):
        monkeypatch.setattr("mouse_feats.data.cells._HEAD_BYTES", size)
        assert read_cells(path, limit=40).rows[40] == ["1", "Müller"]


def test_an_ods_file_is_named(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "facts.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("content.xml", "<office:document-content/>")
    for read in (read_table, read_bouts, read_observations):
        with pytest.raises(DataError, match=r"facts.ods is an OpenDocument spreadsheet"):
            read(path)


def test_genotypes_stay_text_through_a_spreadsheet(saved, tmp_path):
    genotypes = ["+/+", "+/-", "-/-", "=cre", "'+/+", "fl/+"]
    write_table(pd.DataFrame({"n": range(6), "+/+": genotypes}), path := tmp_path / "ours.csv")
    rows = list(csv.reader(path.read_text().splitlines()))
    assert not any(row[1].startswith(tuple("=+-@")) for row in rows)
    for content in (path.read_bytes(), workbook(rows), delimited(rows, ";", encoding="cp1252")):
        assert read_table(saved(content))["+/+"].tolist() == genotypes
    typed = [["n", "genotype"], *enumerate(genotypes[:3])]
    for content in (workbook(typed), delimited(typed)):
        assert read_table(saved(content))["genotype"].tolist() == genotypes[:3]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("3.1 3.10", None),
        ("3.2 3.10", None),
        ("007 7", None),
        ("1e5 12", None),
        ("1234567890123456789 1.5", None),
        ("2.50 3.25", [2.5, 3.25]),
        ("25.0 0.125 1e-05 3", [25, 0.125, 1e-5, 3]),
    ],
)
def test_a_column_is_numbers_only_where_nothing_is_lost(saved, cells, expected):
    table = read_table(saved("\n".join(["id", *cells.split()])))
    assert table["id"].tolist() == (expected or cells.split())


@given(st.lists(st.text("01.,-e+", min_size=1, max_size=4), min_size=1, max_size=5))
def test_distinct_cells_stay_distinct(tmp_path_factory, cells):
    path = tmp_path_factory.mktemp("csv") / "t.csv"
    path.write_bytes(delimited([["id", "cage"], *([cell, "A"] for cell in cells)], ";"))
    assert read_table(path, columns=["id"])["id"].nunique() == len(set(cells))


TEXT = st.text(',;\t|"\r\n =1.é', min_size=1, max_size=6).map(str.strip).filter(bool)


@given(st.integers(1, 3).flatmap(lambda n: st.lists(st.tuples(*[TEXT] * n), min_size=1)))
def test_our_own_tables_are_never_taken_for_another_dialect(tmp_path_factory, rows):
    path = tmp_path_factory.mktemp("csv") / "t.csv"
    write_table(pd.DataFrame(rows).add_prefix("c"), path)
    assert list(read_table(path, text=True).itertuples(index=False, name=None)) == rows


def damaged(content, rng):
    scraps = [*(bytes([c]) for c in b'",;\t\r\n\0\xff-:.e['), b"9" * 400, b"nan", b"\xd9\xa3", b""]
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(content) + 1)
        content = content[:at] + rng.choice(scraps) + content[at + rng.choice([0, 0, 1, 4, 40]) :]
    return content


def damaged_sheet(content, rng):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, damaged(old.read(name), rng) if "sheet2" in name else old.read(name))
    return file.getvalue()


@pytest.mark.parametrize("count", [150, pytest.param(1500, marks=pytest.mark.slow)])
@pytest.mark.parametrize("rows", [BOUTS, VIDEOS], ids=["bouts", "videos"])
def test_damaged_files_give_only_clear_errors(saved, rows, count):
    rng, files, refused = random.Random(0), [save(rows) for save in SAVED.values()], []
    for _ in range(count):
        content = rng.choice(files)
        inside = content.startswith(b"PK") and rng.random() < 0.7
        path = saved((damaged_sheet if inside else damaged)(content, rng))
        with contextlib.suppress(DataError):
            check_bouts_path(path)
        try:
            read_bouts(path) if rows is BOUTS else load_dataset(path.parent)
        except DataError as error:
            refused.append(str(error))
    assert 0 < len(refused) < count
    assert [message for message in refused if "train.csv" not in message] == []
