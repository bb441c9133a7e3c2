"""A generated table of used cars, and the job of pricing them."""

import os
import shutil

import numpy as np

CATEGORIES = ["model", "transmission", "fuelType"]
NUMBERS = ["year", "mileage", "tax", "mpg", "engineSize"]
ITEMS, BATCH_SIZE, EPOCHS = 15_157, 64, 50
SHARES = [0.64, 0.2, 0.16]
EPOCH_STEPS = -(-round(ITEMS * SHARES[0]) // BATCH_SIZE)
ROW = {
    "model": "Model 3", "transmission": "Manual", "fuelType": "Petrol",
    "year": 2019, "mileage": 12132, "tax": 145, "mpg": 42.7, "engineSize": 2.0,
}  # fmt: skip


def write_csv(path):
    """Write the table; or copy the file that CARS_CSV names, which must have the same columns and size."""
    if "CARS_CSV" in os.environ:
        shutil.copy(os.environ["CARS_CSV"], path)
    else:
        generate().to_csv(path, index=False)


def generate():
    import pandas as pd

    random = np.random.default_rng(0)
    model, age = random.integers(27, size=ITEMS), random.integers(10, size=ITEMS)
    columns = {
        "model": [f"Model {each}" for each in model],
        "transmission": random.choice(["Manual", "Automatic", "Semi-Auto"], ITEMS),
        "fuelType": random.choice(["Petrol", "Diesel", "Hybrid", "Other"], ITEMS),
        "year": 2020 - age,
        "mileage": random.integers(100, 9000, ITEMS) * (age + 1),
        "tax": random.choice([20, 30, 145, 150], ITEMS),
        "mpg": random.normal(52, 9, ITEMS).round(1),
        "engineSize": random.choice([1.0, 1.5, 2.0], ITEMS),
        "price": ((12_000 + 700 * model) * 0.87**age * random.normal(1, 0.07, ITEMS)).astype(int),
    }
    return pd.DataFrame(columns)


def network():
    import keras

    return keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(64, "relu"), keras.layers.Dense(1)])


def once(job):
    """A contender that is timed as a whole, in a fresh process."""

    def do(units):
        job()

    do.is_cold_only = True
    return do
