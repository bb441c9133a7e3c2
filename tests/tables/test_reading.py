"""Tables as people save them give the clean table, or an error that names the cause and its remedy."""

import datetime
import json
import pickle
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchflow_lite import B, Batch, Dataset, TableError
from batchflow_lite.tables import columns, csv_blocks, reading
from tests.support import assert_same

HEADER = ["model", "price", "Fuel Type", "size", "sold"]
ROWS = [
    ["Golf", "12990", "Petrol", "1.5", "2024-01-02"],
    ["Polo, GTI", "950", "Diesel", "2", "2024-02-01"],
    ["Škoda", "25000", "", "0.999", "2024-03-04"],
    ["NA", "8400", "Petrol", "", "2024-11-12"],
    ["Up", "7210", "Petrol", "1.25", "2024-05-06"],
]
CLEAN = {
    "model": np.array([row[0] for row in ROWS], object),
    "price": np.array([12990, 950, 25000, 8400, 7210]),
    "Fuel Type": np.array([row[2] or None for row in ROWS], object),
    "size": np.array([1.5, 2, 0.999, np.nan, 1.25]),
    "sold": np.array([row[4] for row in ROWS], "datetime64[us]"),
}


def text(rows=ROWS, header=HEADER, separator=",", end="\n", pad="", **changes):
    """A CSV file's text. `changes` are functions of a column's cells, by its name."""
    rows = [
        [changes[name](cell) if name in changes and cell else cell for name, cell in zip(HEADER, row, strict=False)]
        + row[5:]
        for row in rows
    ]
    quoted = [
        [f'"{cell}"' if separator in cell else cell for cell in row] for row in [header, *rows] if row is not None
    ]
    return "".join(separator.join(pad + cell + pad for cell in row) + end for row in quoted)


def columns_of(dataset):
    return dataset.p.collect({name: B(name) for name in dataset.columns}, batch_size=2, shuffle=True)


def assert_clean(dataset):
    found = columns_of(dataset)
    assert_same(found, CLEAN)
    assert [each.dtype for each in found.values()] == [each.dtype for each in CLEAN.values()]


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, name="cars.csv", **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Dataset.from_table(tmp_path / name, **options)

    return write_and_read


SAME = {
    "clean": text(),
    "semicolons": text(separator=";"),
    "tabs": text(separator="\t"),
    "byte-order mark": "\ufeff" + text(),
    "CRLF": text(end="\r\n"),
    "mixed line ends": text().replace("\n", "\r\n", 2),
    "no last line end": text().rstrip(),
    "spaces": text(pad=" "),
    "blank rows": "\n" + text(end="\n  \n\n"),
    "rows of bare separators": ",,,,\n" + text(end="\n,,,,\n") + ",,\n",
    "trailing separator": text(end=",\n"),
    "trailing separator under the header": text(end=",\n").replace(",\n", "\n", 1),
    "a blank first column": "," + text(end="\n,"),
    "missing as a word": text().replace("Petrol,,", "Petrol,N/A,"),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_the_same_result_as_the_clean_file(read, content):
    assert_clean(read(content))


def comma(cell):
    return cell.replace(".", ",")


def grouped(mark):
    return lambda cell: f"{int(cell):,}".replace(",", mark)


def day_first(cell):
    return "/".join(cell.split("-")[::-1])


ONE_READING = {
    "title": ("Cars, 2024\n\n" + text(), "skipped row 1, 'Cars 2024'"),
    "padded title": ("Cars,,,,\n,,,,\n" + text(), "skipped row 1"),
    "title over semicolons": ("Cars, all of them\n" + text(separator=";"), "skipped row 1"),
    "export details": ("Exported,today\nBy,the office\nRows,5\n\n" + text(), "skipped row 3"),
    "many comments": ("# a, b, c, d, e\n" * 300 + text(), "skipped row 300"),
    "sep line": ("sep=|\n" + text(separator="|"), "sep="),
    "decimal commas": (text(separator=";", size=comma), "'size' has a decimal comma"),
    "thousands commas": (text(price=grouped(",")), "'price' has commas between thousands"),
    "currency": (text(price=lambda cell: f"£{int(cell):,}"), "is in £"),
    "thousands spaces": (text(price=grouped("\u202f")), ""),
}


@pytest.mark.parametrize(("content", "note"), ONE_READING.values(), ids=ONE_READING)
def test_a_file_with_one_reading_needs_no_option_and_says_what_was_inferred(read, content, note):
    dataset = read(content)
    assert_clean(dataset)
    assert note in " ".join(dataset.table.notes)


FIXED = {
    "no header": (text(header=None), r"looks like data.*header=\[", {"header": HEADER}),
    "units": (
        text([["", "GBP", "", "litres", ""], *ROWS]),
        r"'price', row 2: 'GBP'.*skip_rows=\[2\]",
        {"skip_rows": [2]},
    ),
    "totals": (text([*ROWS, ["Total", "1", "", "", ""]]), "row 7.*skip_footer=1", {"skip_footer": 1}),
    "totals with no label": (text([*ROWS, ["", "54550", "", "", ""]]), "row 7.*skip_footer=1", {"skip_footer": 1}),
    "note": (text() + "Source: a survey\n", "row 7.*skip_footer=", {"skip_footer": 1}),
    "padded note": (text() + "Source: a survey,,,,\n", "row 7.*skip_footer=1", {"skip_footer": 1}),
    "a header again": (text([*ROWS[:2], HEADER, *ROWS[2:]]), r"row 4.*skip_rows=\[4\]", {"skip_rows": [4]}),
    "a total in the middle": (
        text([*ROWS[:2], ["Subtotal", "13940", "", "3.5", ""], *ROWS[2:]]),
        r"row 4: 'Subtotal'.*skip_rows=\[4\]",
        {"skip_rows": [4]},
    ),
    "percent": (text(size=lambda cell: cell + "%"), "'1.5%'.*strip='%'", {"strip": "%"}),
    "thousands dots": (
        text(separator=";", price=grouped("."), size=comma),
        "'price', row 2: '12.990' can be read in two ways.*thousands='.'",
        {"thousands": ".", "decimal": ","},
    ),
    "one currency sign": (text().replace("8400", "£8400"), "'£8400'.*strip='£'", {"strip": "£"}),
    "Windows encoding": (text().encode("cp1252"), "not UTF-8.*encoding='cp1252'", {"encoding": "cp1252"}),
    "UTF-16": (text().encode("utf-16"), "encoding='utf-16'", {"encoding": "utf-16"}),
    "ambiguous dates": (text(sold=day_first), "'sold', row 2: '02/01/2024'.*date_format=", {"date_format": "%d/%m/%Y"}),
    "a word for missing": (text().replace("Petrol,,", "Petrol,?,"), r"row 5: '\?'.*missing=\['\?'\]", {"missing": "?"}),
}


@pytest.mark.parametrize(("content", "message", "remedy"), FIXED.values(), ids=FIXED)
def test_an_error_names_the_cause_and_the_option_that_fixes_it(read, content, message, remedy):
    with pytest.raises(TableError, match=f"cars.csv.*{message}"):
        columns_of(read(content))
    assert_clean(read(content, **remedy))


@pytest.mark.parametrize("content", ["price;size\n12.990;1,5\n25.125;2\n", 'price,size\n"12,990",1\n"25,125",2\n'])
def test_either_answer_to_a_number_with_two_readings_works(read, content):
    mark = content[content.index("990") - 1]
    with pytest.raises(TableError, match=f"two ways.*thousands='{mark}'.*decimal='{mark}'"):
        read(content, columns="price")
    assert read(content, thousands=mark).price.tolist() == [12990, 25125]
    assert read(content, decimal=mark).price.tolist() == [12.99, 25.125]


def test_a_fault_in_one_column_stops_only_those_who_read_it(read):
    dataset = read(text().replace("8400", "sold"))
    batch = pickle.loads(pickle.dumps(dataset.next_batch(5)))
    assert_same(batch.sold, CLEAN["sold"])
    assert "unreadable: price" in repr(dataset)
    assert "is not a number" in dataset._repr_html_()
    assert "Golf" in batch._repr_html_()
    with pytest.raises(TableError, match="column 'price', row 5"):
        _ = batch.price


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (text().replace("\nUp,7210", "\n\nUp,about 52"), "cars.csv, column 'price', row 7: 'about 52' is not a number"),
        (text().replace("8400", '"£8,000"'), "cars.csv, column 'price', row 5: '£8,000' is not a number"),
        ("", "cars.csv is empty"),
        (" \n,,\n", "cars.csv is empty"),
        ("a,b\n", "cars.csv has no rows"),
        (text().replace("Golf", "Golf, SE"), "row 2: expected 5 cells.*found 6"),
        (text()[:-20], "row 6: expected 5 cells"),
        (text().replace("2024-03", '"2024-03'), "row 4: a quote is opened and never closed"),
        (text().replace("size", "price"), "2 columns called 'price'"),
        (text().replace("11-12", "13-12"), "row 5: '2024-13-12' is not a date"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(read, content, message):
    with pytest.raises(TableError, match=message):
        columns_of(read(content))


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["00501", "10001"], {}, ["00501", "10001"]),
        (["12345678901234567890", "1"], {}, ["12345678901234567890", "1"]),
        (["9007199254740993", "-1", "+2"], {}, [9007199254740993, -1, 2]),
        (["1e3", ".5", "\N{MINUS SIGN}2.", "inf"], {}, [1000.0, 0.5, -2.0, np.inf]),
        (["51.507", "48.850"], {}, [51.507, 48.85]),
        (["-999.0", "2"], {"missing": [-999]}, [np.nan, 2.0]),
        (["0", "1"], {"types": {"x": bool}}, [False, True]),
        (["TRUE", "false"], {}, [True, False]),
        (["208", "308", "RCZ"], {"types": {"x": str}}, ["208", "308", "RCZ"]),
        (["007", "8"], {"types": {"x": int}}, [7, 8]),
        (["13/01/2024", "02/01/2024"], {}, [datetime.datetime(2024, 1, 13), datetime.datetime(2024, 1, 2)]),
        (["2 Jan 2024", '"March 3, 2024"'], {}, [datetime.datetime(2024, 1, 2), datetime.datetime(2024, 3, 3)]),
        (['"1,200.50"', "3"], {}, [1200.5, 3.0]),
        (['"1,200,300"', '"4,500"'], {}, [1200300, 4500]),
        (['"1.200,5"', "4.500"], {}, [1200.5, 4500.0]),
        (["\uff11\uff12", "3"], {}, [12, 3]),
        (["4711", "AB 12"], {}, ["4711", "AB 12"]),
        (["192.168.100.200", "172.217.100.110"], {}, ["192.168.100.200", "172.217.100.110"]),
        (["None", "NA"], {}, ["None", "NA"]),
        (["07.00.00", "23.00.00"], {}, ["07.00.00", "23.00.00"]),
        (["9007199254740993", "", "1"], {}, ["9007199254740993", None, "1"]),
        (["9007199254740993", "", "1"], {"types": {"x": int}}, [9007199254740993, None, 1]),
        (["9007199254740993.25", "1.5"], {}, ["9007199254740993.25", "1.5"]),
        (["13/01/2024 10:00:00.250"], {}, [datetime.datetime(2024, 1, 13, 10, 0, 0, 250000)]),
        (["2024-01-02T03:00:00+02:00"], {}, [datetime.datetime(2024, 1, 2, 1)]),
    ],
)
def test_types(read, cells, options, expected):
    found = read("x,y\n" + "".join(f"{cell},a\n" for cell in cells), **options).p.collect(B.x).tolist()
    assert repr(found) == repr(expected)


def test_every_format_and_table_library_gives_the_same_columns(tmp_path):
    frame = pd.DataFrame(CLEAN)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    frame.to_csv(tmp_path / "a.tsv", sep="\t", index=False)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True, date_format="iso")
    categorical = frame.astype({"model": "category"}).set_axis([9, 7, 5, 3, 1])
    for source in (*tmp_path.iterdir(), frame, categorical, pl.from_pandas(categorical), pa.table(frame)):
        assert_clean(Dataset.from_table(source))


def test_a_workbook_is_checked_as_a_csv_file_is(tmp_path):
    book = openpyxl.Workbook()
    for row in [["Prices"], [], ["a", "b", "c"], [12.995, 1, 2], [950, 2, 3], [1, "about 52", 4]]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(TableError, match="column 'b', row 6: 'about 52'"):
        columns_of(Dataset.from_table(tmp_path / "a.xlsx"))
    assert Dataset.from_table(tmp_path / "a.xlsx", skip=2, columns="a").p.collect(B.a).tolist() == [12.995, 950, 1]
    book.create_sheet("Notes", 0).append(["Exported today"])
    book.save(tmp_path / "a.xlsx")
    assert Dataset.from_table(tmp_path / "a.xlsx").c.tolist() == [2, 3, 4]
    book["Notes"].append(["rows", 3])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(TableError, match="several sheets.*sheet="):
        Dataset.from_table(tmp_path / "a.xlsx")
    assert len(Dataset.from_table(tmp_path / "a.xlsx", sheet="Sheet", skip=2, columns="a")) == 3


def test_json_lines_may_lack_keys_and_hold_vectors(read):
    dataset = read("\n".join(map(json.dumps, [{"v": [1, 2], "n": 1}, {"v": [3, 4]}])), "a.jsonl")
    assert_same(columns_of(dataset), {"v": [[1, 2], [3, 4]], "n": [1, np.nan]})
    with pytest.raises(TableError, match="row 2: expected one JSON object"):
        read('{"a": 1}\n[1]', "a.jsonl")


def test_a_glob_joins_files_by_column_name_and_remembers_each_rows_file(tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1,x\n")
    (tmp_path / "2.csv").write_text("b;a\n\ny;2.5\n")
    dataset = Dataset.from_table(tmp_path / "*.csv")
    assert_same(columns_of(dataset), {"a": [1, 2.5], "b": ["x", "y"]})
    assert dataset.table.locate(1).endswith("2.csv, row 3")
    (tmp_path / "3.csv").write_text("a,c\n1,2\n")
    with pytest.raises(TableError, match=r"differ in the columns \['b', 'c'\]"):
        Dataset.from_table(tmp_path / "*.csv")
    with pytest.raises(FileNotFoundError, match="No file matches"):
        Dataset.from_table(tmp_path / "*.tsv")


def test_columns_and_rows_are_chosen_and_typos_are_named(read):
    assert read(text(), columns=["size", "price"], dropna="size").p.collect(B.price).tolist() == [
        12990,
        950,
        25000,
        7210,
    ]
    with pytest.raises(KeyError, match="Did you mean 'price'"):
        read(text(), columns=["prise"])
    with pytest.raises(TypeError, match="Did you mean 'delimiter'"):
        read(text(), delimeter=";")


def test_types_hold_across_chunks(read, monkeypatch):
    monkeypatch.setattr(csv_blocks, "block_bytes", lambda *args: 512)
    content = "a,b\n" + "1,\n" * 600
    assert_same(read(content + "2.5,x\n").p.collect((B.a, B.b), 601), ([1] * 600 + [2.5], [None] * 600 + ["x"]))
    with pytest.raises(TableError, match="row 602: 'x'"):
        read(content + "x,\n", columns="a")
    codes = read("a,b\n" + "1.50,x\n" * 600 + "A1,x\nB2,x\nC3,x\n")
    assert codes.a.tolist() == ["1.50"] * 600 + ["A1", "B2", "C3"]


def test_a_large_table_is_converted_once_to_mapped_columns(read, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_IN_MEMORY", 10)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    dataset = read(text())
    assert_clean(dataset)
    assert isinstance(dataset.columns["price"].values.base, np.memmap)
    with monkeypatch.context() as patch:
        patch.delattr(reading, "FileReader")
        assert_clean(Dataset.from_table(tmp_path / "cars.csv"))
    assert len(read(text(ROWS[:2]))) == 2
    assert len(list((tmp_path / "cache").glob("*/tables/*"))) == 1
    assert_clean(dataset)


def test_load_reads_a_file_once_by_row_or_by_id(tmp_path, monkeypatch):
    class Fetching(Batch):
        components = "price", "size"

    (tmp_path / "cars").write_text(text(separator=";", size=comma))
    reads, read_table = [], reading.read_table
    monkeypatch.setattr(reading, "read_table", lambda *args: reads.append(1) or read_table(*args))
    options = {"src": tmp_path / "cars", "fmt": "csv", "decimal": ","}
    assert_same(Dataset(5, Fetching).p.load(**options).collect(B.size, batch_size=1), CLEAN["size"])
    assert len(reads) == 1
    assert Dataset(["Up", "Golf"]).p.load(**options, index_col="model").collect(B.price).tolist() == [7210, 12990]


@pytest.mark.parametrize("cell", ["(5)", "5-", "<5", "#DIV/0!", "5 cc"])
def test_no_remedy_would_strip_a_sign_that_means_something(read, cell):
    with pytest.raises(TableError, match="count it as missing") as caught:
        read(f"a,b\n1,x\n2,x\n{cell},x\n", columns="a")
    assert "strip=" not in str(caught.value)


def test_a_table_of_one_column(read, tmp_path):
    with pytest.raises(TableError, match="header=True"):
        read("tags\na|b\nc|d\n")
    assert read("tags\na|b\nc|d\n", header=True).p.collect(B.tags).tolist() == ["a|b", "c|d"]
    Dataset.from_arrays(x=[1.5, np.nan, 2]).p.dump(tmp_path / "x.csv").run(2)
    assert_same(Dataset.from_table(tmp_path / "x.csv").p.collect(B.x), [1.5, np.nan, 2])


def test_pandas_own_types_become_text_and_a_number_may_mean_missing():
    frame = pd.DataFrame({"month": pd.period_range("2020-01", periods=2, freq="M"), "bin": pd.cut([1, 3], [0, 2, 4])})
    found = columns_of(Dataset.from_table(frame.assign(n=[-999, 2]), missing=[-999]))
    assert_same(found, {"month": ["2020-01", "2020-02"], "bin": ["(0, 2]", "(2, 4]"], "n": [np.nan, 2]})


def test_a_cache_is_renewed_where_mapped_files_cannot_be_deleted(read, tmp_path, monkeypatch):
    old = read(text(), cache=tmp_path / "cache")
    (folder,) = (tmp_path / "cache").iterdir()
    monkeypatch.setattr(columns.shutil, "rmtree", lambda *args, **kwargs: None)
    assert len(read(text(ROWS[:2]), cache=tmp_path / "cache")) == 2
    assert (folder / "1.values").read_bytes() == CLEAN["price"].tobytes()
    assert_clean(old)


@pytest.mark.parametrize(
    "values",
    [[2**62 + 1, None, -(2**62) - 3], [Decimal("0.123456789012345678901"), None, Decimal(2)], [10**25 + 1, None, 7]],
)
@pytest.mark.parametrize("is_mapped", [False, True])
def test_long_numbers_keep_every_digit_in_reading_and_writing(tmp_path, values, is_mapped):
    column = pa.array(values, pa.decimal128(30) if values[0] > 2**63 else None)
    pq.write_table(pa.table({"id": column, "n": [1, 2, 4]}), tmp_path / "in.parquet")
    dataset = Dataset.from_table(tmp_path / "in.parquet", cache=tmp_path / "cache" if is_mapped else None)
    assert dataset.id.tolist() == values
    for fmt in ("csv", "jsonl", "parquet", "xlsx"):
        dataset.p.dump(tmp_path / f"out.{fmt}").run(2)
        found = Dataset.from_table(tmp_path / f"out.{fmt}", types={"id": str}).id
        assert [each and Decimal(each) for each in found] == values


def test_decimals_that_a_float_holds_become_floats():
    column = pa.array([Decimal("19.99"), Decimal("0.07"), None], pa.decimal128(38, 18))
    assert repr(Dataset.from_table(pa.table({"x": column})).x.tolist()) == "[19.99, 0.07, nan]"


def test_the_folders_of_a_parquet_dataset_are_columns(tmp_path):
    table = pa.table({"n": [1, 2, 3], "town": ["Le Mans", "Oslo", None], "month": [3, 12, 12]})
    pq.write_to_dataset(table, tmp_path / "parts", partition_cols=["month", "town"])
    found = Dataset.from_table(tmp_path / "parts")
    order = found.n.argsort()
    assert {name: getattr(found, name)[order].tolist() for name in found.columns} == table.to_pydict()


def test_nested_lists_become_arrays(read):
    cubes = np.arange(300 * 8).reshape(300, 2, 2, 2)
    assert_same(read("".join(json.dumps({"x": each}) + "\n" for each in cubes.tolist()), "a.jsonl").x, cubes)
    ragged = read('{"x": [[1, 2]]}\n{"x": [[3, 4], [5, 6]]}\n', "b.jsonl").x
    assert [each.shape for each in ragged] == [(1, 2), (2, 2)]
    assert read('{"x": [1152921504606846977, null]}', "c.jsonl").x.tolist() == [[2**60 + 1, None]]
    with pytest.raises(TableError, match="more than 32 deep"):
        read('{"x": ' + "[" * 99 + "]" * 99 + "}", "d.jsonl")


def test_json_values_may_change_their_kind_after_many_lines(read):
    records = [{"n": 1, "id": 2**60 + 1, "late": None}] * 300 + [{"n": 0.5, "id": None, "late": "x", "new": True}]
    found = read("\n".join(map(json.dumps, records)), "a.jsonl")
    for name in ("n", "id", "late"):
        assert getattr(found, name).tolist() == [each[name] for each in records]
    assert found.new[-1] == 1


def test_a_company_called_total_is_data_and_a_late_sum_is_not(read):
    assert read("firm,sales\nBP,10\nShell,25\nTotal,31\nEni,4\n").sales.tolist() == [10, 25, 31, 4]
    with pytest.raises(TableError, match="row 100002: 'GRAND TOTAL'"):
        read("firm,sales\n" + "Acme Ltd,2\n" * 100_000 + "GRAND TOTAL,200000\n" + "Acme Ltd,3\n" * 20_000)
