"""Files of weights: each layer's by its name, with the state to train on from them."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from batchflow_lite.errors import FileFormatError
from batchflow_lite.storage import archive
from batchflow_lite.storage.codec import Registry


class Weights(NamedTuple):
    layers: dict[str, list[Any]]
    #: The optimizer's and the random state, and the `settings` that they belong to.
    state: dict[str, Any]
    settings: Any
    #: A digest of the layers' arguments.
    model: str
    #: The training loss of the epoch that gave them, if one ended there, by a digest of the data and the loss.
    loss: dict[str, float]
    epoch: int

    @classmethod
    def of(cls, model: Any, settings: Any, description: str, loss: dict[str, float], epoch: int) -> Weights:
        state = model.get_state()
        by_id = dict(zip(map(id, model.model.weights), state.pop("weights"), strict=True))
        layers = {name: [by_id[id(each)] for each in layer.weights] for name, layer in _weighted(model).items()}
        del state["trainable"], state["trainable_at_start"]  # the file that loads them says what is frozen
        return cls(layers, state | {"feeds": []}, settings, description, loss, epoch)

    @classmethod
    def read(cls, path: Path) -> Weights:
        if path.is_dir():
            raise FileFormatError(
                f"{path} is a folder, perhaps of Kur's own weights, which cannot be read. Name another path."
            )
        try:
            return cls(**archive.read(path, "set of weights", Registry(), trust=False))
        except TypeError as error:
            raise FileFormatError(f"{path} is damaged: {error}.") from error

    def write(self, path: Path) -> None:
        archive.write(path, "set of weights", self._asdict(), Registry())

    def mismatches(self, model: Any) -> list[str]:
        """The layers that only one of the two has, or whose shapes differ."""
        here = {name: [tuple(each.shape) for each in layer.weights] for name, layer in _weighted(model).items()}
        there = {name: [each.shape for each in arrays] for name, arrays in self.layers.items()}
        return [name for name in here | there if here.get(name) != there.get(name)]

    def restore(self, model: Any, settings: Any = None) -> None:
        """Give the model the layers that fit, and the optimizer's state if all fit and its settings are the same."""
        mismatches = self.mismatches(model)
        for name, layer in _weighted(model).items():
            if name not in mismatches:
                layer.set_weights(self.layers[name])
        if not mismatches and settings == self.settings:
            model.set_state(self.state)


def _weighted(model: Any) -> dict[str, Any]:
    return {layer.name: layer for layer in model.model.layers if layer.weights}
