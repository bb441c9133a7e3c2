"""What must be the same for a checkpoint to be this pipeline's."""

from __future__ import annotations

from typing import Any

from batchflow_lite.expressions import Resource
from batchflow_lite.expressions.names import Option
from batchflow_lite.fingerprint import Fingerprint, is_from_keras
from batchflow_lite.models.base import FusableModel
from batchflow_lite.parallel.ordering import ProcessLocal
from batchflow_lite.pipeline.callbacks.periodic import Every
from batchflow_lite.pipeline.core import ModelDeclaration, PlanNode, State
from batchflow_lite.pipeline.serialization.fingerprints import dataset_content
from batchflow_lite.pipeline.serialization.model_files import SaveModel
from batchflow_lite.pipeline.steps.actions import CallStep
from batchflow_lite.pipeline.steps.declarations import InitModel
from batchflow_lite.pipeline.steps.models import trained_models
from batchflow_lite.references import reachable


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
        parts |= {f"{kind} {number}": each for number, each in enumerate(deciding, 1)}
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
    parts |= {name: each for callback in state.callbacks for name, each in callback.settings().items()}
    found = {name: Fingerprint(each, ignored) for name, each in parts.items()}
    config = _config_read(state, [each for part in found.values() for each in part.objects])
    found |= {f"C({key!r})": Fingerprint(each, ignored) for key, each in config.items()}
    assert dataset is not None
    return found | {"the data": Fingerprint(dataset_content(dataset), ignored)}


def _only_observes(node: PlanNode, state: State) -> bool:
    """Whether it stores nothing, and is given nothing through which it could change a batch or a model."""
    if isinstance(node, SaveModel) or (isinstance(node, CallStep) and node.function is print):
        return True
    if not isinstance(node, Every) and not (type(node) is CallStep and node.save_to is None):
        return False
    arguments = node.function, node.args, node.kwargs if isinstance(node, CallStep) else {}
    reads = {kind for kind, _ in state.binder().effects_of(arguments).reads}
    leads_to_state = (isinstance(each, ProcessLocal) or is_from_keras(type(each)) for each in reachable(arguments))
    return reads.isdisjoint([Resource.BATCH, Resource.MODEL, Resource.DATASET]) and not any(leads_to_state)


def _config_read(state: State, objects: list[Any]) -> dict[Any, Any]:
    """The keys that expressions read, or all of them if the user's code may read any."""
    keys = [state.evaluate(each._name) for each in objects if isinstance(each, Option)]
    if None in keys or any(
        "config" in getattr(each, "co_names", ()) for each in objects if hasattr(type(each), "co_names")
    ):
        return state.config.flatten()
    return {key: state.config[key] for key in keys if key in state.config}
