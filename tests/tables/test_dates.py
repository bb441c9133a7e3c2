import numpy as np
import pandas as pd
import pytest

import batchflow_lite as bf
from batchflow_lite import B, Dataset, Pipeline
from batchflow_lite.tables.dates import CALENDAR_FEATURES
from tests.support import assert_close

DATES = np.random.default_rng(0).integers(-(10**9), 2 * 10**9, 300).astype("M8[s]")
DATES[7] = "NaT"


@pytest.mark.parametrize("feature", CALENDAR_FEATURES)
def test_features_equal_those_of_pandas(feature):
    for dates in (DATES, DATES.astype("M8[ns]"), DATES.astype("M8[D]"), DATES.astype(str)):
        found = getattr(Pipeline().calendar_features("date", feature)(date=dates), f"date_{feature}")
        np.testing.assert_array_equal(found, getattr(pd.DatetimeIndex(dates), feature))


def test_cyclical_features_of_windows_are_stacked_at_each_step(tmp_path):
    windows = Dataset.from_arrays(date=DATES[8:].reshape(-1, 2))
    windows.time_steps = {"date": 2}
    steps = windows.p.calendar_features("date", ["day", "year"], cyclical=True).stack(["date_day", "date_year"])
    index = pd.DatetimeIndex(DATES[8:])
    angle = 2 * np.pi * (index.day - 1) / index.days_in_month
    assert_close(steps.collect(B.features), np.c_[np.sin(angle), np.cos(angle), index.year].reshape(-1, 2, 3))
    bf.save(steps, tmp_path / "saved")
    assert bf.load(tmp_path / "saved")(date=DATES[None, :5]).features.shape == (1, 5, 3)


def test_a_saved_step_reads_dates_as_its_training_file_spelt_them(tmp_path):
    (tmp_path / "a.csv").write_text("date,y\n25/12/2020,1\n03/04/2021,2\n")
    bf.save(Dataset.from_table(tmp_path / "a.csv").p.calendar_features("date", "month"), tmp_path / "saved")
    assert bf.load(tmp_path / "saved")(date=["01/02/2022", "2022-07-01"]).date_month.tolist() == [2, 7]


@pytest.mark.parametrize("value", [2020, "01/02/2022", "now"])
def test_what_is_no_date_is_refused(value):
    with pytest.raises(ValueError, match="not a date"):
        Pipeline().calendar_features("date")(date=value)
