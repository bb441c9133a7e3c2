"""What decides a pipeline's results, for the fingerprints of checkpoints and sweeps."""

from __future__ import annotations

import dataclasses
import glob
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.files import FilesIndex
from batchflow_lite.expressions.binder import Bindable
from batchflow_lite.expressions.names import Option
from batchflow_lite.fingerprint import Fingerprint, data_files, file_digest, fingerprint, parts_of
from batchflow_lite.models.protocol import FusableModel
from batchflow_lite.parallel.turns import Stays
from batchflow_lite.pipeline.intervals import Every
from batchflow_lite.pipeline.model_files import SaveModel
from batchflow_lite.pipeline.model_steps import trained_models
from batchflow_lite.pipeline.model_store import InitModel, ModelDeclaration
from batchflow_lite.pipeline.plan import Plan, Written
from batchflow_lite.pipeline.state import State
from batchflow_lite.pipeline.steps import Action, Call
from batchflow_lite.references import reachable
from batchflow_lite.samplers import Sampler

#: Rows are hashed in chunks of about this many bytes, so that a mapped table is never in memory whole.
CHUNK_BYTES = 2**24
_DATASET_INTERNALS = ("index", "batch_class", "preloaded", "columns", "table", "train", "test", "validation")


@parts_of.register(Written)
@parts_of.register(Bindable)
@parts_of.register(Plan)
def _(node: Any) -> Any:
    """As the user wrote it, with none of the library's own names, so that a later version gives the same."""
    if not dataclasses.is_dataclass(node):
        return repr(node)
    fields = [each for each in dataclasses.fields(node) if each.compare and each.name not in ("origin", "shared")]
    values = [value for each in fields if (value := getattr(node, each.name)) is not each.default and value is not None]
    return "" if isinstance(node, Plan) else re.sub(r" at 0x\w+", "", repr(node)), values


@parts_of.register
def _(sampler: Sampler) -> Any:
    return type(sampler), {
        name: each for name, each in vars(sampler).items() if name != "_own"
    }  # made at its first draw


@parts_of.register
def _(dataset: Dataset) -> Any:
    return _content(dataset), [_items(each) for each in _parts(dataset)]


@parts_of.register
def _(state: State) -> Any:
    return state.dataset, state.plan, state.config, state.variables.values, state.models.held


def saved_models(state: State) -> dict[str, Any]:
    """The models whose state a checkpoint holds: those that are trained, and those that each run initializes anew."""
    made_here = {
        name: model
        for name, each in state.models.declarations.items()
        if isinstance(each, InitModel)
        and each.mode == "dynamic"
        and isinstance(model := state.model(name), FusableModel)
    }
    return made_here | trained_models(state)


def fingerprint_pipeline(state: State) -> dict[str, Fingerprint]:
    """A fingerprint of each thing that decides a run, by a name for messages. The saved models give their own."""
    plan, dataset, saved = state.plan, state.dataset, saved_models(state)
    fused = [each for each in saved.values() if isinstance(each, FusableModel)]
    ignored = [state, state.pipeline, *saved.values(), *(each for model in fused for each in model.owned_objects())]
    parts: dict[str, Any] = {"the batch class": state.batch_class, "the namespaces": plan.namespaces}
    for kind, nodes in {"`before` step": plan.before, "step": plan.steps, "callback": plan.callbacks}.items():
        deciding = [each for each in nodes if not _only_observes(each, state)]
        parts |= {f"{kind} {number}": (each, _files_of(each, state)) for number, each in enumerate(deciding, 1)}
    variables = (each for each in plan.declarations if not isinstance(each, ModelDeclaration))
    parts |= {f"the variable {each.name!r}": each for each in variables}
    for name, declaration in state.models.declarations.items():
        model = state.model(name)
        if isinstance(model, FusableModel) and name in saved:
            parts[f"the model {name!r}"] = (
                dict(model.live_feeds),
                [vars(type(model)).get(each) for each in ("train", "predict")],
            )
        else:
            parts[f"the model {name!r}"] = type(model), declaration if isinstance(declaration, InitModel) else model
    found = {name: Fingerprint(each, ignored) for name, each in parts.items()}
    config = _config_read(state, [each for part in found.values() for each in part.objects])
    found |= {f"C({key!r})": Fingerprint(each, ignored) for key, each in config.items()}
    assert dataset is not None
    return found | {"the data": Fingerprint(_content(dataset), ignored)}


def _only_observes(node: Written, state: State) -> bool:
    """Whether it stores nothing, and is given nothing through which it could change a batch or a model."""
    if isinstance(node, SaveModel) or (isinstance(node, Call) and node.function is print):
        return True
    if not isinstance(node, Every) and not (type(node) is Call and node.save_to is None):
        return False
    arguments = node.function, node.args, node.kwargs if isinstance(node, Call) else {}
    binder = state.binder()
    binder.reader(arguments)
    leads_to_state = (
        isinstance(each, Stays) or type(each).__module__.startswith("keras.") for each in reachable(arguments)
    )
    return not any(kind in "BMD" for kind, _ in binder.effects.reads) and not any(leads_to_state)


def _files_of(node: Written, state: State) -> list[str | None]:
    """The digests of the files that a `load` step names."""
    if not isinstance(node, Action) or node.name != "load" or not state.binder().is_fixed((node.args, node.kwargs)):
        return []
    source = state.evaluate(node.args[0] if node.args else node.kwargs.get("src"))
    sources = source.values() if isinstance(source, dict) else source if isinstance(source, tuple) else [source]
    patterns = [str(each) for each in sources if isinstance(each, str | Path)]
    return [file_digest(path) for each in patterns for path in data_files([each]) or sorted(glob.glob(each))]  # noqa: PTH207


def _config_read(state: State, objects: list[Any]) -> dict[Any, Any]:
    """The keys that expressions read, or all of them if the user's code may read any."""
    keys = [state.evaluate(each._name) for each in objects if isinstance(each, Option)]
    if None in keys or any(
        "config" in getattr(each, "co_names", ()) for each in objects if hasattr(type(each), "co_names")
    ):
        return state.config.flatten()
    return {key: state.config[key] for key in keys if key in state.config}


def _content(dataset: Dataset) -> Any:
    """The dataset's own items, with their values and the content of their files."""
    positions = np.sort(dataset.index.positions)
    columns = {}
    for name, column in ((name, each) for name, each in dataset.columns.items() if not each.error):
        rows = max(1, CHUNK_BYTES // max(1, getattr(column.take(positions[:1]), "nbytes", 1)))
        columns[name] = [
            fingerprint(column.take(positions[start : start + rows])) for start in range(0, len(positions), rows)
        ]
    paths = map(Path, dataset.index.fullpaths if isinstance(dataset.index, FilesIndex) else ())
    files = [file_digest(each) for path in paths for each in (sorted(path.rglob("*")) if path.is_dir() else [path])]
    attributes = {
        name: each for name, each in vars(dataset).items() if name[0] != "_" and name not in _DATASET_INTERNALS
    }
    return dataset.batch_class, dataset.indices, columns, files, attributes


def _parts(dataset: Dataset) -> Iterator[Dataset | None]:
    yield from (dataset.train, dataset.test, dataset.validation, *dataset._folds)


def _items(dataset: Dataset | None) -> Any:
    return None if dataset is None else (dataset.indices, [_items(each) for each in _parts(dataset)])
