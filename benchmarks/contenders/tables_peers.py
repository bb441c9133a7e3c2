"""The used-car job in pandas, scikit-learn and Keras."""

import itertools
import pickle
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from benchmarks import cars


def _prepared(path):
    frame = pd.read_csv(path).sample(frac=1, random_state=42)
    ends = [0, *(round(share * len(frame)) for share in np.cumsum(cars.SHARES))]
    parts = [frame[start:end] for start, end in itertools.pairwise(ends)]
    encoder = OneHotEncoder(min_frequency=5, handle_unknown="infrequent_if_exist", sparse_output=False)
    features = make_column_transformer((encoder, cars.CATEGORIES), (StandardScaler(), cars.NUMBERS)).fit(parts[0])
    target = StandardScaler().fit(parts[0][["price"]].to_numpy())
    arrays = [(features.transform(each).astype("f"), target.transform(each[["price"]].to_numpy())) for each in parts]
    network = cars.network()
    network.compile("adam", "mse")
    return features, target, network, parts, arrays


def _job(path, epochs):
    features, target, network, parts, (train, _, validation) = _prepared(path)
    network.fit(*train, cars.BATCH_SIZE, epochs, verbose=0, validation_data=validation)
    network.save(Path(path).with_name("price.keras"))
    network = keras.saving.load_model(Path(path).with_name("price.keras"))
    features, target = pickle.loads(pickle.dumps((features, target)))

    def appraise(frame):
        return target.inverse_transform(network.predict_on_batch(features.transform(frame)))[:, 0]

    assert np.isfinite(appraise(parts[1]) - parts[1].price).all()
    assert np.isfinite(appraise(pd.DataFrame([cars.ROW]))[0])
    return appraise


def whole_job(path):
    return cars.once(lambda: _job(path, cars.EPOCHS))


def training(path):
    _, _, network, _, (train, *_) = _prepared(path)
    return lambda epochs: network.fit(*train, cars.BATCH_SIZE, epochs, verbose=0)


def one_row(path):
    appraise = _job(path, 1)
    return lambda calls: [appraise(pd.DataFrame([cars.ROW]))[0] for _ in range(calls)]


def reading(path):
    return lambda times: [pd.read_csv(path) for _ in range(times)]
