"""Shuffled batches of two arrays, with one doubled, and no model. Each library gets its fastest form."""

import numpy as np

ITEMS, BATCH_SIZE = 12_800, 64
X, Y = np.ones((ITEMS, 8), "float32"), np.ones(ITEMS, "float32")


def _drain(epoch):
    def run(epochs):
        for _ in range(epochs):
            rows = sum(len(x) + len(y) for x, y in epoch())
            assert rows == 2 * ITEMS

    return run


def ours():
    from batchflow_lite import Batch, Dataset, action

    class Rows(Batch):
        @action
        def double(self):
            self.x = self.x * 2
            return self

    pipeline = Dataset.from_arrays(batch_class=Rows, x=X, y=Y).p.double()
    return _drain(lambda: ((batch.x, batch.y) for batch in pipeline.gen_batch(BATCH_SIZE, shuffle=True)))


def data_loader():
    import torch
    from torch.utils import data

    rows = data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    sampler = data.BatchSampler(data.RandomSampler(rows), BATCH_SIZE, drop_last=False)
    loader = data.DataLoader(rows, batch_size=None, sampler=sampler)
    return _drain(lambda: ((x * 2, y) for x, y in loader))


def tf_data():
    import tensorflow as tf

    x, y = tf.constant(X), tf.constant(Y)
    orders = tf.data.Dataset.from_tensors(0).map(
        lambda _: tf.reshape(tf.random.shuffle(tf.range(ITEMS)), (-1, BATCH_SIZE))
    )
    batches = orders.unbatch().map(lambda rows: (tf.gather(x, rows) * 2, tf.gather(y, rows)))
    return _drain(batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator)


def grain():
    import grain

    batches = grain.MapDataset.range(ITEMS).shuffle(0).batch(BATCH_SIZE).map(lambda rows: (X[rows] * 2, Y[rows]))
    return _drain(lambda: batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))
