"""Named expressions: values that a pipeline works out when it runs."""

from batchflow_lite.expressions.binder import Binder, Effects, Reader, Scope, Writer
from batchflow_lite.expressions.names import B, C, D, F, I, M, R, V, W
from batchflow_lite.expressions.tree import Expression

__all__ = ["B", "Binder", "C", "D", "Effects", "Expression", "F", "I", "M", "R", "Reader", "Scope", "V", "W", "Writer"]
