"""Augmenting images in memory, and decoding files. A unit is one image, and each job runs whole shuffled epochs."""

import os
import time
from pathlib import Path

import numpy as np

ITEMS, BATCH_SIZE, SIDE, CROP = 6400, 64, 32, 28
PHOTOS, PHOTO_SIZE, TARGET = 384, (640, 480), 224


def _pictures():
    return np.random.default_rng(0).integers(256, size=(ITEMS, SIDE, SIDE, 3), dtype=np.uint8)


def _epochs_of(batches, items, side):
    def run(images):
        for _ in range(-(-images // items)):
            assert sum(len(batch) for batch in batches() if tuple(batch.shape[1:]) == (side, side, 3)) == items

    run.multiple = items
    return run


def augment_ours(resizes):
    from batchflow_lite import Dataset, ImagesBatch

    pipeline = Dataset(ITEMS, ImagesBatch, _pictures()).p.crop("random", CROP).flip(p=0.5)
    pipeline = (pipeline.resize(shape=SIDE) if resizes else pipeline).multiply(1 / 255)
    return _epochs_of(
        lambda: (batch.images for batch in pipeline.gen_batch(BATCH_SIZE, shuffle=True)),
        ITEMS,
        SIDE if resizes else CROP,
    )


def augment_tf_data(resizes, by_batch):
    import tensorflow as tf

    pictures, side = tf.constant(_pictures()), SIDE if resizes else CROP

    def augment_one(row):
        image = tf.image.random_flip_left_right(tf.image.random_crop(pictures[row], (CROP, CROP, 3)))
        return (tf.image.resize(image, (side, side)) if resizes else tf.cast(image, tf.float32)) / 255

    def augment_batch(rows):
        """One operation crops, flips and resizes, each image by its own box."""
        top, left = tf.unstack(tf.cast(tf.random.uniform((2, BATCH_SIZE), 0, SIDE - CROP + 1, tf.int32), tf.float32))
        flips = tf.round(tf.random.uniform((BATCH_SIZE,))) * (CROP - 1)
        boxes = tf.stack([top, left + flips, top + CROP - 1, left + CROP - 1 - flips], 1) / (SIDE - 1)
        return tf.image.crop_and_resize(pictures, boxes, tf.cast(rows, tf.int32), (side, side)) / 255

    rows = tf.data.Dataset.range(ITEMS).shuffle(ITEMS)
    if by_batch:
        batches = rows.batch(BATCH_SIZE).map(augment_batch, tf.data.AUTOTUNE)
    else:
        batches = rows.map(augment_one, tf.data.AUTOTUNE).batch(BATCH_SIZE)
    return _epochs_of(batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator, ITEMS, side)


def _data_loader(read, items, workers):
    from torch.utils import data

    class Items(data.Dataset):
        def __len__(self):
            return items

        def __getitem__(self, row):
            return read(row)

    return data.DataLoader(Items(), BATCH_SIZE, shuffle=True, num_workers=workers, persistent_workers=workers > 0)


def augment_data_loader(resizes, workers):
    import random

    import cv2

    pictures = _pictures()

    def augment(row):
        top, left = random.randint(0, SIDE - CROP), random.randint(0, SIDE - CROP)
        image = pictures[row, top : top + CROP, left : left + CROP]
        image = cv2.flip(image, 1) if random.random() < 0.5 else image
        return (cv2.resize(image, (SIDE, SIDE)) if resizes else image) * np.float32(1 / 255)

    return _epochs_of(_data_loader(augment, ITEMS, workers).__iter__, ITEMS, SIDE if resizes else CROP)


def write_photos(folder):
    """Enlarged parts of scikit-learn's two sample photographs."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    random, photos = np.random.default_rng(0), load_sample_images().images
    for number in range(PHOTOS):
        top, left = random.integers(100, size=2)
        photo = Image.fromarray(photos[number % 2][top : top + 320, left : left + 430])
        photo.resize(PHOTO_SIZE).save(Path(folder, f"{number}.jpg"), quality=90)


def decode_ours(folder):
    from batchflow_lite import Dataset, FilesIndex, ImagesBatch

    pipeline = Dataset(FilesIndex(path=folder), ImagesBatch).p.load(fmt="image", shape=TARGET)
    return _epochs_of(lambda: (batch.images for batch in pipeline.gen_batch(BATCH_SIZE, shuffle=True)), PHOTOS, TARGET)


def decode_tf_data(folder, reduces):
    import tensorflow as tf

    def decode(path):
        return tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3, 2 if reduces else 1), (TARGET, TARGET))

    batches = tf.data.Dataset.list_files(f"{folder}/*").map(decode, tf.data.AUTOTUNE).batch(BATCH_SIZE)
    return _epochs_of(batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator, PHOTOS, TARGET)


def decode_data_loader(folder, reduces):
    from PIL import Image

    paths = list(Path(folder).iterdir())

    def decode(row):
        with Image.open(paths[row]) as image:
            if reduces:
                image.draft("RGB", (TARGET, TARGET))
            return np.array(image.resize((TARGET, TARGET), Image.Resampling.BILINEAR))

    return _epochs_of(_data_loader(decode, PHOTOS, 2).__iter__, PHOTOS, TARGET)


def fashion():
    """Print the test accuracy, and the seconds that training took."""
    from batchflow_lite import B, P, R
    from batchflow_lite.models.tf import TFModel
    from batchflow_lite.opensets import FashionMNIST

    clothes = FashionMNIST(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
    config = {
        "body": {"layout": "cap cap", "filters": [16, 32]},
        "head": {"layout": "fad f", "units": [128, 10], "dropout_rate": 0.2},
        "loss": "ce",
        "optimizer/learning_rate": 0.003,
        "decay": {"name": "cosine", "decay_steps": 6 * 938},
    }
    train = clothes.train.p.flip(p=0.5).shift(P(R("randint", -1, 2, size=2))).multiply(1 / 255)
    train = train.init_model("dynamic", TFModel, "net", config).train_model("net", B.images, B.labels)
    start = time.perf_counter()
    train.run(64, shuffle=True, seed=0, n_epochs=6)
    spent = time.perf_counter() - start
    test = clothes.test.p.multiply(1 / 255).import_model("net", train).predict_model("net", B.images, save_to=B.logits)
    print(test.collect(B.logits.argmax(-1) == B.labels).mean(), spent)
