"""Jinja expressions in a file's values, in a sandbox that also limits their size."""

from __future__ import annotations

import functools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import meta, nodes
from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchflow_lite.errors import SpecError, unknown
from batchflow_lite.spec.nodes import Node
from batchflow_lite.spec.reading import MAX_VALUES, Reader

#: The most characters or items in anything that an expression makes.
MAX_SIZE = 10_000
MAX_CHARACTERS = 2_000
MAX_BITS = 1024
MAX_SECONDS = 10
_FILTERS = (
    "abs", "count", "d", "default", "first", "float", "int", "join", "last", "length", "list", "lower", "max", "min",
    "replace", "reverse", "sort", "string", "sum", "trim", "upper",
)  # fmt: skip
#: An expression with no text around it keeps its type.
_ALONE = re.compile(r"\s*\{\{-?((?:(?!\{\{).)*?)-?\}\}\s*", re.DOTALL)
_METHODS = ("get", "keys", "values", "items", "lower", "upper", "strip", "split", "startswith", "endswith")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "basename": os.path.basename,
    "dirname": os.path.dirname,
    "splitext": os.path.splitext,
    "combine": lambda value, new=None: {**value, **(new or {})},
    "as_dict": lambda value, key: {key: value},
    "ternary": lambda value, if_true, if_false: if_true if value else if_false,
}


def _bounded(value: Any) -> Any:
    """The value in plain types, if it is within the limit."""
    left = MAX_SIZE

    def convert(part: Any) -> Any:
        nonlocal left
        left -= len(part) + 1 if isinstance(part, str) else 1
        if left < 0 or (isinstance(part, int) and part.bit_length() > MAX_BITS):
            raise SecurityError(f"its value is too large; the limit is {MAX_SIZE:,} items or characters")
        if part is None or isinstance(part, str | int | float):
            return part
        if isinstance(part, Mapping):
            return {convert(key): convert(each) for key, each in part.items()}
        if not isinstance(part, Iterable):
            raise SecurityError("its value is not a number, a string, a list or a mapping")
        return [convert(each) for each in part]  # an undefined value raises its own error here

    return convert(value)


def _limited(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        first = int(hasattr(function, "jinja_pass_arg"))  # Jinja's own context
        return _bounded(function(*args[:first], *_bounded(args[first:]), **_bounded(kwargs)))

    return call


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "%"))

    def __init__(self) -> None:
        super().__init__(undefined=jinja2.StrictUndefined)
        chosen = {name: self.filters[name] for name in _FILTERS} | _FUNCTIONS
        chosen["round"] = lambda value, digits=0, method="common": jinja2.filters.do_round(
            value, max(-20, min(digits, 20)), method
        )
        unbounded = ("count", "length", "d", "default", "ternary")
        self.filters = {name: each if name in unbounded else _limited(each) for name, each in chosen.items()}
        self.globals = {"range": _limited(range), "dict": _limited(dict)}

    def getattr(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Mapping) and name in owner:
            return owner[name]
        if name in _METHODS and hasattr(owner, name):
            return super().getattr(owner, name)
        if isinstance(owner, jinja2.Undefined):
            return owner
        return self.undefined(unknown("key", name, owner if isinstance(owner, Mapping) else ()))

    def getitem(self, owner: Any, key: Any) -> Any:
        return self.getattr(owner, key) if isinstance(key, str) else super().getitem(owner, key)

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        left, right = _bounded(left), _bounded(right)
        if operator == "%" and isinstance(left, str):
            raise SecurityError("a string cannot be formatted with %; join it with ~")
        if operator == "**" and isinstance(right, int):
            _bounded(range(min(abs(right), MAX_BITS + 1) * MAX_SIZE // (MAX_BITS + 1)))
        for sequence, times in ((left, right), (right, left)):
            if operator == "*" and isinstance(sequence, str | list) and isinstance(times, int):
                _bounded(range(min(len(sequence) * times, MAX_SIZE)))
        return _bounded(super().call_binop(context, operator, left, right))


class _Lazy(Mapping[str, Any]):
    """A mapping of the file whose values are evaluated as they are asked for, so that they can use each other."""

    def __init__(self, entries: dict[str, Node], value_of: Callable[[Node], Any]) -> None:
        self._entries, self._value_of = entries, value_of

    def __getitem__(self, key: str) -> Any:
        return self._value_of(self._entries[key])

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


class Resolver:
    """Evaluates the expressions of one job. They see its settings, its sections, and any local names."""

    def __init__(self, document: Node, reader: Reader) -> None:
        self._sandbox = _Sandbox()
        self._compile = functools.cache(self._compile_uncached)
        self._names = _Lazy(document.entries() | document.get("settings").entries(), self._value_of)
        self._functions = {"filename": document.file, "gpu_count": lambda: 0}
        load = functools.cache(lambda name: reader.parse(Path(document.file).parent / name).plain(reads_flags=True))
        self._functions |= dict.fromkeys(("load_json", "load_yaml"), lambda name: load(name))
        self._values: dict[int, Any] = {}
        self._in_progress: set[int] = set()
        self._made, self._deadline = 0, time.process_time() + MAX_SECONDS

    def resolve(self, node: Node, local: Mapping[str, Any]) -> Node:
        """The node with every expression in it evaluated."""
        self._made += 1
        if isinstance(node.value, dict):
            return node._replace(value={key: self.resolve(each, local) for key, each in node.value.items()})
        if isinstance(node.value, list):
            return node._replace(value=[self.resolve(each, local) for each in node.value])
        return self.evaluate(node, local)

    def evaluate(self, node: Node, local: Mapping[str, Any]) -> Node:
        """The node's value if it is an expression. Lists and mappings are left as they are."""
        if self._made > 10 * MAX_VALUES or time.process_time() > self._deadline:
            raise node.error("The file's expressions and loops take too many operations to evaluate.")
        if not isinstance(node.value, str) or not ("{{" in node.value or "{%" in node.value):
            return node
        try:
            expression, names = self._compile(node.value)
            scopes = local, self._names, self._functions
            known = {name for scope in scopes for name in scope}
            values = {name: next(scope[name] for scope in scopes if name in scope) for name in names & known}
            missing = {name: self._sandbox.undefined(unknown("setting", name, known)) for name in names - known}
            value = _bounded(expression(missing | values))
        except SpecError:
            raise
        except Exception as error:  # an expression can raise whatever its operators do
            problem = "it is nested too deeply" if isinstance(error, RecursionError) else str(error).rstrip(".")
            raise node.error(f"Cannot evaluate {node.value[:80]!r}: {problem}{'.' * (problem[-1:] != '?')}") from error
        self._made += len(repr(value)) // 3
        return node.holding(value)

    def _compile_uncached(self, source: str) -> tuple[Callable[..., Any], set[str]]:
        if len(source) > MAX_CHARACTERS:
            raise SecurityError(f"it is longer than {MAX_CHARACTERS:,} characters")
        tree = self._sandbox.parse(source)
        if any(not isinstance(each, nodes.Output | nodes.If) for each in tree.find_all(nodes.Stmt)):
            raise SecurityError("of Jinja's statements only `if` is allowed; for a loop, use the `for` container")
        alone, names = _ALONE.fullmatch(source), meta.find_undeclared_variables(tree)
        if alone is None:
            return self._sandbox.from_string(source).render, names
        return self._sandbox.compile_expression(alone[1], undefined_to_none=False), names

    def _value_of(self, node: Node) -> Any:
        if isinstance(node.value, dict):
            return _Lazy(node.value, self._value_of)
        if id(node) not in self._values:
            if id(node) in self._in_progress:
                raise node.error(f"The value of {node.key} depends on itself.")
            self._in_progress.add(id(node))
            self._values[id(node)] = self.resolve(node, {}).plain(reads_flags=True)
        return self._values[id(node)]
