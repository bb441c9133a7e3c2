"""Quotes, separators, headers and workbooks, as people and programs write them."""

from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from batchflow_lite import Dataset, TableError


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, name="a.csv", **options):
    Path(name).write_bytes(content.encode())
    dataset = Dataset.from_table(name, **options)
    return {name: values.tolist() for name, values in zip(dataset.columns, dataset.data, strict=True)}


@pytest.mark.parametrize(
    "texts", [['"Stop" he said', "no", '"open'], ['"it starts', "goes on", 'and is 12"'], ['a 3" pipe', '"whole"', "x"]]
)
def test_bare_quotes_among_tabs_are_text(texts):
    content = "n\ttext\n" + "".join(f"{number}\t{text}\n" for number, text in enumerate(texts))
    assert read(content, "a.tsv") == {"n": [0, 1, 2], "text": texts}


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("delimiter", ",\t;")
def test_any_text_that_pandas_writes_is_read_back(seed, delimiter):
    random = np.random.default_rng(seed)
    texts = ["".join(["w", *random.choice(list('ab ,;"\n'), 4), "z"]) for _ in range(12)]
    frame = pd.DataFrame({"n": random.integers(99, size=12), "text": texts, "x": random.normal(size=12)})
    assert read(frame.to_csv(sep=delimiter, index=False)) == frame.to_dict("list")


def test_a_stray_quote_among_commas_joins_no_rows():
    assert read('n,text\n1,"Stop" he said\n2,a 3" pipe\n')["text"] == ['"Stop" he said', 'a 3" pipe']
    with pytest.raises(TableError, match="row 2: a quote"):
        read('n,text\n1,"it starts\n2,goes on\n3,a 3" pipe\n')


@pytest.mark.parametrize("end", ["", "\n\n,\n"])
def test_na_is_missing_only_where_all_text_is_quoted(end):
    assert read('"","code"\n"1","US"\n"2",NA\n"3","NA"\n' + end)["code"] == ["US", None, "NA"]
    assert read('"n","code"\n1,US\n2,NA\n' + end)["code"] == ["US", "NA"]


@pytest.mark.parametrize(
    ("content", "name", "options"),
    [
        ('  a    b  c\n1.5   10  "x y"\n  2  200  z\n', "a.txt", {}),
        ('a b c\n1.5 10 "x y"\n2 200 z\n', "a.dat", {}),
        ('1.5   10\t"x y"\n2.0  200\t"z"\n', "a.data", {"header": ["a", "b", "c"]}),
    ],
)
def test_columns_aligned_with_spaces(content, name, options):
    assert read(content, name, **options) == {"a": [1.5, 2], "b": [10, 200], "c": ["x y", "z"]}


def test_spaces_in_one_column_of_text_separate_nothing():
    assert read("Model name\nGolf 7\nPolo 5\n") == {"Model name": ["Golf 7", "Polo 5"]}


@pytest.mark.parametrize(
    "content", ["no,dull\nyes,fine\nno,slow\n", "0,nice\n1,bad\n", "1,?\n2,5\n3,6\n", "2024-01-01,a\n2024-01-02,b\n"]
)
def test_a_first_row_that_is_like_the_others_is_no_header(content):
    with pytest.raises(TableError, match="header="):
        read(content)
    assert len(read(content, header=["a", "b"], types={"b": str})["a"]) == content.count("\n")


def test_a_row_that_starts_with_a_hash_may_be_the_header_or_data():
    assert read("# x,y\n1,2\n3,4\n") == {"# x": [1, 3], "y": [2, 4]}
    assert read("#f00,1\n#0f0,2\n", header=["color", "n"])["color"] == ["#f00", "#0f0"]
    assert read("color,n\n#f00,1\n#0f0,2\n")["color"] == ["#f00", "#0f0"]


def test_cells_under_blank_names_are_kept_and_long_cells_are_whole():
    long = "x" * 300_000
    assert read(f'a,b,,\n1, "{long}",,\n2,y,z,\n') == {"a": [1, 2], "b": [long, "y"], "Unnamed: 2": [None, "z"]}


def test_merged_cells_fill_their_rows_and_a_formula_needs_its_value():
    book = openpyxl.Workbook()
    for row in [["Sales"], ["shop", "n", "twice"], ["Ely", 1, 2], [None, 2, "=B4*2"], [None, 4, 8], [None, 5, 10]]:
        book.active.append(row)
    for cells in ("A1:C1", "A3:A5"):
        book.active.merge_cells(cells)
    book.save("a.xlsx")
    dataset = Dataset.from_table("a.xlsx")
    assert dataset.shop.tolist() == ["Ely", "Ely", "Ely", None]
    with pytest.raises(TableError, match="formula in C4 has no stored value"):
        _ = dataset.twice


def test_rows_above_a_blank_line_are_no_title():
    assert read("k,v\nx,1\n\ny,unknown\nz,3\nw,4\n", missing="unknown")["k"] == ["x", "y", "z", "w"]
    with pytest.raises(TableError, match="row 4: 'unknown'"):
        read("k,v\nx,1\n\ny,unknown\nz,3\nw,4\n")
