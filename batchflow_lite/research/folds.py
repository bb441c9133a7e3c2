"""Cross-validation of a template, in one call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from batchflow_lite.config import Config
from batchflow_lite.data.dataset import Dataset
from batchflow_lite.data.splits import refuse_missing_part
from batchflow_lite.data.types import Labels
from batchflow_lite.fingerprint import fingerprint
from batchflow_lite.models.base import FusableModel
from batchflow_lite.pipeline import Pipeline
from batchflow_lite.pipeline.core import State, state_of
from batchflow_lite.pipeline.engine.scoring import Scorer, metrics_by_name
from batchflow_lite.pipeline.options import RunOptions
from batchflow_lite.pipeline.serialization.model_files import LoadModel, SaveModel
from batchflow_lite.pipeline.steps.columns import FittedStep
from batchflow_lite.pipeline.steps.declarations import InitModel
from batchflow_lite.pipeline.steps.models import training_steps
from batchflow_lite.research.table import as_frame
from batchflow_lite.research.trials import run_trials
from batchflow_lite.rng import derive_seed

_SAMPLE_ITEMS, _SAMPLE_SEEDS = 16, 8

Metric = str | Callable[..., float]


def cross_validate(
    template: Pipeline,
    dataset: Dataset,
    metrics: Metric | Sequence[Metric] = "loss",
    *,
    n_splits: int = 5,
    stratify: Labels = None,
    groups: Labels = None,
    prepare: Pipeline | None = None,
    workers: int | None = None,
    **options: Unpack[RunOptions],
) -> Any:
    """Train a template's model from scratch on each fold, and score it on the held-out items.

    Steps such as `standardize` are fitted on each fold's training part alone. The dataset is not changed.
    The folds of windows walk forward in time.

    Args:
        template: A pipeline that trains one dynamic model.
        dataset: The items to split.
        metrics: What `validate_model` takes as its `metric`, or a list of them.
        n_splits: The number of folds.
        stratify: A class for each item.
        groups: A group for each item.
        prepare: The steps for the items that are scored. By default, the template's own before `train_model`.
        workers: How many folds run at once, in processes or with `target='ray'`.
        **options: Those of `run`. They shuffle, with the seed 0, unless told otherwise.

    Returns:
        A pandas DataFrame with a row for each fold and a column for each metric.

    Examples:
        >>> from sklearn.linear_model import SGDClassifier
        >>> from batchflow_lite.models import SklearnModel
        >>> from batchflow_lite.research import cross_validate
        >>> dataset = Dataset.from_arrays(x=np.tile([[-1.0], [1.0]], (6, 1)), y=[0, 1] * 6)
        >>> config = {"estimator": SGDClassifier(), "classes": 2}
        >>> template = Pipeline().init_model("m", SklearnModel, config=config).train_model("m", B.x, B.y)
        >>> cross_validate(template, dataset, "accuracy", n_splits=3, batch_size=4, n_epochs=5).shape
        (3, 1)
    """
    refuse_missing_part(dataset)
    state = state_of(template << {})
    steps = training_steps(state.plan)
    names = {state.evaluate_constant(step.name, "A model's name") for step in steps}
    if len(names) != 1:
        raise ValueError(f"Expected a template that trains one model, found {len(names)}.")
    declaration = state.models.declarations.get(name := names.pop())
    is_dynamic = isinstance(declaration, InitModel) and declaration.mode == "dynamic"
    if not (is_dynamic or isinstance(declaration, LoadModel)):
        raise ValueError(
            f"Each fold needs a model of its own, to avoid training on its test items. Make {name!r} 'dynamic'."
        )
    _refuse_validation_on(dataset, state)
    plan = replace(state.plan, steps=tuple(step for step in state.plan.steps if not isinstance(step, SaveModel)))
    has_default_steps = prepare is None
    if prepare is None:
        first = next(number for number, step in enumerate(plan.steps) if steps[0] in step.walk())
        prepare = state.with_plan(replace(plan, steps=plan.steps[:first], validations=(), intervals=(), after=()))

    folds = dataset.copy().cv_split(n_splits=n_splits, stratify=stratify, groups=groups)
    settings: dict[str, Any] = {"shuffle": True, **state.options, **options}
    target, seed = settings.pop("target", None), settings.pop("seed", None) or 0
    if target == "threads":  # for `prefetch`, since folds never run in threads
        settings["target"], target = target, None
    if settings.get("checkpoint") is not None:
        raise ValueError("Folds cannot share a checkpoint. To resume, make each fold a trial of a `Research`.")
    if has_default_steps:
        _refuse_augmentation(_fitted(prepare << template.config, folds.cv(0).train) << folds.cv(0).test)
    trial = functools.partial(
        _score_fold, state.with_plan(plan), prepare << {}, folds, name, metrics_by_name(metrics), settings, []
    )
    configs = [Config(fold=number, seed=derive_seed(seed, "fold", number)) for number in range(n_splits)]
    rows = {}
    with closing(run_trials(trial, configs, workers, target, None)) as outcomes:
        for number, outcome in outcomes:
            if outcome.error is not None:
                raise outcome.error
            rows[number] = [outcome.results]
    return as_frame([rows[number] for number in range(n_splits)], range(n_splits)).rename_axis("fold")


def _refuse_validation_on(dataset: Dataset, state: State) -> None:
    for each in state.plan.validations:
        source = state.evaluate(each.pipeline)
        index = getattr(getattr(source, "dataset", source), "index", None)
        selects_weights = each.restore_best or each.patience is not None
        is_related = getattr(index, "root", None) is dataset.index.root
        if selects_weights and is_related and np.isin(index.positions, dataset.index.positions).any():  # type: ignore[union-attr]
            raise ValueError(
                "The template's validate_model would select the best weights on the folds' test items. "
                "Validate on other items, such as `dataset.validation`, and cross-validate `dataset.train`."
            )


def _refuse_augmentation(held_out: Pipeline) -> None:
    """Random steps show in a batch that changes with the seed."""
    batches = ((held_out << {}).next_batch(_SAMPLE_ITEMS, seed=seed, shuffle=False) for seed in range(_SAMPLE_SEEDS))
    values = ([getattr(batch, name, None) for name in batch.components] for batch in batches)
    if len({fingerprint([each for each in found if isinstance(each, np.ndarray)]) for found in values}) > 1:
        raise ValueError(
            "The template's steps are random, so the held-out items would be scored with augmentation. "
            "Give `prepare=` the steps that those items should go through."
        )


def _score_fold(
    template: Pipeline,
    prepare: Pipeline,
    folds: Dataset,
    name: str,
    metrics: Mapping[str, Any],
    options: Any,
    last_weights: list[Any],
    config: Config,
) -> Mapping[str, float]:
    fold = folds.cv(config["fold"])
    training, held_out = (_fitted(each, fold.train) for each in (template, prepare << template.config))
    training <<= fold.train
    held_out <<= fold.test
    Scorer(state_of(training << {}), name, held_out, metrics)  # on a copy, to refuse a bad metric before training
    has_own_seed = not isinstance(options["shuffle"], bool)
    model = training.run(**options, seed=None if has_own_seed else config["seed"]).m(name)
    weights = model.trained_variables() if isinstance(model, FusableModel) else []
    if not set(map(id, weights)).isdisjoint(map(id, last_weights)):
        raise ValueError(
            f"Each fold needs a model of its own, to avoid training on its test items, but {name!r} has weights that "
            "another fold has trained. Make every layer inside the model's function, or freeze those from outside."
        )
    last_weights[:] = weights
    return Pipeline.evaluate_model(training, name, held_out, metrics, options["batch_size"])


def _fitted(pipeline: Pipeline, dataset: Dataset) -> Pipeline:
    needs_fitting = any(isinstance(step, FittedStep) for step in state_of(pipeline).plan.walk())
    return Pipeline.fit(pipeline, dataset) if needs_fitting else pipeline
