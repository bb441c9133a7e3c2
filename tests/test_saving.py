import json
import shutil

import keras
import nbclient
import nbformat
import numpy as np
import pytest

import batchflow_lite as bf
from batchflow_lite import B, Batch, C, Dataset, F, I, Pipeline, R, V
from batchflow_lite.models.tf import TFModel
from tests.support import ROOT, assert_close, assert_same, edit_document, linear, run_python, table, training, values

DATA = table(30)
X, Y = values(DATA, "x"), values(DATA, "y")
FILES = ROOT / "tests" / "files"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.bfl"


class Pair(Batch):
    components = "x", "y"


class Regression(TFModel):
    @classmethod
    def body(cls, inputs, units):
        return keras.layers.Dense(units)(inputs)


def test_built_in_steps_and_an_imported_model_load_without_trust(path):
    train = training(DATA, Regression, {"body/units": 1, "inputs/features/shape": 3}).run(10)
    pipeline = (
        Pipeline(config={"scale": 2.0, "from": train})
        .import_model("net", C("from"))
        .init_variables({"steps": {"init_on_each_run": list}, "metrics": None})
        .update(B.x, np.tanh(B.x[..., :3] * C("scale")).astype(np.float32) + R("normal", size=B.x.shape) * 0)
        .predict_model("net", features=B.x, save_to=B.out)
        .gather_metrics("regression", B.y, B.out, save_to=V("metrics", "a"))
    ) + Pipeline().update(V("steps", "a"), I()) * 2
    tested = (DATA >> pipeline).run(20)
    bf.save(tested, path)
    loaded = bf.load(path)
    assert loaded.v("steps") == [1, 1, 2, 2]
    assert loaded.v("metrics").evaluate("r2") == tested.v("metrics").evaluate("r2")
    assert_same((DATA >> loaded).collect(B.out, 20), tested.collect(B.out, 20))
    assert loaded.config == {"scale": 2.0}


def test_a_saved_training_pipeline_trains_on(path):
    pipeline = training(DATA).run(10, seed=0)
    bf.save(pipeline, path)
    loaded = bf.load(path)
    assert loaded.v("loss") == pipeline.v("loss")
    assert (DATA >> loaded).run(10).v("loss") == pipeline.run(10).v("loss")[3:]


def test_a_template_that_never_ran_makes_fresh_models(path):
    bf.save(training(DATA, linear), path)
    loaded = bf.load(path, trust=True)
    assert (DATA >> loaded).run(10).m("net") is not (DATA >> loaded).run(10).m("net")


def test_none_of_the_data_is_in_the_file(path):
    x = np.full((30, 3), 0.123456789)
    pipeline = Dataset(30, Pair).pipeline({"y": Y}).load(src=x, dst="x").load(src=C("y"), dst="y")
    pipeline += training(pipeline.dataset).validate_model("net", Dataset.from_arrays(x=x, y=Y))
    bf.save(pipeline.run(10), path)
    for secret in (x[0].tobytes(), x[0].astype("f").tobytes(), Y[:2].tobytes(), str(ROOT).encode()):
        assert secret not in path.read_bytes()
    assert bf.load(path)(x=X, y=Y).x.tolist() == X.tolist()


def test_a_function_that_holds_a_dataset_is_refused(path):
    with pytest.raises(TypeError, match="Cannot save <lambda>: it refers to a Dataset"):
        bf.save(Pipeline().call(lambda: len(DATA)), path)
    with pytest.raises(TypeError, match="refers to an array of the dataset"):
        bf.save(Dataset.from_arrays(x=X).p.call(lambda: X.mean()), path)


def test_a_subclasss_own_load_brings_its_data_into_neither_a_file_nor_a_call(path):
    class Loading(Pair):
        def load(self, src):
            return super().load(src=src)

    pipeline = Dataset(30, Loading).p.load((X, Y))
    bf.save(pipeline, path)
    assert X[0].tobytes() not in path.read_bytes()
    assert pipeline(x=7).x == 7


@pytest.mark.parametrize(
    "pipeline",
    [
        Pipeline().call(len, B.x),
        Pipeline().update(B.y, F(len)(B.x)),
        Pipeline().update(B.y, B.x.tofile("written")),
        Pipeline().update(B.y, B().pipeline),
        Pipeline().add_namespace("os"),
    ],
)
def test_steps_that_could_run_any_code_need_trust(path, pipeline):
    bf.save(pipeline, path)
    with pytest.raises(bf.UntrustedFileError):
        bf.load(path)
    assert repr(bf.load(path, trust=True)) == repr(pipeline)


@pytest.mark.parametrize(("old", "new"), [('"sum"', '"tofile"'), ('"x"', '"_run"'), ('"x"', '"get"')])
def test_a_file_edited_to_reach_other_methods_is_refused(path, old, new):
    bf.save(Pipeline().update(B.y, B.x.sum()), path)
    edit_document(path, old, new)
    with pytest.raises(bf.FileFormatError, match="could run code"):
        bf.load(path)


NOTEBOOK = """
import json, keras, numpy as np
import batchflow_lite as bf
from batchflow_lite import B

SHIFT = 0.5
def squash(values):
    return np.tanh(values + SHIFT)

class Rows(bf.Batch):
    components = "x", "y"

    @bf.action
    def prepare(self):
        self.x = squash(self.x)
        return self

class Twice(keras.layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)

    def call(self, inputs):
        return keras.ops.multiply(inputs, 2)

def network():
    return keras.Sequential([Twice(), keras.layers.Lambda(lambda x: keras.ops.sin(x) + SHIFT), keras.layers.Dense(1)])

x = np.arange(12.0).reshape(4, 3) / 10
data = bf.Dataset(4, Rows, (x, x.sum(1)))
train = data.p.prepare().init_model("dynamic", network, "net", {"loss": "mse"}).train_model("net", B.x, B.y).run(4)
serve = bf.Pipeline().prepare().import_model("net", train).predict_model("net", B.x, save_to=B.y)
bf.save(serve, "saved.bfl")
with open("expected.json", "w") as file:
    json.dump(serve(x=x).y.tolist(), file)
"""


def test_a_file_from_a_notebook_with_its_own_classes_predicts_the_same_in_a_new_process(tmp_path):
    nbclient.execute(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(NOTEBOOK)]), cwd=str(tmp_path))
    code = """
import numpy as np, batchflow_lite as bf
loaded, x = bf.load("saved.bfl", trust=True), np.arange(12.0).reshape(4, 3) / 10
print([loaded(x=x).y.tolist(), (bf.Dataset.from_arrays(x=x) >> loaded).collect(bf.B.y).tolist()])
"""
    expected = json.loads((tmp_path / "expected.json").read_text())
    assert json.loads(run_python(code, cwd=tmp_path)) == [expected, expected]


def version_1_job():
    """What the files of format version 1 were written from. They are never written again."""
    dataset = Dataset.from_arrays(x=np.eye(4, 3), y=np.arange(4) % 2)
    return (
        dataset.pipeline({"scale": 2})
        .init_variables("loss", "scores", "classes", "errors")
        .init_model("dynamic", linear, "net", {"loss": keras.losses.Huber(), "optimizer": {"name": "Adam", "lr": 0.1}})
        .update(B.x, np.abs(B.x[:, ...] * C("scale", default=1)).astype(float) + 0 * R("normal") * I())
        .train_model("net", B.x, B.y, fetches=["loss", "predictions"], save_to=[V("loss", "a"), B.out])
        .gather_metrics("class", B.y, B.out, fmt="logits", save_to=V("classes", "a"))
        .gather_metrics("regression", B.y, B.out, save_to=V("errors", "a"))
        .validate_model("net", dataset, V("scores", "a"), restore_best=True)
    ) + Pipeline().do_nothing(B("x", copy=True), bf.W(V.loss)) @ 0.5


def version_1_features():
    table = Dataset.from_arrays(kind=["a", "B", "b", None], size=[1, 2, 3, np.nan])
    steps = Pipeline().impute(["kind", "size"]).encode("kind", min_count=2).standardize("size", dst="z")
    return steps.stack(["kind", "z"]).fit(table)


class TestFormatVersion1:
    expected = json.loads((FILES / "version_1.json").read_text())

    def test_a_pipeline(self):
        loaded = bf.load(FILES / "version_1.bfl")
        assert_close(loaded.v("loss"), self.expected["loss"][:4])
        assert loaded.v("classes").evaluate("accuracy") == self.expected["accuracy"]
        assert loaded.v("errors").evaluate("median_absolute_error") == pytest.approx(self.expected["median"])
        assert_close(loaded(x=np.eye(2, 3), y=[0, 1]).out, self.expected["out"])

    def test_fitted_steps(self):
        row = {"kind": "c", "size": 3}
        assert_close(bf.load(FILES / "version_1_features.bfl")(**row).features, [[0, 1, 2**0.5]])
        assert_close(version_1_features()(**row).features, [[0, 1, 2**0.5]])

    def test_a_model(self):
        model = Pipeline().load_model("net", FILES / "version_1.model").m("net")
        assert_close(model.predict(np.eye(2, 3) * 2), self.expected["out"])
        assert int(model.optimizer.iterations) == 4

    def test_a_checkpoint(self, tmp_path):
        shutil.copy(FILES / "version_1.checkpoint", tmp_path / "step-000000000004.checkpoint")
        resumed = version_1_job().run(2, shuffle=0, n_epochs=4, checkpoint=tmp_path)
        assert_close(resumed.v("loss"), self.expected["loss"])
