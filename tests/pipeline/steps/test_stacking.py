"""Fitted steps and `stack` on components with a time axis, and the inverse of `stack`."""

import numpy as np
import pytest
from sklearn.preprocessing import MinMaxScaler

import batchflow_lite as bf
from batchflow_lite import B, Dataset, Pipeline
from tests.support import assert_close

RANDOM = np.random.default_rng(0)
ARRAYS = {
    "heat": RANDOM.normal(np.arange(3) * 10, 2, (40, 3)),
    "rain": RANDOM.random((40, 3)),
    "wind": RANDOM.choice(["east", "north", "west"], (40, 3)),
    "coming": RANDOM.normal(5, 2, (40, 2)),
    "site": RANDOM.choice(["a", "b", "c"], 40),
}
WINDOWS = Dataset.from_arrays(**ARRAYS)
WINDOWS.time_steps = {"heat": 3, "rain": 3, "wind": 3, "coming": 2}


class Constant:
    def train(self): ...

    def predict(self, like):
        return np.ones_like(like)


def standardized(values, axis=None):
    return (values - values.mean(axis)) / values.std(axis)


def test_windows_are_treated_alike_at_every_step_also_in_a_saved_pipeline(tmp_path):
    steps = Pipeline().update(B.log, np.log(B.rain)).standardize(["heat", "log"]).encode(["wind", "site"])
    fitted = steps.stack(["heat", "log", "rain", "wind", "site"]).fit(WINDOWS, batch_size=7)
    expected = np.dstack([
        standardized(ARRAYS["heat"]),
        standardized(np.log(ARRAYS["rain"])),
        ARRAYS["rain"],
        ARRAYS["wind"][..., None] == ["east", "north", "west"],
        np.repeat(ARRAYS["site"][:, None, None] == ["a", "b", "c"], 3, 1),  # as many categories as time steps
    ])  # fmt: skip
    assert_close((WINDOWS >> fitted).collect(B.features), expected)
    bf.save(fitted, tmp_path / "saved")
    loaded = bf.load(tmp_path / "saved")
    assert_close(loaded(**ARRAYS).features, expected)
    shorter = {name: values[:, :2] if values.ndim > 1 else values for name, values in ARRAYS.items()}
    assert_close(loaded(**shorter).features, expected[:, :2])
    with pytest.raises(ValueError, match=r"\(items, steps\) for 'heat'"):
        loaded(heat=ARRAYS["heat"][0], rain=ARRAYS["rain"][0])


def test_a_matrix_that_is_no_window_is_treated_column_by_column():
    plain = Dataset.from_arrays(**ARRAYS)
    features = plain.p.standardize("heat").stack(["heat", "rain"]).fit().collect(B.features)
    assert_close(features, np.c_[standardized(ARRAYS["heat"], 0), ARRAYS["rain"]])


def test_a_transformer_and_the_steps_after_stack_see_a_row_for_each_time_step():
    both = np.dstack([ARRAYS["heat"], ARRAYS["rain"]])
    fitted = WINDOWS.p.transform(["heat", "rain"], MinMaxScaler()).fit()
    assert_close(fitted.collect(B.heat), (both[..., 0] - both[..., 0].min()) / np.ptp(both[..., 0]))
    assert_close((fitted + fitted.inverse()).collect(B.rain), ARRAYS["rain"])
    assert_close(
        WINDOWS.p.stack(["heat", "rain"]).standardize("features").fit().collect(B.features), standardized(both, (0, 1))
    )


def test_errors_name_the_window_and_the_lengths():
    wind = np.array([["east"] * 3, ["east", "east", "south"]])
    with pytest.raises(ValueError, match="id 1 has 'south'"):
        Pipeline().encode("wind").fit(WINDOWS)(wind=wind)
    with pytest.raises(ValueError, match="'heat': 3, 'coming': 2"):
        WINDOWS.p.stack(["heat", "coming"]).next_batch(2)


@pytest.mark.parametrize("shape", [(4, 2), (4, 2, 1), (4, 5)])
def test_inverse_restores_a_forecast_of_several_steps(shape):
    restored = Pipeline().standardize("coming", dst="labels").fit(WINDOWS).inverse()(labels=np.ones(shape)).coming
    assert_close(restored, np.full(shape[:2], ARRAYS["coming"].mean() + ARRAYS["coming"].std()))


@pytest.mark.parametrize("labels", [[2, 0], [[2], [0]], [[0, 1, 9], [9, 1, 0]], [[[0, 1, 9]], [[9, 1, 0]]]])
def test_inverse_takes_the_category_of_one_step_with_or_without_a_time_axis(labels):
    windows = Dataset.from_arrays(wind=ARRAYS["wind"][:, :1])
    windows.time_steps = {"wind": 1}
    inverse = Pipeline().encode("wind", "ordinal", dst="labels").fit(windows).inverse()
    assert inverse(labels=labels).wind.tolist() == [["west"], ["east"]]


@pytest.mark.parametrize("has_time", [False, True])
def test_inverse_splits_what_was_stacked(has_time, tmp_path):
    arrays = {name: ARRAYS[name] if has_time else ARRAYS[name][:, 0] for name in ("heat", "wind", "rain")}
    data = WINDOWS if has_time else Dataset.from_arrays(**arrays)
    target = Pipeline().standardize("heat").encode("wind").stack(list(arrays), dst="labels").fit(data)
    bf.save(target.inverse(), tmp_path / "saved")
    inverse, prepared = bf.load(tmp_path / "saved"), target(**arrays)
    for restored in (inverse(labels=prepared.labels), inverse(heat=prepared.heat, wind=prepared.wind)):
        assert_close(restored.heat, arrays["heat"])
        assert restored.wind.tolist() == arrays["wind"].tolist()


@pytest.mark.parametrize("place", ["heat", "features"])
def test_inverse_restores_the_prediction_and_not_the_input(place):
    prepare = Pipeline().standardize("heat").stack(["heat", "rain"]).fit(WINDOWS)
    predict = Pipeline().init_model("net", Constant).predict_model("net", B(place), save_to=B(place))
    restored = (WINDOWS >> prepare + predict + prepare.inverse()).collect(B.heat)
    assert_close(restored, np.full((40, 3), ARRAYS["heat"].mean() + ARRAYS["heat"].std()))


def test_statistics_can_be_read():
    fitted = Pipeline().impute("heat", "median").standardize("heat", dst="z").encode("site").fit(WINDOWS)
    heat = ARRAYS["heat"]
    expected = {"fill_value": np.median(heat), "mean": heat.mean(), "scale": heat.std()}
    assert (fitted + fitted.inverse()).get_statistics("heat") == pytest.approx(expected)
    fitted.get_statistics("site")["categories"].clear()
    assert fitted.get_statistics("site") == {"categories": ["a", "b", "c"]}
    with pytest.raises(KeyError, match="Did you mean 'heat'"):
        fitted.get_statistics("heet")
    with pytest.raises(ValueError, match="Several steps"):
        fitted.standardize("heat").fit(WINDOWS).get_statistics("heat")


class Editing(bf.Batch):
    @bf.action
    def store(self, **values):
        for name, each in values.items():
            setattr(self, name, each)
        return self


@pytest.mark.parametrize("options", [{}, {"prefetch": 1, "target": "processes"}])
def test_a_component_as_wide_as_a_window_has_a_time_axis_only_if_it_grows_with_the_window(options):
    weeks = Dataset.from_arrays(day=np.arange(30) % 7).windows(7)
    doubled = weeks.p.update(B.twice, B.day * 2).stack(["day", "twice"])
    assert_close(doubled.collect(B.features, 8, **options), np.dstack([weeks.day, weeks.day * 2]))
    weekday = Pipeline().update(B.last, B.day[:, -1:] == np.arange(7))
    with pytest.raises(ValueError, match="second axis of 'last' holds time steps or features"):
        (weeks >> weekday.stack(["day", "last"])).collect(B.features, 8, **options)
    with pytest.raises(ValueError, match="second axis of 'last' holds time steps or features"):
        weekday.standardize("last").fit(weeks)


@pytest.mark.parametrize("options", [{}, {"prefetch": 1, "target": "processes"}])
def test_the_inverse_keeps_what_an_action_stored_in_a_column_or_in_the_matrix(options):
    a, b = np.arange(5.0), np.arange(5.0) * 10
    dataset = Dataset.from_arrays(batch_class=Editing, a=a, b=b)
    steps = Pipeline().standardize(["a", "b"]).stack(["a", "b"]).fit(dataset)

    def restored(**stored):
        return np.stack((dataset >> steps.store(**stored) + steps.inverse()).collect((B.a, B.b), 2, **options))

    assert_close(restored(b=B.b * 0), [a, [20] * 5])
    assert_close(restored(features=B.features * 0), [[2] * 5, [20] * 5])
    with pytest.raises(ValueError, match="Both 'b' and 'features' have changed"):
        restored(b=B.b + 1, features=B.features * 0)


def test_the_inverse_keeps_a_column_that_was_stored_after_the_prediction():
    predict = Pipeline().init_model("net", Constant).predict_model("net", B.x, save_to=B.features)
    batch = (predict.update(B.b, B.x[:, 0]) + Pipeline().stack(["a", "b"]).inverse())(x=[[5.0, 6.0]])
    assert (batch.a.item(), batch.b.item()) == (1, 5)
