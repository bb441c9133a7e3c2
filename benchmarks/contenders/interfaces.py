"""Each public interface beside the peer that a user would pick instead.

A case takes a size, and gives our call and the peer's. It is timed at a tenth of its size, and at its size.
"""

import ctypes
import functools
import gc
import glob
import os
import re
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from batchflow_lite import B, Dataset, DatasetIndex, FilesIndex, P, Pipeline, R, V, load, save
from batchflow_lite.models.metrics import ClassificationMetrics, RegressionMetrics, SegmentationMetrics
from benchmarks.timing import seconds

CASES = {}
RANDOM = np.random.default_rng(1)


def case(title, peer, size, target=1):
    return lambda make: CASES.setdefault(title, (peer, size, target, make)) and make


def measure(title):
    """Print the seconds and the peak MiB of ours and of the peer, at a tenth of the size and at the size."""
    *_, size, _, make = CASES[title]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for items in (size // 10, size):
            for call in make(items):
                call()
                peak, first = _peak_of(call), _seconds(call)
                print(statistics.median([first, *(_seconds(call) for _ in range(min(20, int(1 / first))))]), peak)


def _seconds(call):
    """With the last result freed first, or a side whose objects refer to each other could not reuse its memory."""
    gc.collect(1)
    return seconds(call)


def _peak_of(call):
    """With freed memory handed back first, or the call would reuse it unseen."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    if "pyarrow" in sys.modules:
        sys.modules["pyarrow"].default_memory_pool().release_unused()
    Path("/proc/self/clear_refs").write_text("5")
    before = _mebibytes("VmRSS")
    call()
    return _mebibytes("VmHWM") - before


def _mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _model(items, width=48):
    import keras

    def network():
        hidden = [keras.layers.Dense(width, "relu"), keras.layers.Dense(24, "relu")]
        return keras.Sequential([keras.Input((11,)), *hidden, keras.layers.Dense(5)])

    x, y = RANDOM.normal(size=(items, 11)).astype("float32"), RANDOM.integers(5, size=items)
    dataset, peer = Dataset.from_arrays(x=x, y=y), network()
    peer.compile("adam", keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    train = dataset.p.init_model("dynamic", network, "net", {"loss": "ce"}).train_model("net", B.x, B.y)
    test = dataset.p.import_model("net", train.run(40, n_iters=1)).predict_model("net", B.x, save_to=B.logits)
    return train, test, peer, x, y


@case("`run`, training", "Keras `fit`", 100_000, 2)
def training(items):
    train, _, peer, x, y = _model(items)
    return lambda: train.run(40, shuffle=True), lambda: peer.fit(x, y, 40, verbose=0)


@case("`next_batch`, training", "`train_on_batch`", 20_000)
def stepping(items):
    train, _, peer, x, y = _model(items)
    starts = range(0, items, 40)
    return (
        lambda: [train.next_batch(40) and None for _ in starts],
        lambda: [peer.train_on_batch(x[at : at + 40], y[at : at + 40]) for at in starts],
    )


@case("`gen_batch`", "`DataLoader`, batch sampler", 1_000_000)
def batches(items):
    import torch
    from torch.utils import data

    x = RANDOM.normal(size=(items, 11)).astype("float32")
    dataset, rows = Dataset.from_arrays(x=x), data.TensorDataset(torch.from_numpy(x))
    loader = data.DataLoader(rows, None, sampler=data.BatchSampler(data.RandomSampler(rows), 100, False))
    return lambda: sum(len(b.x) for b in dataset.gen_batch(100, shuffle=True)), lambda: sum(len(b[0]) for b in loader)


@case("`collect`, batches of 32", "Keras `predict`, the same", 100_000, 20)
def collecting(items):
    _, test, peer, x, _ = _model(items)
    return lambda: test.collect(B.logits, 32), lambda: peer.predict(x, 32, verbose=0)


@case("`collect`, by default", "Keras `predict`, batches of 32,768", 1_000_000)
def collecting_best(items):
    _, test, peer, x, _ = _model(items)
    return lambda: test.collect(B.logits), lambda: peer.predict(x, 32_768, verbose=0)


@case("A call on one row", "`predict_on_batch`", 1_000)
def one_row(items):
    _, test, peer, x, _ = _model(items)
    return lambda: [test(x=row[None]).logits for row in x], lambda: [peer.predict_on_batch(row[None]) for row in x]


@case("`gather_metrics`", "Keras `evaluate`", 100_000, 10)
def evaluating(items):
    _, test, peer, x, y = _model(items)
    test = test.init_variable("m").gather_metrics("class", B.y, B.logits, "logits", save_to=V("m", "a"))
    return lambda: test.run(32, reset="variables").v("m").accuracy(), lambda: peer.evaluate(x, y, 32, verbose=0)


@case("`save`", "Keras `save`", 20_000)
def saving(width):
    train, _, peer, x, y = _model(40, width)
    peer.train_on_batch(x, y)
    return lambda: save(train, "a.bfl"), lambda: peer.save("a.keras")


@case("`load`", "Keras `load_model`", 20_000)
def loading(width):
    import keras

    for write in saving(width):
        write()
    return lambda: load("a.bfl").m("net").model, lambda: keras.saving.load_model("a.keras")


@case("Classification metrics", "scikit-learn", 10_000_000)
def classification(items):
    from sklearn.metrics import f1_score

    labels = RANDOM.integers(7, size=(2, items))
    return lambda: ClassificationMetrics(*labels, "labels").f1_score(), lambda: f1_score(*labels, average="macro")


@case("Regression metrics", "scikit-learn", 10_000_000)
def regression(items):
    from sklearn.metrics import mean_absolute_error, r2_score

    values = RANDOM.normal(size=(2, items))
    return (
        lambda: RegressionMetrics(*values).evaluate(["mae", "r2"]),
        lambda: (mean_absolute_error(*values), r2_score(*values)),
    )


@case("Segmentation metrics", "scikit-learn", 200)
def segmentation(items):
    from sklearn.metrics import jaccard_score

    masks, logits = RANDOM.integers(4, size=(items, 128, 128)), RANDOM.random((items, 128, 128, 4), np.float32)
    return (
        lambda: SegmentationMetrics(masks, logits, "logits").jaccard(),
        lambda: jaccard_score(masks.ravel(), logits.argmax(-1).ravel(), average="macro"),
    )


def _splitting(items, stratified):
    from sklearn.model_selection import train_test_split

    labels = RANDOM.integers(7, size=items) if stratified else None
    return (
        lambda: DatasetIndex(items).split(0.8, stratify=labels),
        lambda: train_test_split(np.arange(items), train_size=0.8, stratify=labels),
    )


case("`split`", "`train_test_split`", 10_000_000)(functools.partial(_splitting, stratified=False))
case("`split`, stratified", "`train_test_split`", 10_000_000)(functools.partial(_splitting, stratified=True))


@case("String ids: index and look up", "`pandas.Index`", 1_000_000)
def string_ids(items):
    import pandas

    ids = [f"patient-{number}" for number in RANDOM.permutation(items)]
    wanted = ids[::-3]
    return lambda: DatasetIndex(ids).get_pos(wanted), lambda: pandas.Index(ids).get_indexer(wanted)


@case("`FilesIndex`", "`sorted(glob(...))`", 1_000_000)
def files(items):
    for number in range(items):
        if number % 1000 == 0:
            Path(f"{items}/{number // 1000}").mkdir(parents=True)
        os.close(os.open(f"{items}/{number // 1000}/{number}.png", os.O_CREAT))
    return lambda: FilesIndex(path=f"{items}/*/*.png"), lambda: sorted(glob.glob(f"{items}/*/*.png"))  # noqa: PTH207


def _table(items, suffix):
    import pandas

    columns = {f"x{number}": RANDOM.normal(size=items).round(5) for number in range(4)}
    columns |= {"count": RANDOM.integers(10_000, size=items), "town": RANDOM.choice(["Ely", "Hull", "York"], items)}
    path, frame = f"{items}.{suffix}", pandas.DataFrame(columns)
    write, read = {
        "csv": (functools.partial(frame.to_csv, index=False), pandas.read_csv),
        "parquet": (frame.to_parquet, pandas.read_parquet),
        "jsonl": (
            functools.partial(frame.to_json, orient="records", lines=True),
            functools.partial(pandas.read_json, lines=True),
        ),
    }[suffix]
    write(path)
    return lambda: Dataset.from_table(path), lambda: read(path)


for _suffix, _rows in {"csv": 1_000_000, "parquet": 1_000_000, "jsonl": 200_000}.items():
    case(f"`from_table`, {_suffix}", "pandas", _rows)(functools.partial(_table, suffix=_suffix))


def _image_actions():
    """Ours for a batch, and Pillow's or NumPy's for one image."""
    from PIL import Image, ImageEnhance, ImageFilter, ImageOps
    from scipy import ndimage

    p, linear, angle = Pipeline(), Image.Resampling.BILINEAR, P(R("uniform", -20, 20))

    def elastic(image):
        pixels = np.asarray(image)
        moves = ndimage.gaussian_filter(RANDOM.uniform(-20, 20, (2, *pixels.shape[:2])), (0, 4, 4))
        places = np.indices(pixels.shape[:2]) + moves
        return np.dstack([ndimage.map_coordinates(each, places, order=1) for each in pixels.transpose(2, 0, 1)])

    def cutout(image):
        left, top = RANDOM.integers(image.width - 12, size=2).tolist()
        image.paste(0, (left, top, left + 12, top + 12))
        return image

    def scale(image):
        factor = RANDOM.uniform(0.8, 1.2)
        return image.transform(image.size, Image.Transform.AFFINE, (factor, 0, 0, 0, factor, 0), linear)

    def enhance(image):
        return ImageEnhance.Brightness(
            ImageEnhance.Contrast(ImageEnhance.Color(image).enhance(0.8)).enhance(0.8)
        ).enhance(0.8)

    return {
        "resize": (p.resize(shape=(40, 56)), lambda x: x.resize((56, 40), linear)),
        "crop": (
            p.crop("random", 40),
            lambda x: x.crop((np.tile(RANDOM.integers(8, size=2), 2) + np.repeat([0, 40], 2)).tolist()),
        ),
        "pad": (p.pad(4), lambda x: ImageOps.expand(x, 4)),
        "flip": (p.flip(), ImageOps.mirror),
        "shift": (
            p.shift(P(R("randint", -4, 5, size=2))),
            lambda x: x.rotate(0, translate=RANDOM.integers(4, size=2).tolist()),
        ),
        "scale": (p.scale(P(R("uniform", 0.8, 1.2)), True), scale),
        "rotate": (p.rotate(angle), lambda x: x.rotate(RANDOM.uniform(-20, 20), linear)),
        "affine_transform": (p.affine_transform(angle=angle, factor=1.1), scale),
        "elastic_transform": (p.elastic_transform(20, 4), elastic),
        "multiply": (p.multiply(1 / 255), lambda x: np.asarray(x) * np.float32(1 / 255)),
        "add": (p.add((1, 2, 3)), lambda x: np.asarray(x) + np.float32([1, 2, 3])),
        "additive_noise": (p.additive_noise(5), lambda x: RANDOM.normal(x, 5)),
        "multiplicative_noise": (p.multiplicative_noise(0.1), lambda x: RANDOM.normal(1, 0.1, (*x.size, 3)) * x),
        "salt": (p.salt(0.02), lambda x: np.where(RANDOM.random((*x.size, 1)) < 0.02, 255, x)),
        "cutout": (p.cutout("random", 12), cutout),
        "enhance": (p.enhance("hcb", 0.8), enhance),
        "invert": (p.invert(), ImageOps.invert),
        "clip": (p.clip(10, 200), lambda x: np.clip(x, 10, 200)),
        "posterize": (p.posterize(3), lambda x: ImageOps.posterize(x, 3)),
        "pil_convert": (p.pil_convert("L"), lambda x: x.convert("L")),
        "filter": (p.filter("GaussianBlur", 1), lambda x: x.filter(ImageFilter.GaussianBlur(1))),
        "to_array": (p.to_array(channels="first"), lambda x: np.asarray(x, np.float32).transpose(2, 0, 1)),
    }


def _images(pixels, name):
    from PIL import Image

    from batchflow_lite import ImagesBatch

    side, (template, change) = round(pixels**0.5), _image_actions()[name]
    images = RANDOM.integers(256, size=(64, side, side, 3), dtype=np.uint8)
    pipeline = Dataset.from_arrays(batch_class=ImagesBatch, images=images) >> template
    return lambda: pipeline.next_batch(64).images, lambda: np.stack([change(Image.fromarray(each)) for each in images])


for _name in _image_actions():
    case(f"`{_name}`", "a Pillow or NumPy loop", 160**2)(functools.partial(_images, name=_name))
