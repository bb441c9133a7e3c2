"""Training with callbacks beside Keras's `fit`, and metrics beside scikit-learn's."""

import functools

import numpy as np
from scipy.special import softmax
from sklearn import metrics as peer

from batchflow_lite.models.metrics import ClassificationMetrics, RegressionMetrics
from benchmarks.timing import measure, seconds


def callbacks(items=6400):
    """Print the time of an epoch with validation, ReduceLROnPlateau, EarlyStopping and CSVLogger."""
    timings = {
        "batchflow_lite": measure("recipes.ours", items),
        "fit": measure("recipes.fit", items, 1),
        "fit, steps_per_execution=200": measure("recipes.fit", items, 200),
    }
    print("\n| epoch callbacks | ms an epoch | times ours | s for the first ten |\n| --- | --- | --- | --- |")
    ours = timings["batchflow_lite"].warm
    for name, each in timings.items():
        print(f"| {name} | {each.warm * 1e3:.3g} | {each.warm / ours:.3g} | {each.cold:.3g} |")
    print(f"\n- Against `fit`: {timings['fit'].warm / ours:.2f}× (target: at least 15×)", flush=True)


def metrics(items=200_000):
    """Print the time from arrays to each score. Where scikit-learn takes labels, it is given them ready."""
    print(f"\n| metric of {items:,} items | ours, ms | scikit-learn, ms | times as fast |\n| --- | --- | --- | --- |")
    ratios = []
    for title, *contenders in _cases(items):
        ours, theirs = (min(seconds(each) for _ in range(3)) for each in contenders)
        ratios.append(theirs / ours)
        print(f"| {title} | {ours * 1e3:.3g} | {theirs * 1e3:.3g} | {ratios[-1]:.3g} |")
    print(f"\n- The least ratio: {min(ratios):.2f}× (target: at least 1×)", flush=True)


def _cases(items):
    def case(title, name, kind, targets, predictions, theirs, given):
        ours = lambda: kind(targets, predictions).evaluate(name)  # noqa: E731
        return f"`{name}`, {title}", ours, functools.partial(theirs, targets, given)

    random = np.random.default_rng(0)
    for classes in (2, 10):
        targets, proba = random.integers(classes, size=items), softmax(random.normal(size=(items, classes)), 1)
        labels, proba = proba.argmax(1), proba[:, 1].copy() if classes == 2 else proba
        functions = {
            "roc_auc": (functools.partial(peer.roc_auc_score, multi_class="ovr"), proba),
            "average_precision": (peer.average_precision_score, proba),
            "log_loss": (peer.log_loss, proba),
            "brier": (peer.brier_score_loss, proba),
            "balanced_accuracy": (peer.balanced_accuracy_score, labels),
            "mcc": (peer.matthews_corrcoef, labels),
        } | ({"top_2_accuracy": (peer.top_k_accuracy_score, proba)} if classes > 2 else {})
        for name, theirs in functions.items():
            yield case(f"{classes} classes", name, ClassificationMetrics, targets, proba, *theirs)
    targets, proba = random.integers(2, size=(items, 5)), random.random((items, 5))
    for name, theirs in {"roc_auc": peer.roc_auc_score, "average_precision": peer.average_precision_score}.items():
        yield case("5 labels", name, ClassificationMetrics, targets, proba, theirs, proba)
    true, predicted = random.random((2, items)) + 1
    yield case("one output", "mape", RegressionMetrics, true, predicted, peer.mean_absolute_percentage_error, predicted)
