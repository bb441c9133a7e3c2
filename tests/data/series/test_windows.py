"""Windows equal NumPy's, and their parts share no row."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from batchflow_lite import B, Dataset, Pipeline
from batchflow_lite.fingerprint import fingerprint
from batchflow_lite.pipeline.serialization.fingerprints import dataset_content
from batchflow_lite.research import cross_validate
from tests.numpy_model import NumpyModel
from tests.support import assert_same


def random_case(seed, least=1):
    """Rows of several series that start at different times and have holes, and options for `windows`."""
    random = np.random.default_rng(seed)
    has_time, is_interleaved = random.random(2) < 0.5
    times = [np.arange(random.integers(least, 400)) + random.integers(20) for _ in range(random.integers(1, 4))]
    times[0] = np.arange(400)
    times = [each[random.random(len(each)) > 0.01 * has_time] for each in times]
    time, group = np.concatenate(times), np.repeat(np.arange(len(times)), list(map(len, times)))
    order = np.argsort(time, kind="stable") if is_interleaved else np.arange(len(time))
    columns = {"row": np.arange(len(time)), "time": time[order], "group": group[order]}
    options = dict(
        zip(("length", "horizon", "stride", "gap"), random.integers([1, 1, 1, 0], [9, 4, 5, 3]), strict=True)
    )
    options |= {"targets": {"next": "row", "next_time": "time"}, "groups": "group" if len(times) > 1 else None}
    options |= {"time": "time", "breaks": True} if has_time else {}
    return columns | {"x": random.normal(size=(len(time), 2))}, options


@pytest.mark.filterwarnings("ignore:.*too few rows")
@pytest.mark.parametrize("seed", range(60))
def test_windows_are_those_of_numpy(seed):
    columns, options = random_case(seed)
    length, gap = options["length"], options["gap"]
    span, expected = length + gap + options["horizon"], []
    for _, group in pd.DataFrame({name: columns[name] for name in ("row", "time")}).groupby(
        columns["group"], sort=False
    ):
        for run in np.split(group.row.to_numpy(), np.flatnonzero(np.diff(group.time) != 1) + 1):
            expected += list(sliding_window_view(run, span)[:: options["stride"]]) if len(run) >= span else []
    expected = np.array(expected)
    windows = Dataset.from_arrays(**columns).windows(**options)
    found = windows.p.collect((B.row, B.next, B.x), 37, shuffle=True)
    assert_same(found, (expected[:, :length], expected[:, length + gap :], columns["x"][expected[:, :length]]))


def assert_earlier(first, second, has_time):
    """No row of one part is in the other, and all of the first come before all of the second."""
    assert not set(np.c_[first.row, first.next].flat) & set(np.c_[second.row, second.next].flat)
    if has_time:
        assert first.next_time.max() < second.time.min()
    for group in set(first.group[:, 0]) & set(second.group[:, 0]):
        assert first.next[first.group[:, 0] == group].max() < second.row[second.group[:, 0] == group].min()


@pytest.mark.parametrize("seed", range(60))
def test_no_row_of_a_later_part_is_in_an_earlier_one(seed):
    columns, options = random_case(seed, least=100)
    windows = Dataset.from_arrays(**columns).windows(**options).split([0.6, 0.2, 0.2])
    for pair in itertools.combinations([windows.train, windows.validation, windows.test], 2):
        assert_earlier(*pair, "time" in options)
    folds = [windows.train.cv_split(n_splits=3).cv(number) for number in range(3)]
    for fold in folds:
        assert_earlier(fold.train, fold.test, "time" in options)
        assert_earlier(fold.test, windows.validation, "time" in options)
    assert len(folds[0].train) < len(folds[1].train) < len(folds[2].train)


def test_a_split_loses_only_the_windows_across_its_cuts():
    windows = Dataset.from_arrays(x=np.arange(100)).windows(5, targets="x").split([0.7, 0.1, 0.2])
    edges = [
        (part.x.min(), part.targets.max(), len(part)) for part in (windows.train, windows.validation, windows.test)
    ]
    assert edges == [(0, 69, 65), (70, 89, 15), (90, 99, 5)]
    with pytest.raises(ValueError, match="No window of 6 rows fits in the period of `test`"):
        windows.split(0.97)


@pytest.mark.parametrize("how", [{"shuffle": True}, {"shuffle": 0}, {"stratify": "x"}])
def test_a_shuffled_split_is_refused(how):
    windows = Dataset.from_arrays(x=np.arange(100)).windows(5)
    for split in (windows.split, windows.cv_split):
        with pytest.raises(ValueError, match="Windows overlap"):
            split(**how)


def test_whole_series_can_be_split_by_group():
    rows = Dataset.from_arrays(x=np.arange(100), person=np.arange(100) // 10)
    windows = rows.windows(4, groups="person").split(0.8, shuffle=True, groups="person")
    assert (len(windows.train), len(windows.test)) == (56, 14)
    assert not set(windows.train.person.flat) & set(windows.test.person.flat)
    with pytest.raises(ValueError, match="`groups` must be constant within a series"):
        rows.windows(4).split(groups="person")


@pytest.mark.parametrize(
    ("days", "message"),
    [
        ([1, 2, 3, 3, 4, 5], "repeats the time 2024-01-03"),
        ([2, 3, 4, 1, 2, 3], "is out of order"),
        ([1, 2, 3, 5, 6, 7], "has the time 2024-01-05.* rows may be missing"),
        ([1, 2, 3, None, 5, 6], "has no time"),
    ],
)
def test_irregular_times_name_their_row_or_are_breaks(days, message, tmp_path):
    lines = [f"{'' if day is None else f'2024-01-0{day}'},{row}\n" for row, day in enumerate(days)]
    (tmp_path / "days.csv").write_text("".join(["day,x\n", *lines]))
    dataset = Dataset.from_table(tmp_path / "days.csv")
    with pytest.raises(ValueError, match=rf"days.csv, row 5 \(id 3\) {message}"):
        dataset.windows(2, time="day")
    expected = [[0, 1], [1, 2], [3, 4], [4, 5]] if None not in days else [[0, 1], [1, 2], [4, 5]]
    assert dataset.windows(2, time="day", breaks=True).x.tolist() == expected


@pytest.mark.parametrize("frequency", ["MS", "ME", "QE", "YS", "W", "15min", None])
def test_calendar_steps_and_rounded_floats_are_regular(frequency):
    times = pd.date_range("2019-01-01", periods=30, freq=frequency).to_numpy() if frequency else np.arange(30) * 0.1
    assert len(Dataset.from_arrays(time=times).windows(3, time="time")) == 28
    with pytest.raises(ValueError, match="id 7 .* rows may be missing"):
        Dataset.from_arrays(time=np.delete(times, 7)).windows(3, time="time")


@pytest.mark.parametrize("frequency", ["h", "D"])
def test_times_with_a_zone_are_regular_across_summer_time(frequency):
    times = pd.Series(pd.date_range("2024-03-30", periods=40, freq=frequency, tz="Europe/Oslo"))
    assert len(Dataset.from_arrays(time=times).windows(3, time="time")) == 38
    with pytest.raises(ValueError, match="rows may be missing"):
        Dataset.from_table(times.drop(30).rename("time")).windows(3, time="time")


def test_rows_that_are_known_not_to_follow_one_another_are_refused():
    with pytest.raises(ValueError, match="shuffled split"):
        Dataset.from_arrays(x=np.arange(50)).split().train.windows(3)
    with pytest.raises(TypeError, match="windows already"):
        Dataset.from_arrays(x=np.arange(50)).windows(3).windows(3)
    with pytest.raises(ValueError, match="has left out rows"):
        Dataset.from_table({"x": [1, None, 3, 4]}, dropna=True).windows(2)
    assert Dataset.from_table({"x": [None, 2, 3]}, dropna=True).windows(2).x.tolist() == [[2, 3]]
    assert Dataset.from_arrays(x=np.arange(10)).split(0.7, shuffle=False).test.windows(3).x.tolist() == [[7, 8, 9]]


@pytest.mark.parametrize("seed", range(5))
def test_filling_is_that_of_pandas_and_leaves_the_targets(seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"group": random.integers(3, size=90), "x": random.normal(size=90), "row": np.arange(90)})
    frame.loc[random.random(90) < 0.4, "x"] = np.nan
    options = {"groups": "group", "targets": {"y": "x", "next": "row"}, "ffill": "x"}
    windows = Dataset.from_table(frame).windows(3, **options)
    assert_same(windows.x, frame.groupby("group").x.ffill().to_numpy()[windows.row])
    assert_same(windows.y, frame.x.to_numpy()[windows.next])
    whole = Dataset.from_table(frame).windows(3, dropna=True, **options)
    assert_same(whole.row, windows.row[~np.isnan(np.c_[windows.x, windows.y]).any(1)])


def test_filling_does_not_cross_a_break():
    dataset = Dataset.from_table({"time": [5, 6, 1, 2], "word": ["a", None, None, "b"]})
    assert dataset.windows(2, time="time", breaks=True, ffill=True).word.tolist() == [["a", "a"], [None, "b"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 0}, "`length` of at least 1"),
        ({"length": 11}, "needs 11 rows, but the longest continuous series has 10"),
        ({"length": 2, "horizon": 2}, "Specify the targets too"),
        ({"length": 2, "targets": {"x": "x"}}, "another name"),
        ({"length": 2, "targets": "xx"}, "Did you mean 'x'"),
        ({"length": 2, "breaks": True}, "needs `time`"),
        ({"length": 2, "time": list("abcdefghij")}, "dates or numbers"),
        ({"length": 2, "groups": [1.0] * 9 + [np.nan]}, "id 9 has no group"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Dataset.from_arrays(x=np.arange(10)).windows(**options)


def test_groups_too_short_for_a_window_are_reported():
    with pytest.warns(UserWarning, match="1 of the groups"):
        Dataset.from_arrays(x=np.arange(5)).windows(3, groups=[0, 0, 0, 1, 1])


def test_windows_are_never_copied_whole():
    rows = Dataset.from_arrays(x=np.zeros(100_000))
    tracemalloc.start()
    windows = rows.windows(500, targets="x").split()
    windows.train.next_batch(32, shuffle=True).x[:] = 1
    dataset_content(windows)
    pickle.dumps(windows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * rows.x.nbytes
    assert not rows.x.any()


def test_the_fingerprint_follows_the_rows_and_the_options():
    def digest(last=0, length=3, **options):
        return fingerprint(
            dataset_content(Dataset.from_arrays(x=np.r_[1:20, last]).windows(length, targets="x", **options))
        )

    assert digest() == digest()
    assert len({digest(), digest(last=1), digest(length=2, gap=1), digest(length=2, horizon=2), digest(stride=2)}) == 5


def test_an_error_names_the_row_where_its_window_starts(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,1\n2,2\n3,3\n4,4\n,5\n6,6\n")
    windows = Dataset.from_table(tmp_path / "a.csv").windows(2, stride=2)
    train = windows.p.init_model("net", NumpyModel).train_model("net", inputs=B.x, targets=B.y[:, 0])
    with pytest.raises(ValueError, match=r"The window from .*a.csv, row 6 \(id 2\) has a missing value"):
        train.run(2)


def test_cross_validation_walks_forward():
    seen = []
    windows = Dataset.from_arrays(x=np.arange(80) / 80).windows(3, targets="x")
    template = Pipeline().init_model("net", NumpyModel).train_model("net", inputs=B.x, targets=B.targets)
    cross_validate(template, windows, lambda true, _: seen.append(true.min() * 80) or 0, n_splits=3, batch_size=8)
    assert seen == pytest.approx([23, 43, 63])


@pytest.mark.parametrize("method", ["split", "cv_split"])
def test_the_index_of_windows_cannot_be_split(method):
    windows = Dataset.from_arrays(x=np.arange(50)).windows(3).split()
    for index in (windows.index, windows.train.index):
        with pytest.raises(TypeError, match="Windows overlap"):
            getattr(index, method)()
