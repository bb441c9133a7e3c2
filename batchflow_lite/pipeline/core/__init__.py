"""The plan, its binding, and the state of a pipeline. It imports nothing else of `pipeline`."""

from batchflow_lite.pipeline.core.callback import Callback, CallbackSpec, RunInfo
from batchflow_lite.pipeline.core.model_store import ModelDeclaration
from batchflow_lite.pipeline.core.plan import BindContext, BoundStep, Plan, PlanNode, Step, bind_all, run_all
from batchflow_lite.pipeline.core.state import BasePipeline, State, state_of

__all__ = [
    "BasePipeline", "BindContext", "BoundStep", "Callback", "CallbackSpec", "ModelDeclaration", "Plan", "PlanNode",
    "RunInfo", "State", "Step", "bind_all", "run_all", "state_of",
]  # fmt: skip
