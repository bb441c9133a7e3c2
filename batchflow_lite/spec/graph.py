"""The `model` section, with its loops and templates written out, as a list of connected layers."""

from __future__ import annotations

import functools
import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from batchflow_lite.spec.expressions import Resolver
from batchflow_lite.spec.layers import LAYERS
from batchflow_lite.spec.nodes import Node

MAX_LAYERS = 2_000
MAX_CONTAINERS = 20_000
MAX_NESTING = 30

_OPERATORS = ("for", "for_each", "parallel", "debug", "assert")
_COMMON = ("name", "inputs", "sink", "freeze", "when", "tag", "oldest")


@dataclass(eq=False)
class Layer:
    kind: str
    options: dict[str, Any]
    name: str
    inputs: list[str]
    is_frozen: bool
    node: Node
    is_sink: bool = False
    #: What a `parallel` layer applies.
    inner: list[Layer] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """As an entry of a file."""
        options = {"apply": [each.to_dict() for each in self.inner]} if self.inner else self.options
        entry = {self.kind: {key: each for key, each in options.items() if each is not None} or None, "name": self.name}
        common = {"inputs": self.inputs, "sink": self.is_sink, "freeze": self.is_frozen}
        return entry | {key: each for key, each in common.items() if each}


class Graph:
    """The layers in order. Each takes the one before it, unless it names its `inputs`."""

    def __init__(self, model: Node, templates: Node, resolver: Resolver) -> None:
        self.layers: list[Layer] = []
        self._resolver, self._templates = resolver, templates.entries()
        self._named: dict[str, Layer] = {}
        #: For each named loop or template, its inputs and its layers.
        self._groups: dict[str, tuple[list[str], list[Layer]]] = {}
        self._counts: Counter[str] = Counter()
        self._marks: dict[str, Any] = {"tags": {}, "oldest": {}, "layers": []}
        #: What the next layer takes, unless it says.
        self._latest: list[str] = []
        self._containers = 0
        for name, template in self._templates.items():
            if name in (*LAYERS, *_OPERATORS, *_COMMON):
                raise template.error(f"A template cannot be called {name!r}, which is a reserved name.")
        self._add_all(model, self._marks, False, 0)
        self.inputs = [each.name for each in self.layers if each.kind == "input"]
        if len(self.layers) == len(self.inputs):
            raise model.expected("a list of layers, starting with an input,")
        self.outputs = self._find_outputs()

    def _find_outputs(self) -> list[str]:
        used = {name for each in self.layers for name in each.inputs}
        outputs = [each for each in self.layers if each.is_sink or each.name not in used]
        for each in outputs:
            if each.kind == "input":
                raise each.node.error(f"No layer takes the input {each.name!r}.")
            if each.name.startswith("__"):
                raise each.node.error(f"This {each.kind} layer is an output, so it needs the `name` of its data.")
            if each.name == "total":
                raise each.node.error("An output cannot be called 'total', which is the log's name for all together.")
        return [each.name for each in outputs]

    def _add_all(self, entries: Node, local: Mapping[str, Any], frozen: bool, depth: int) -> None:
        self._count(entries, depth)
        for entry in self._resolver.evaluate(entries, local).items():
            entry = self._resolver.evaluate(entry, local)
            if isinstance(entry.value, list):
                self._add_all(entry, local, frozen, depth + 1)
            else:
                self._add(entry._replace(key="a layer"), local, frozen, depth)

    def _count(self, node: Node, depth: int) -> None:
        self._containers += 1
        if depth > MAX_NESTING:
            raise node.error(
                f"Loops and templates are nested more than {MAX_NESTING} deep. Does a template use itself?"
            )
        if self._containers > MAX_CONTAINERS or len(self._named) > MAX_LAYERS:
            raise node.error(f"The model has more than {MAX_LAYERS:,} layers, or {MAX_CONTAINERS:,} loop iterations.")

    def _add(self, entry: Node, local: Mapping[str, Any], frozen: bool, depth: int) -> None:
        self._count(entry, depth)
        kind, args = entry.one_of("layer", [*LAYERS, *_OPERATORS, *self._templates], _COMMON)
        given = {} if isinstance(entry.value, str) else {key: entry.value[key] for key in _COMMON if key in entry.value}
        if "when" in given and not self._resolver.resolve(given["when"], local).is_true():
            return
        common = self._resolver.resolve(entry._replace(value=given), local)
        frozen, name, count = common.get("freeze").flag(frozen), common.get("name").string(None), len(self.layers)
        if common.get("inputs").value is not None:
            self._latest = [self._known(each) for each in common.get("inputs").items()]

        if kind == "reuse" and (group := self._groups.get(self._target_of(args, local))):
            self._reuse_group(*group, name, entry)
        elif kind in LAYERS:
            self._add_layer(kind, self._resolver.resolve(args, local), name, common, frozen)
        elif kind == "parallel":
            self._add_parallel(self._resolver.evaluate(args, local), name, local, frozen, depth + 1)
        else:
            inputs = self._latest
            self._expand(kind, self._resolver.evaluate(args, local), local, frozen, depth + 1)
            if name is not None:  # it stands for the group's last layer
                self._groups[name] = inputs, self.layers[count:]
                self._append(Layer("merge", {"mode": "concat", "axis": -1}, name, self._latest, frozen, entry))
        if len(self.layers) > count:
            last = self.layers[-1]
            last.is_sink |= common.get("sink").flag(False) or kind == "output"
            self._marks["tags"].update({each.string(): last.name for each in common.get("tag").items()})
            for each in common.get("oldest").items():
                self._marks["oldest"].setdefault(each.string(), last.name)

    def _add_layer(self, kind: str, args: Node, name: str | None, common: Node, frozen: bool) -> None:
        if kind in ("input", "output") and not isinstance(args.value, dict | None):
            if name not in (None, args.string()):
                raise args.error(f"This {kind} has two names, {args.string()!r} and {name!r}.")
            name, args = args.string(), args._replace(value=None)
        if kind == "input" and (name is None or common.get("inputs").value is not None):
            raise args.error("An input needs the name of its data, and takes no 'inputs'.")
        options = LAYERS[kind](args)
        if kind == "reuse" and self._named[self._known(args.holding(options["target"]))].kind in ("input", "reuse"):
            raise args.error("An input or another reuse cannot be reused.")
        inputs = [] if kind == "input" else self._latest
        self._append(Layer(kind, options, name or self._new_name(kind), inputs, frozen, args))

    def _target_of(self, args: Node, local: Mapping[str, Any]) -> str:
        return str(LAYERS["reuse"](self._resolver.resolve(args, local))["target"])

    def _reuse_group(self, old_inputs: list[str], members: list[Layer], name: str | None, entry: Node) -> None:
        if len(old_inputs) != len(self._latest) or any(each.kind == "input" for each in members):
            raise entry.error(f"What is reused takes {len(old_inputs)} inputs, and must make none of its own.")
        renamed = dict(zip(old_inputs, self._latest, strict=True))
        for each in members:
            renamed[each.name] = name if name is not None and each is members[-1] else self._new_name("reuse")
            options = {"target": each.options["target"] if each.kind == "reuse" else each.name}
            inputs = [renamed.get(source, source) for source in each.inputs]
            self._append(Layer("reuse", options, renamed[each.name], inputs, False, entry))

    def _add_parallel(self, args: Node, name: str | None, local: Mapping[str, Any], frozen: bool, depth: int) -> None:
        layer = Layer("parallel", {}, name or self._new_name("parallel"), self._latest, frozen, args)
        outer, self.layers = self.layers, layer.inner
        self._add_all(args.with_keys("apply").get("apply"), local, frozen, depth)
        self.layers = outer
        if not layer.inner or any(each.kind == "input" or each.is_sink for each in layer.inner):
            raise args.error("'apply' must be a list of layers, with no input or output among them.")
        self._append(layer)

    def _expand(self, kind: str, args: Node, local: Mapping[str, Any], frozen: bool, depth: int) -> None:
        resolved = functools.partial(self._resolver.resolve, local=local)
        if kind == "debug":
            logging.getLogger("batchflow_lite").debug("%s", resolved(args).plain())
        elif kind == "assert":
            if not resolved(args).is_true():
                raise args.error(f"The assertion {args.plain()!r} does not hold.")
        elif kind in self._templates:
            given = resolved(args.with_keys(*args.entries())).plain(reads_flags=True) or {}
            scope = {**local, "args": given, "inputs": self._latest, **given}
            self._add_all(self._templates[kind], scope, frozen, depth)
        else:
            if kind == "for":
                args = args.with_keys("range", "with_index", "iterate")
                values: Any = range(resolved(args.get("range")).integer(minimum=0, maximum=MAX_LAYERS))
                variable = resolved(args.get("with_index")).string("index")
            else:
                args = args.with_keys("items", "loop_var", "iterate")
                values = resolved(args.get("items")).plain(reads_flags=True)
                variable = resolved(args.get("loop_var")).string("item")
                if not isinstance(values, list | dict):
                    raise args.get("items").expected("a list")
            if args.get("iterate").value is None:
                raise args.get("iterate").expected("a list of layers")
            for value in values:
                self._add_all(args.get("iterate"), {**local, variable: value}, frozen, depth)

    def _append(self, layer: Layer) -> None:
        if layer.name in self._named:
            raise layer.node.error(f"The name {layer.name!r} is taken, by line {self._named[layer.name].node.line}.")
        if layer.kind != "input" and not layer.inputs:
            raise layer.node.error(f"This {layer.kind} layer has no input. Start the model with an `input`.")
        if len(layer.inputs) > 1 and layer.kind not in ("merge", "reuse"):
            raise layer.node.error(
                f"A {layer.kind} layer takes one input, not {len(layer.inputs)}. Put a `merge` first."
            )
        self.layers.append(layer)
        self._marks["layers"].append(layer.name)
        self._named[layer.name], self._latest = layer, [layer.name]

    def _known(self, name: Node) -> str:
        name.check_name("earlier layer", name.string(), self._named)
        return str(name.string())

    def _new_name(self, kind: str) -> str:
        self._counts[kind] += 1
        return f"__{kind}_{self._counts[kind] - 1}"
