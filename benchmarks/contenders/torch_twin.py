"""A Keras network as PyTorch's own modules, with images in channels-last memory."""

import itertools

import keras
import torch
from torch import nn
from torch.nn import functional

_ACTIVATIONS = {"linear": nn.Identity, "relu": nn.ReLU, "gelu": nn.GELU}


class Apply(nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.held = function, nn.ModuleList(modules)

    def forward(self, *inputs):
        return self.function(*inputs)


class Twin(nn.Module):
    """Images have their channels first here, and sequences last."""

    def __init__(self, model):
        super().__init__()
        layers = [each for each in model.layers if not isinstance(each, keras.layers.InputLayer)]
        # A nested model's `output` is its own, and not that of its call.
        nodes = [each._inbound_nodes[-1] for each in layers]
        numbers = {id(each): number for number, each in enumerate([*model.inputs, *(n.outputs[0] for n in nodes)])}
        self.sources = [[numbers[id(each)] for each in node.input_tensors if id(each) in numbers] for node in nodes]
        self.layers = nn.ModuleList(
            _twin(each, node.input_tensors[0].shape) for each, node in zip(layers, nodes, strict=True)
        )
        if not model.trainable:
            self.requires_grad_(False)
        self.is_frozen = not model.trainable

    def train(self, mode=True):
        return super().train(mode and not self.is_frozen)

    def forward(self, x):
        values = [x]
        for layer, sources in zip(self.layers, self.sources, strict=True):
            values.append(layer(*[values[number] for number in sources]))
        return values[-1]


def _twin(layer, shape):
    name, channels = type(layer).__name__, shape[-1]
    if isinstance(layer, keras.Model):
        return Twin(layer)
    if name in ("Dense", "Conv1D", "Conv2D", "Conv2DTranspose", "DepthwiseConv2D", "Activation"):
        return nn.Sequential(*_linear(layer, name, channels), _ACTIVATIONS[layer.activation.__name__]())
    if name in ("LSTM", "GRU", "Bidirectional"):
        return _recurrent(getattr(layer, "forward_layer", layer), channels, name == "Bidirectional")
    if name == "MultiHeadAttention":
        inner = nn.MultiheadAttention(channels, layer.num_heads, batch_first=True)
        return Apply(lambda x, *_: inner(x, x, x, need_weights=False)[0], inner)
    return {
        "Add": lambda: Apply(torch.add),
        "BatchNormalization": lambda: nn.BatchNorm2d(channels),
        "Concatenate": lambda: Apply(lambda *parts: torch.cat(parts, 1)),
        "Dropout": lambda: nn.Dropout(layer.rate),
        "Embedding": lambda: nn.Embedding(layer.input_dim, layer.output_dim),
        "Flatten": nn.Flatten,
        "GlobalAveragePooling1D": lambda: Apply(lambda x: x.mean(1)),
        "GlobalAveragePooling2D": lambda: Apply(lambda x: x.mean((2, 3))),
        "GlobalMaxPooling1D": lambda: Apply(lambda x: x.amax(1)),
        "LayerNormalization": lambda: nn.LayerNorm(channels),
        "MaxPooling1D": lambda: Apply(lambda x: functional.max_pool1d(x.mT, layer.pool_size).mT),
        "MaxPooling2D": lambda: nn.MaxPool2d(layer.pool_size, layer.strides),
        "ReLU": lambda: nn.ReLU6(inplace=True) if layer.max_value else nn.ReLU(inplace=True),
        "Reshape": lambda: Apply(lambda x: x.flatten(2).mT),
        "ZeroPadding2D": lambda: nn.ZeroPad2d(tuple(itertools.chain(*reversed(layer.padding)))),
    }[name]()


def _linear(layer, name, channels):
    if name == "Activation":
        return []
    if name == "Dense":
        return [nn.Linear(channels, layer.units)]
    size, stride = layer.kernel_size[0], layer.strides[0]
    if name == "Conv1D":
        inner = nn.Conv1d(channels, layer.filters, size, dilation=layer.dilation_rate)
        before = (size - 1) * layer.dilation_rate[0] if layer.padding == "causal" else 0
        return [Apply(lambda x: inner(functional.pad(x.mT, (before, 0)) if before else x.mT).mT, inner)]
    padding = (size - 1) // 2 if layer.padding == "same" else 0
    kind = nn.ConvTranspose2d if name == "Conv2DTranspose" else nn.Conv2d
    filters, groups = (channels, channels) if name == "DepthwiseConv2D" else (layer.filters, 1)
    return [kind(channels, filters, size, stride, padding, groups=groups, bias=layer.use_bias)]


def _recurrent(layer, channels, is_bidirectional):
    """Padding is not masked, which only saves this peer work."""
    inner = getattr(nn, type(layer).__name__)(channels, layer.units, batch_first=True, bidirectional=is_bidirectional)

    def apply(x, *_):
        outputs, states = inner(x)
        last = states[0] if isinstance(states, tuple) else states
        return outputs if layer.return_sequences else torch.cat(tuple(last), 1)

    return Apply(apply, inner)
