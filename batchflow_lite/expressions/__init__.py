"""Named expressions: values that a pipeline evaluates when it runs."""

from batchflow_lite.expressions.binder import Binder, Effects, Reader, Resource, Writer
from batchflow_lite.expressions.draws import PP, P, R
from batchflow_lite.expressions.lists import L
from batchflow_lite.expressions.names import IF, B, C, D, F, I, M, V, W
from batchflow_lite.expressions.tree import Expression, eval_expr

__all__ = [
    "IF", "PP", "B", "Binder", "C", "D", "Effects", "Expression", "F", "I", "L", "M", "P", "R", "Reader", "Resource",
    "V", "W", "Writer", "eval_expr",
]  # fmt: skip
