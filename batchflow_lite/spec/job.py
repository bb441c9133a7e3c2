"""`Job`: a Kur file, checked, and its sections as pipelines."""

from __future__ import annotations

import functools
import io
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ruamel.yaml import YAML

from batchflow_lite.data.dataset import Dataset
from batchflow_lite.errors import check_names
from batchflow_lite.expressions import B, V
from batchflow_lite.pipeline import Pipeline
from batchflow_lite.rng import digest, stream
from batchflow_lite.spec import sections
from batchflow_lite.spec.expressions import Resolver
from batchflow_lite.spec.graph import Graph
from batchflow_lite.spec.hooks import Results
from batchflow_lite.spec.nodes import REFUSED, Node
from batchflow_lite.spec.outputs import Outputs
from batchflow_lite.spec.reading import Reader
from batchflow_lite.spec.reports import Report
from batchflow_lite.spec.sections import Section
from batchflow_lite.spec.suppliers import load_sources
from batchflow_lite.spec.weights import Weights

_SECTIONS = ("train", "validate", "test", "evaluate")


class Job:
    """A model and its training, from a YAML or JSON file in Kur's format. Making one checks the whole file.

    Args:
        path: The file.
        trust: Let it run hooks written in Python, and write outside the working folder and its own.
        seed: Fixes the initial weights, the order and dropout. It takes the place of the file's `seed` setting.
        quiet: Show no bars or messages.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, trust: bool = False, seed: int | None = None, quiet: bool = False
    ) -> None:
        reader, file = Reader(), Path(path).expanduser()
        document = reader.read(file).with_keys("include", "settings", "templates", "model", "loss", *_SECTIONS)
        resolver = Resolver(document, reader)
        self.graph = Graph(document.get("model"), document.get("templates"), resolver)
        plain = {key: each for key, each in document.entries().items() if key not in ("model", "templates")}
        self.document = document = resolver.resolve(document._replace(value=plain), {})
        for key in ("plugin", "plugins"):
            if document.get("settings").get(key).value:
                raise document.get("settings").get(key).error(f"{REFUSED[key]} ({key}) is not supported.")
        self.seed = document.get("settings").get("seed").integer(None, minimum=-(2**63)) if seed is None else seed
        self.config = sections.read_losses(document.get("loss"), self.graph.outputs)
        self.sections = {name: Section.of(name, document.get(name)) for name in _SECTIONS if document.get(name).value}
        train = document.get("train")
        self.optimizer = sections.read_optimizer(train.get("optimizer"))
        self.limits, self.log_path = sections.Limits.of(train), sections.read_log_path(train.get("log"))
        batch_size = sections.Provider.of(train.get("provider")).batch_size
        self.checkpoint = sections.CheckpointOptions.of(train.get("checkpoint"), batch_size)

        suppliers = [each for section in self.sections.values() for named in section.sets.values() for each in named]
        self.outputs = Outputs(file, [package.path for each in suppliers for package in each.files], trust)
        self.report = Report(quiet)
        self._trust = trust
        self._datasets: dict[tuple[str, str], Dataset] = {}

    # The commands

    def train(self) -> dict[str, np.ndarray]:
        """Train as the file says, resuming from its weights and log.

        Returns:
            The losses of all epochs so far, by column of the log.
        """
        from batchflow_lite.spec.training import Training

        return Training(self).run()

    def test(self) -> dict[str, float]:
        """Compute the loss on the `test` data.

        Returns:
            The `'total'` loss, and that of each output.
        """
        hooks, pipelines = self.hooks("test"), self.pipelines("test")
        scores: dict[str, float] = {}
        for name, pipeline in pipelines.items():
            losses = self.score(pipeline, "Testing" if len(pipelines) == 1 else f"Testing {name}")
            scores |= {key if len(pipelines) == 1 else f"{name}/{key}": each for key, each in losses.items()}
            self.show_batch("test", pipeline, hooks)
        return scores

    def evaluate(self) -> dict[str, Any]:
        """Predict for the `evaluate` data, and run the hooks.

        Returns:
            The `'result'`, in the order of the data, and any `'truth'`.
        """
        hooks, pipeline = self.hooks("evaluate"), self.pipeline("evaluate")
        results = self._results(pipeline, "Evaluating")
        for hook in hooks:
            results = hook(results)
        for each in self.sections["evaluate"].hooks:
            for path in each.writes:
                self.report.info(f"Wrote {path}.")
        return {"result": results[0]} if results[1] is None else {"truth": results[1], "result": results[0]}

    def summary(self) -> str:
        """Describe the model.

        Returns:
            A table of its layers, with their shapes and numbers of weights.
        """
        if not all(each.options["shape"] for each in self.graph.layers if each.kind == "input"):
            for name in self.sections:
                self.datasets(name)
        lines: list[str] = []
        self.model.model.summary(print_fn=lambda text, **_: lines.append(text))
        return "\n".join(lines)

    def dump(self) -> str:
        """Expand the file's includes, expressions, templates and loops.

        Returns:
            The file as YAML.
        """
        yaml, text = YAML(typ="safe", pure=True), io.StringIO()
        yaml.representer.sort_base_mapping_type_on_output = False
        yaml.dump({"model": [each.to_dict() for each in self.graph.layers], **self.document.plain()}, text)
        return text.getvalue()

    # The pipelines

    def pipeline(self, section: str) -> Pipeline:
        """A section as an ordinary pipeline, with its data, its options, and the weights that it names.

        Its model is called `'model'`. That of `'evaluate'` stores a dict of outputs in the component `result`.
        The others append each batch's losses to the variable `losses`: the total, and then each output's.

        Args:
            section: `'train'`, `'validate'`, `'test'` or `'evaluate'`.

        Returns:
            The pipeline for the section's first set of data.
        """
        return next(iter(self.pipelines(section).values()))

    def pipelines(self, section: str) -> dict[str, Pipeline]:
        """Make a `pipeline` for each of a section's sets of data.

        Args:
            section: `'train'`, `'validate'`, `'test'` or `'evaluate'`.

        Returns:
            The pipelines, by the names of the sets.
        """
        own = self.section(section)
        node = own.weights.get("initial")
        if node is None and section in ("test", "evaluate"):
            node = self._default_weights(own)
        if node is not None and own.needs_weights and not node.path().exists():
            raise node.error(f"There are no weights at {node.path()}.{' Train first.' * (section != 'train')}")
        saved = None
        if node is not None and node.path().exists():
            with node.reporting(OSError, ValueError):
                saved = Weights.read(node.path())
        datasets = self.datasets(section)
        if node is not None:
            self._load(node, saved, must_fit=section != "train")
        return {name: self._bind(section, dataset) for name, dataset in datasets.items()}

    @functools.cached_property
    def model(self) -> Any:
        """The `TFModel`, which all the sections share."""
        shapes = {each.name: self._shape_of(each) for each in self.graph.layers if each.kind == "input"}
        from batchflow_lite.spec.network import make_model

        return make_model(self.graph, shapes, self.config | self.optimizer, self.seed)

    def section(self, name: str) -> Section:
        check_names("section", [name], _SECTIONS)
        if name not in self.sections:
            raise self.document.error(f"The file has no {name!r} section.")
        if name != "evaluate" and not self.config:
            raise self.sections[name].node.error(f"To {name}, the file needs a 'loss' section.")
        return self.sections[name]

    def datasets(self, section: str) -> dict[str, Dataset]:
        """A section's sets of data, each read once."""
        own, graph = self.sections[section], self.graph
        for name, suppliers in own.sets.items():
            if (section, name) not in self._datasets:
                needed = [*graph.inputs, *([] if section == "evaluate" else graph.outputs)]
                order = [own.provider.sort_by] if section == "train" and own.provider.sort_by else []
                arrays = load_sources(suppliers, dict.fromkeys(needed + order), graph.outputs * (section == "evaluate"))
                self._datasets[section, name] = _arrange(arrays, own, section)
        return {name: self._datasets[section, name] for name in own.sets}

    def hooks(self, section: str) -> list[Callable[[Any], Any]]:
        """A section's hooks, ready to call."""
        hooks = [each for each in self.section(section).hooks if each.kind != "destination" or section == "evaluate"]
        for hook in hooks:
            if hook.kind == "python" and not self._trust:
                raise hook.node.error("This hook runs Python code. If you trust the file, give --trust.")
            for path, is_ours in hook.writes.items():
                self.outputs.check(hook.node, path, functools.partial(is_ours, outputs=self.graph.outputs))
        return [hook.prepare() for hook in hooks]

    def scoring(self, section: str) -> Pipeline:
        """A pipeline for the losses on a section's first data, with the weights as they are."""
        dataset = next(iter(self.datasets(section).values()))
        return self._bind("test", dataset, self.sections[section].provider.batch_size)

    def score(self, pipeline: Pipeline, title: str | None, **options: Any) -> dict[str, float]:
        """Run a pipeline that stores `losses` for one epoch, and give their means over its items."""
        names = ["total", *self.graph.outputs]
        with self.report.progress(pipeline, title, options.get("n_iters")) as mean:
            pipeline.run(**options)
        return dict(zip(names, mean().tolist(), strict=True))

    def show_batch(self, section: str, pipeline: Pipeline, hooks: list[Callable[[Any], Any]]) -> None:
        """Pass the hooks the results for one batch of a pipeline's data."""
        if hooks:
            assert pipeline.dataset is not None
            size = self.sections[section].provider.batch_size
            first = pipeline.dataset.create_subset(pipeline.indices[:size])
            results = self._results(self._bind("evaluate", first, size), None)
            for hook in hooks:
                results = hook(results)

    @functools.cached_property
    def description(self) -> str:
        """A digest of the layers."""
        return digest(repr([each.to_dict() for each in self.graph.layers]))

    @property
    def settings(self) -> str:
        """What an optimizer's state belongs to."""
        return repr((self.optimizer, self.description))

    def _bind(self, section: str, dataset: Dataset, batch_size: int | None = None) -> Pipeline:
        if batch_size is None:
            self._check_shapes(dataset, self.sections[section].node, has_targets=section != "evaluate")
        inputs, targets = ({name: B(name) for name in names} for names in (self.graph.inputs, self.graph.outputs))
        pipeline = dataset.p.import_model("model", self.model)
        batch_size = batch_size or self.sections[section].provider.batch_size
        if section == "evaluate":
            return pipeline.predict_model("model", inputs, save_to=B.result).run(batch_size, lazy=True)
        pipeline = pipeline.init_variable("losses", init_on_each_run=list)
        step = pipeline.train_model if section == "train" else pipeline.predict_model
        fetches = ["loss", *(f"loss/{name}" for name in self.graph.outputs)]
        pipeline = step("model", inputs, targets, fetches=fetches, save_to=V("losses", mode="a"))
        if section != "train":
            return self.report.attach(pipeline).run(batch_size, lazy=True)
        provider = self.sections[section].provider
        if provider.drop_last and batch_size > len(dataset):
            raise self.sections[section].node.error(f"With force_batch_size, {len(dataset)} items make no batch.")
        options: Any = {"shuffle": provider.shuffle_after == 0, "drop_last": provider.drop_last, "seed": self.seed}
        return self.report.attach(pipeline).run(batch_size, lazy=True, **options)

    def _results(self, pipeline: Pipeline, title: str | None) -> Results:
        assert pipeline.dataset is not None
        columns, positions = pipeline.dataset.columns, pipeline.dataset.index.positions
        with self.report.progress(pipeline, title, None):
            result = pipeline.collect({name: B.result[name] for name in self.graph.outputs})
        truth = {name: columns[name].take(positions) for name in result if name in columns}
        return result, truth or None

    def _shape_of(self, layer: Any) -> tuple[int | None, ...]:
        stated = layer.options["shape"]
        found = next((each.columns[layer.name].values.shape[1:] for each in self._datasets.values()), None)
        if stated is None and found is None:
            raise layer.node.error(f"The input {layer.name!r} needs a `shape`, or a section with data to take it from.")
        if found is None or stated is None:
            return tuple(found or stated)
        if not _fits(stated, found):
            raise layer.node.error(f"The input {layer.name!r} has the shape {stated}, but its data has {list(found)}.")
        return found

    def _check_shapes(self, dataset: Dataset, node: Node, has_targets: bool) -> None:
        for name, tensor in self.model.model.output.items() if has_targets else ():
            made, found = tensor.shape[1:], dataset.columns[name].values.shape[1:]
            is_classifier = self.config["loss"][sorted(self.graph.outputs).index(name)] == "ce"
            forms = made, made[:-1] if is_classifier else made  # one-hot rows, or labels
            if None not in made and math.prod(found) not in map(math.prod, forms):
                raise node.error(f"The output {name!r} has the shape {made}, but its data has {found}.")
        for name, tensor in self.model.model.input.items():
            found = dataset.columns[name].values.shape[1:]
            if not _fits(tensor.shape[1:], found):
                raise node.error(f"The model takes {name!r} of shape {tensor.shape[1:]}, but this data has {found}.")

    def _default_weights(self, section: Section) -> Node:
        """Without weights a model's results mean nothing, so a section that names none gets the best that are saved."""
        for name, key in (("validate", "best"), ("train", "best"), ("train", "last"), ("train", "initial")):
            if name in self.sections and key in self.sections[name].weights:
                return self.sections[name].weights[key]
        raise section.node.error("This section needs `weights`: the model would be untrained.")

    def _load(self, node: Node, saved: Weights | None, must_fit: bool) -> None:
        if saved is None:
            self.report.info(f"There are no weights at {node.path()} yet, so training starts from new ones.")
            return
        mismatches = saved.mismatches(self.model)
        listed = ", ".join(mismatches)
        if mismatches and (must_fit or set(mismatches) >= set(saved.layers)):
            raise node.error(f"The weights at {node.path()} belong to another model. These layers differ: {listed}.")
        saved.restore(self.model, self.settings)
        if not mismatches and saved.model != self.description:
            self.report.info(
                f"The model has changed since the weights at {node.path()} were saved, although their shapes still "
                "match."
            )
        but = f", but for these layers, which differ: {listed}" if mismatches else ""
        self.report.info(f"Loaded the weights at {node.path()}, from epoch {saved.epoch}{but}.")


def _fits(stated: Sequence[int | None], found: Sequence[int]) -> bool:
    return len(stated) == len(found) and all(size in (None, other) for size, other in zip(stated, found, strict=True))


def _arrange(arrays: Mapping[str, np.ndarray], section: Section, name: str) -> Dataset:
    """Sorted for training. Elsewhere cut to `num_batches`, and to the same items each time, so that scores compare."""
    provider, count = section.provider, len(next(iter(arrays.values())))
    dataset = Dataset(count).with_columns(arrays)
    if name == "train":
        keys = arrays[provider.sort_by].reshape(count, -1)[:, 0] if provider.sort_by else None
        return dataset if keys is None else dataset.create_subset(np.argsort(keys, kind="stable"))
    if provider.num_batches is None:
        return dataset
    is_sampled = name == "validate" and provider.shuffle_after == 0
    order = stream(0, "validate").permutation(count) if is_sampled else np.arange(count)
    return dataset.create_subset(order[: provider.num_batches * provider.batch_size])
