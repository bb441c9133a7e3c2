"""Small convolutional networks, made of `conv_block`s. Each gives logits, for the default loss `'ce'`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from keras import KerasTensor, layers

from batchflow_lite.config import Config, Entries
from batchflow_lite.models.fused.feeds import read_input_configs
from batchflow_lite.models.tf.blocks.conv_block import conv_block
from batchflow_lite.models.tf.blocks.encoders import Encoder, encode
from batchflow_lite.models.tf.model import TFModel

Filters = Sequence[int]


class _Classifier(TFModel):
    """Takes the size of its last layer from the `classes` of its targets, unless the `head` config gives it.

    Args:
        config: As for `TFModel`. The keys under `body` are the arguments of `body`.
    """

    _size_key: ClassVar[str] = "head/units"

    def __init__(self, config: Entries = None) -> None:
        config = Config(config)
        if self._size_key not in config:
            classes = [each.classes for each in read_input_configs(config).values() if each.classes]
            if len(classes) != 1:
                raise ValueError(f"Give the number of classes, as in config={{{self._size_key!r}: 10}}.")
            config[self._size_key] = classes[0]
        if isinstance(config.get("body/filters"), int):
            config["body/filters"] = [config["body/filters"]]
        super().__init__(config)

    @classmethod
    def default_config(cls) -> Config:
        """The defaults, which the model's own config overrides.

        Returns:
            A config with the loss and the head's layout.
        """
        return Config(loss="ce")


class VGG(_Classifier):
    """Stages of convolutions, each ending in max pooling, and a dense layer."""

    @classmethod
    def default_config(cls) -> Config:
        return super().default_config() + {"head/layout": "f"}

    @classmethod
    def body(
        cls, inputs: KerasTensor, filters: Filters = (16, 32), depth: int = 2, layout: str = "cna", **options: object
    ) -> Any:
        """Build the stages.

        Args:
            inputs: The output of the initial block.
            filters: The number of filters in each stage.
            depth: How many times a stage repeats `layout`.
            layout: The layers before the pooling, as for `conv_block`.
            **options: More options for `conv_block`.

        Returns:
            The tensor for the head.
        """
        for count in filters:
            inputs = conv_block(inputs, f"{layout * depth}p", filters=count, **options)
        return inputs


class ResNet(_Classifier):
    """Stages of residual blocks, each at half the size of the last, then global pooling and a dense layer."""

    @classmethod
    def default_config(cls) -> Config:
        return super().default_config() + {"head/layout": "Vf"}

    @classmethod
    def body(cls, inputs: KerasTensor, filters: Filters = (16, 32, 64), depth: int = 1, **options: object) -> Any:
        """Build the stages.

        Args:
            inputs: The output of the initial block.
            filters: The number of filters in each stage.
            depth: The number of residual blocks in a stage.
            **options: More options for `conv_block`.

        Returns:
            The tensor for the head.
        """
        outputs = conv_block(inputs, "cna", filters=filters[0], **options)
        for stage, count in enumerate(filters):
            for block in range(depth):
                strides = [2 if stage and not block else 1, 1]
                outputs = conv_block(outputs, "R cna cn + a", filters=count, strides=strides, **options)
        return outputs


class UNet(_Classifier):
    """Logits for each pixel, from an encoder and a decoder with skip connections. `head/filters` is the classes."""

    _size_key = "head/filters"

    @classmethod
    def default_config(cls) -> Config:
        return super().default_config() + {"head/layout": "c", "head/kernel_size": 1}

    @classmethod
    def body(
        cls,
        inputs: KerasTensor,
        filters: Filters = (16, 32, 64),
        layout: str = "cna cna",
        encoder: Encoder = None,
        **options: object,
    ) -> Any:
        """Build the encoder and the decoder.

        Args:
            inputs: The output of the initial block.
            filters: The number of filters at each level.
            layout: The layers of a level, on the way down and on the way up, as for `conv_block`.
            encoder: A model of `keras.applications` to use as the way down: the model, its function, or its name,
                perhaps with options. Levels beyond those of `filters` take the last number.
            **options: More options for `conv_block`.

        Returns:
            The tensor for the head.
        """
        if encoder is None:
            skips = [conv_block(inputs, layout, filters=filters[0], **options)]
            for count in filters[1:]:
                skips.append(conv_block(skips[-1], f"p {layout}", filters=count, **options))
        else:
            skips = encode(inputs, encoder)
        outputs = skips.pop()
        for level, skip in reversed(list(enumerate(skips))):
            outputs = layers.Concatenate()([_upsampled_to(skip, outputs), skip])
            outputs = conv_block(outputs, layout, filters=filters[min(level, len(filters) - 1)], **options)
        return outputs


def _upsampled_to(like: Any, outputs: Any) -> Any:
    """Pooling rounds an odd size up, so the way back has one too many. An encoder that does not pad has too few."""
    sizes = zip(outputs.shape[1:-1], like.shape[1:-1], strict=True)
    extra = [(0, 2 * (size or 0) - (wanted or 0)) for size, wanted in sizes]
    if any(end not in (0, 1) for _, end in extra):
        return layers.Resizing(*like.shape[1:-1], interpolation="bilinear")(outputs)
    outputs = conv_block(outputs, "N")
    if not any(end for _, end in extra):
        return outputs
    return getattr(layers, f"Cropping{len(extra)}D")(extra if len(extra) > 1 else extra[0])(outputs)
