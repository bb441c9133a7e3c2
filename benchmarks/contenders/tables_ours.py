import resource
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import batchflow_lite as bf
import batchflow_lite.models.tf  # so that no contender's time includes its imports
import batchflow_lite.tables.reading
from batchflow_lite import B, Dataset, Pipeline
from benchmarks import cars

#: TensorFlow and Arrow take about a third of this before there is any table.
HEAP_CAP = 2 * 2**30
LARGE_COLUMNS = [f"x{number}" for number in range(127)]


def _training(path):
    table = Dataset.from_table(path).split(cars.SHARES, shuffle=42)
    features = Pipeline().encode(cars.CATEGORIES, min_count=5).standardize(cars.NUMBERS)
    features = features.stack(cars.CATEGORIES + cars.NUMBERS, dst="features").fit(table.train)
    target = Pipeline().standardize("price", dst="labels").fit(table.train)
    train = (table.train >> features + target).init_model("dynamic", cars.network, "price", {"loss": "mse"})
    return table, features, target, train.train_model("price", B.features, B.labels)


def _job(path, epochs):
    table, features, target, train = _training(path)
    train = train.validate_model("price", table.validation >> features + target)
    train.run(cars.BATCH_SIZE, shuffle=True, n_epochs=epochs)
    predict = Pipeline().import_model("price", train).predict_model("price", B.features, save_to=B.labels)
    bf.save(features + predict + target.inverse(), Path(path).with_name("price.bfl"))
    appraise = bf.load(Path(path).with_name("price.bfl"))
    assert np.isfinite((table.test >> appraise).collect(B.price) - table.test.p.collect(B.price)).all()
    assert np.isfinite(appraise(**cars.ROW).price[0])
    return appraise


def whole_job(path):
    return cars.once(lambda: _job(path, cars.EPOCHS))


def training(path):
    train = _training(path)[-1]
    return lambda epochs: train.run(cars.BATCH_SIZE, shuffle=True, n_epochs=epochs)


def one_row(path):
    appraise = _job(path, 1)
    return lambda calls: [appraise(**cars.ROW).price[0] for _ in range(calls)]


def reading(path):
    return lambda times: [Dataset.from_table(path) for _ in range(times)]


def write_large(folder, share):
    """Write a Parquet file whose columns take this share of four times the cap, and a little more."""
    random, rows = np.random.default_rng(0), 42_000
    columns = {name: random.normal(size=rows) for name in (*LARGE_COLUMNS, "y")}
    block = pa.table(columns | {"kind": random.choice(["a", "b", "c"], rows)})
    with parquet.ParquetWriter(
        Path(folder, "large.parquet"), block.schema, compression="none", use_dictionary=["kind"]
    ) as file:
        for _ in range(round(200 * share)):
            file.write_table(block)


def train_under_cap(folder):
    """Print the rows, the MiB of the columns and of the cap, and the seconds from the file to a trained model."""
    resource.setrlimit(resource.RLIMIT_DATA, (HEAP_CAP, HEAP_CAP))
    start = time.perf_counter()
    table = Dataset.from_table(Path(folder, "large.parquet"), cache=folder)
    features = Pipeline().encode("kind").standardize(LARGE_COLUMNS).stack(["kind", *LARGE_COLUMNS]).fit(table)
    train = (table >> features).init_model("dynamic", cars.network, "net", {"loss": "mse"})
    train.train_model("net", B.features, B.y).run(256, shuffle=True)
    size = sum(path.stat().st_size for path in Path(folder).glob("*/*.values"))
    print(len(table), size / 2**20, HEAP_CAP / 2**20, time.perf_counter() - start)
