"""`save_model` and `load_model`."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from batchflow_lite.config import Config
from batchflow_lite.data.batch import Batch
from batchflow_lite.errors import check_names
from batchflow_lite.expressions import Effects, Resource
from batchflow_lite.expressions.tree import describe_arguments
from batchflow_lite.models.base import FusableModel
from batchflow_lite.pipeline.core import BindContext, BoundStep, ModelDeclaration, Step
from batchflow_lite.pipeline.core.plan import PipelineState
from batchflow_lite.pipeline.serialization.registry import REGISTRY
from batchflow_lite.storage import archive
from batchflow_lite.storage.files import atomic_write


def write_model(model: Any, path: str | os.PathLike[str], fmt: str | None) -> None:
    """Write a model in our own format or, for serving, as `.keras` or a SavedModel."""
    fmt = _check_target(model, path, fmt)
    if fmt == "bfl":
        archive.write(path, "model", model, REGISTRY)
    else:
        with atomic_write(path) as draft:
            model.export(draft, fmt)


def _check_target(model: Any, path: str | os.PathLike[str], fmt: str | None) -> str:
    """Refuse what can be known to fail, and give the format."""
    target = Path(path).expanduser()
    fmt = fmt or ("keras" if Path(path).suffix == ".keras" else "bfl")
    check_names("format", [fmt], ["bfl", "keras", "saved_model"])
    if (fmt == "keras") != (Path(path).suffix == ".keras"):
        raise ValueError(
            f"The extension .keras and the format 'keras' must be used together, but {path} is to be {fmt!r}."
        )
    if fmt != "bfl" and (not isinstance(model, FusableModel) or type(model).export is FusableModel.export):
        raise TypeError(f"Only a Keras model can be saved as {fmt!r}, and this is a {type(model).__name__}.")
    if fmt != "saved_model" and target.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give the path of a file.")
    if target.is_dir() and any(target.iterdir()) and not (target / "saved_model.pb").exists():
        raise FileExistsError(f"{path} is a folder with other files in it, which a SavedModel would replace.")
    return fmt


def read_model(path: str | os.PathLike[str], config: Any, custom_objects: Any, trust: bool) -> Any:
    """The model in a file of our own format, or in a `.keras` file, which may be given a config."""
    if Path(path).suffix == ".keras":
        from batchflow_lite.models.tf import TFModel

        return TFModel.from_keras_file(Path(path).expanduser(), Config(config), custom_objects, trust)
    if config or custom_objects:
        raise TypeError(f"{path} already holds its model's config and classes, so you cannot pass others.")
    return archive.read(path, "model", REGISTRY, trust)


@dataclass(frozen=True, eq=False, repr=False)
class SaveModel(Step):
    name: Any
    path: Any
    fmt: str | None

    @property
    def uses_model(self) -> bool:
        return True

    def bind(self, context: BindContext) -> BoundStep:
        binder, state = context.binder(), context.state
        name, read_path = binder.evaluate_constant(self.name, "A model's name"), binder.reader(self.path)
        model = state.model(name)

        def save(batch: Batch) -> Batch:
            write_model(state.model(name), read_path(batch), self.fmt)
            return batch

        if binder.is_fixed(self.path):
            _check_target(model, state.evaluate(self.path), self.fmt)  # so that a typo does not cost the whole run
            if context.at_end is not None:  # each save would replace the last, so only the last is made
                context.at_end.append(self)
                return BoundStep(self, lambda batch: batch, Effects(), is_noop=True)
        return BoundStep(self, save, Effects.of([binder.effects, Effects(writes={(Resource.MODEL, id(model))})]))

    def __repr__(self) -> str:
        return f"save_model({describe_arguments((self.name, self.path), {})})"


@dataclass(frozen=True, eq=False, repr=False)
class LoadModel(ModelDeclaration):
    name: Any
    path: Any
    config: Any
    custom_objects: Any
    trust: bool

    def obtain(self, name: str, state: PipelineState) -> Any:
        return read_model(state.evaluate(self.path), state.evaluate(self.config), self.custom_objects, self.trust)

    def __repr__(self) -> str:
        return f"load_model({describe_arguments((self.name, self.path), {})})"
