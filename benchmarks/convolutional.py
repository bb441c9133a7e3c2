"""Convolutional networks that are not a plain stack of layers: the shape of an item, the batch size, and the body."""

from keras import applications, layers


def _normalized(x, layer):
    return layers.ReLU()(layers.BatchNormalization()(layer(x)))


def _resnet(width):
    def body(x):
        x = _normalized(x, layers.Conv2D(width, 3, padding="same", use_bias=False))
        for _ in range(3):
            inner = _normalized(x, layers.Conv2D(width, 3, padding="same", use_bias=False))
            inner = layers.BatchNormalization()(layers.Conv2D(width, 3, padding="same", use_bias=False)(inner))
            x = layers.ReLU()(x + inner)
        return x

    return body


def _separable(width):
    def body(x):
        x = _normalized(x, layers.Conv2D(width, 3, 2, padding="same"))
        for factor in (1, 2, 4):
            x = _normalized(x, layers.DepthwiseConv2D(3, padding="same"))
            x = _normalized(x, layers.Conv2D(width * factor, 1))
        return x

    return body


def _unet(width):
    def body(x):
        skips = []
        for factor in (1, 2):
            skips.append(layers.Conv2D(width * factor, 3, padding="same", activation="relu")(x))
            x = layers.MaxPool2D()(skips[-1])
        for skip in reversed(skips):
            x = layers.Concatenate()([layers.Conv2DTranspose(skip.shape[-1], 2, 2)(x), skip])
            x = layers.Conv2D(skip.shape[-1], 3, padding="same", activation="relu")(x)
        return x

    return body


def _vgg(width):
    def body(x):
        for factor in (1, 2, 4):
            x = layers.MaxPool2D()(layers.Conv2D(width * factor, 3, padding="same", activation="relu")(x))
        return x

    return body


def _stock(make, trainable=True):
    def body(x):
        backbone = make(include_top=False, weights=None, input_shape=x.shape[1:])
        backbone.trainable = trainable
        return backbone(x)

    return body


NETWORKS = {
    "VGG 8": ((32, 32, 3), 32, _vgg(8)),
    "VGG 16": ((32, 32, 3), 64, _vgg(16)),
    "VGG 32": ((32, 32, 3), 64, _vgg(32)),
    "ResNet 8": ((16, 16, 3), 16, _resnet(8)),
    "ResNet 16": ((32, 32, 3), 32, _resnet(16)),
    "separable 8": ((16, 16, 3), 16, _separable(8)),
    "separable 32": ((32, 32, 3), 64, _separable(32)),
    "UNet 4": ((16, 16, 1), 16, _unet(4)),
    "UNet 16": ((64, 64, 1), 16, _unet(16)),
    "MobileNetV2, frozen": ((64, 64, 3), 16, _stock(applications.MobileNetV2, trainable=False)),
    "ResNet50": ((32, 32, 3), 8, _stock(applications.ResNet50)),
}
