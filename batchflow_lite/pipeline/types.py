"""The types of the arguments that steps take."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Literal, TypeAlias, TypeVar

from batchflow_lite.expressions import Expression

T = TypeVar("T")

#: A value, or an expression that gives one.
Value: TypeAlias = T | Expression
#: Data for a step: a constant, an expression, or a list, tuple or dict of them.
Data: TypeAlias = object
#: Where to store a result: an expression such as `V('loss')`, or a list with one for each value.
Place: TypeAlias = Expression | Sequence[Expression | None] | None
Name: TypeAlias = Value[str]
Names: TypeAlias = str | Sequence[str]
Fetches: TypeAlias = Value[Names] | None
Count: TypeAlias = Value[int] | None
Path: TypeAlias = Value[str | PathLike[str]]
Function: TypeAlias = Callable[..., object]
#: The name of a metric, a Keras metric, or a function of all the targets and predictions.
Metric: TypeAlias = str | Function
Metrics: TypeAlias = Metric | Sequence[Metric] | Mapping[str, Metric]
Settings: TypeAlias = Value[Mapping[str, object]] | None
ModelFormat: TypeAlias = Literal["bfl", "keras", "saved_model"] | None
