"""Small Keras models with their own `train_step`, in a pipeline and under `fit`."""

from benchmarks.timing import COLD_UNITS, measure

ITEMS, BATCH_SIZE = 8192, 32
CONTENDERS = {
    "pipeline": ("own_step.ours",),
    "Keras fit": ("own_step.fit", {}),
    "Keras fit, tuned": ("own_step.fit", {"jit_compile": True, "steps_per_execution": 64}),
}


def own_step(items: int = ITEMS) -> None:
    """Print each contender's time for its first epochs and for a warm step, and its speed against `fit`."""
    print(f"| model | contender | first {COLD_UNITS} epochs, s | warm step, µs | times as fast as fit |")
    print("| --- | --- | --- | --- | --- |")
    for model in ("GAN", "VAE"):
        timings = {name: measure(function, model, items, *rest) for name, (function, *rest) in CONTENDERS.items()}
        for name, (cold, warm) in timings.items():
            step, ratio = warm / (items / BATCH_SIZE) * 1e6, timings["Keras fit"].warm / warm
            print(f"| {model} | {name} | {cold:.1f} | {step:.0f} | {ratio:.1f} |")
