"""Networks of the kinds that people train, each at two sizes. All end in one number, and are trained on its error."""

from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
from keras import applications, layers

#: In an epoch. The last is short.
STEPS = 20


@dataclass(frozen=True)
class Architecture:
    body: Callable
    #: `None` is a length that changes from batch to batch.
    item_shape: tuple
    batch_size: int
    #: How many ids there are, if the items are ids.
    ids: int = 0

    def network(self):
        inputs = keras.Input(self.item_shape, dtype="int32" if self.ids else "float32")
        x = self.body(inputs)
        if len(x.shape) > 2:
            x = getattr(layers, f"GlobalAveragePooling{len(x.shape) - 2}D")()(x)
        return keras.Model(inputs, layers.Dense(1)(x))

    def data(self):
        random, items = np.random.default_rng(0), STEPS * self.batch_size - self.batch_size // 3
        y = random.random((items, 1), np.float32)
        if None in self.item_shape:
            lengths = np.clip(random.lognormal(3, 0.5, items), 3, 120).astype(int)
            return [random.integers(1, self.ids, length, np.int32) for length in lengths], y
        shape = items, *self.item_shape
        return random.integers(1, self.ids, shape, np.int32) if self.ids else random.random(shape, np.float32), y


def _normalized(x, layer):
    return layers.ReLU()(layers.BatchNormalization()(layer(x)))


def resnet(width, side, batch_size):
    def body(x):
        x = _normalized(x, layers.Conv2D(width, 3, padding="same", use_bias=False))
        for _ in range(3):
            inner = _normalized(x, layers.Conv2D(width, 3, padding="same", use_bias=False))
            inner = layers.BatchNormalization()(layers.Conv2D(width, 3, padding="same", use_bias=False)(inner))
            x = layers.ReLU()(layers.Add()([x, inner]))
        return x

    return Architecture(body, (side, side, 3), batch_size)


def separable(width, side, batch_size):
    def body(x):
        x = _normalized(x, layers.Conv2D(width, 3, 2, padding="same"))
        for factor in (1, 2, 4):
            x = _normalized(x, layers.DepthwiseConv2D(3, padding="same"))
            x = _normalized(x, layers.Conv2D(width * factor, 1))
        return x

    return Architecture(body, (side, side, 3), batch_size)


def unet(width, side, batch_size):
    def body(x):
        skips = []
        for factor in (1, 2):
            skips.append(layers.Conv2D(width * factor, 3, padding="same", activation="relu")(x))
            x = layers.MaxPool2D()(skips[-1])
        for skip in reversed(skips):
            x = layers.Concatenate()([layers.Conv2DTranspose(skip.shape[-1], 2, 2)(x), skip])
            x = layers.Conv2D(skip.shape[-1], 3, padding="same", activation="relu")(x)
        return x

    return Architecture(body, (side, side, 1), batch_size)


def causal(width, length, batch_size):
    def body(x):
        for gap in (1, 2, 4, 8):
            x = layers.Conv1D(width, 3, padding="causal", dilation_rate=gap, activation="relu")(x)
        return x

    return Architecture(body, (length, 8), batch_size)


def _encoder(x, depth, activation):
    width = x.shape[-1]
    for _ in range(depth):
        attended = layers.MultiHeadAttention(4, width // 4)(x, x)
        x = layers.LayerNormalization()(layers.Add()([x, layers.Dropout(0.1)(attended)]))
        wide = layers.Dense(width)(layers.Dense(2 * width, activation)(x))
        x = layers.LayerNormalization()(layers.Add()([x, layers.Dropout(0.1)(wide)]))
    return x


def transformer(width, length, batch_size):
    return Architecture(lambda x: _encoder(layers.Embedding(2000, width)(x), 2, "relu"), (length,), batch_size, 2000)


def bidirectional(width, length, batch_size):
    def body(x):
        return layers.Bidirectional(layers.LSTM(width))(layers.Embedding(5000, width, mask_zero=True)(x))

    return Architecture(body, (length,), batch_size, 5000)


def changing_length(width, batch_size):
    def body(x):
        return layers.LSTM(width)(layers.Embedding(5000, width, mask_zero=True)(x))

    return Architecture(body, (None,), batch_size, 5000)


def embedding(rows, width, batch_size):
    def body(x):
        return layers.Dense(64, "relu")(layers.Flatten()(layers.Embedding(rows, width)(x)))

    return Architecture(body, (4,), batch_size, rows)


def wide(width, batch_size):
    return Architecture(lambda x: layers.Dense(width, "relu")(layers.Dense(width, "relu")(x)), (width,), batch_size)


def stock(make, side, trainable):
    def body(x):
        backbone = make(include_top=False, weights=None, input_shape=x.shape[1:])
        backbone.trainable = trainable
        return backbone(x)

    return Architecture(body, (side, side, 3), 8)


def stacked(width, length, batch_size):
    def body(x):
        return layers.GRU(width)(layers.GRU(width, return_sequences=True)(x))

    return Architecture(body, (length, 12), batch_size)


def convolutional_recurrent(width, length, batch_size):
    def body(x):
        x = layers.MaxPooling1D()(layers.Conv1D(width, 5, activation="relu")(x))
        return layers.Dense(width, "relu")(layers.LSTM(width)(x))

    return Architecture(body, (length, 6), batch_size)


def text_convolutions(width, length, batch_size):
    def body(x):
        x = layers.Embedding(10_000, width)(x)
        found = [layers.GlobalMaxPooling1D()(layers.Conv1D(width, size, activation="relu")(x)) for size in (3, 4, 5)]
        return layers.Dropout(0.5)(layers.Concatenate()(found))

    return Architecture(body, (length,), batch_size, 10_000)


def vision_transformer(width, side, batch_size):
    def body(x):
        return _encoder(layers.Reshape((-1, width))(layers.Conv2D(width, 4, 4)(x)), 3, "gelu")

    return Architecture(body, (side, side, 3), batch_size)


def autoencoder(width, side, batch_size):
    def body(x):
        for kind, factor in ((layers.Conv2D, 1), (layers.Conv2D, 2), (layers.Conv2DTranspose, 1)):
            x = kind(width * factor, 4, 2, "same", activation="relu")(x)
        return layers.Conv2DTranspose(3, 4, 2, "same")(x)

    return Architecture(body, (side, side, 3), batch_size)


def _named(families):
    sizes = ("small", "large")
    return {f"{name}, {size}": each for name, pair in families.items() for size, each in zip(sizes, pair, strict=True)}


TUNED = _named(
    {
        "ResNet": (resnet(8, 16, 16), resnet(16, 32, 32)),
        "separable": (separable(8, 16, 16), separable(32, 32, 64)),
        "UNet": (unet(4, 16, 16), unet(16, 64, 16)),
        "causal Conv1D": (causal(16, 64, 32), causal(64, 256, 32)),
        "transformer": (transformer(32, 32, 32), transformer(128, 64, 32)),
        "bidirectional LSTM": (bidirectional(32, 40, 32), bidirectional(128, 100, 32)),
        "LSTM, changing length": (changing_length(32, 32), changing_length(128, 64)),
        "stacked GRU": (stacked(24, 30, 48), stacked(96, 80, 64)),
        "embedding": (embedding(10_000, 16, 128), embedding(100_000, 32, 256)),
        "wide MLP": (wide(256, 64), wide(1024, 256)),
        "ResNet50": tuple(stock(applications.ResNet50, side, True) for side in (32, 64)),
        "MobileNetV2, frozen": tuple(stock(applications.MobileNetV2, side, False) for side in (32, 96)),
    }
)
#: No rule of the library was tuned on these.
HELD_OUT = _named(
    {
        "CNN and LSTM": (convolutional_recurrent(20, 48, 32), convolutional_recurrent(80, 160, 48)),
        "text CNN": (text_convolutions(24, 50, 32), text_convolutions(96, 120, 50)),
        "vision transformer": (vision_transformer(32, 16, 24), vision_transformer(96, 32, 32)),
        "autoencoder": (autoencoder(8, 24, 32), autoencoder(32, 48, 32)),
        "MobileNetV2": tuple(stock(applications.MobileNetV2, side, True) for side in (32, 64)),
        "ResNet50, frozen": tuple(stock(applications.ResNet50, side, False) for side in (32, 64)),
    }
)
ARCHITECTURES = TUNED | HELD_OUT
