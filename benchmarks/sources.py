"""Windows, HDF5 files and streams beside their usual peers, and the memory that they need."""

import tempfile
from pathlib import Path

from benchmarks.contenders.sources import write_hdf5
from benchmarks.report import printed, table, verdict

CAP_BYTES = 2 * 2**30


def _figures(function, *args):
    return printed(f"sources.report(sources.{function}{args!r})")


def _compare(title, rows, least):
    """The first two columns are ours and the peer's."""
    table(title, rows)
    ratios = [peer / ours for ours, peer, *_ in map(dict.values, rows.values())]
    verdict(f"{title.partition(',')[0]}, worst case", min(ratios), least=least)


def sources(scale=1.0):
    """Each at two sizes. A `scale` below 1 makes them smaller."""
    rows = {}
    for count, length in (int(20_000 * scale), 24), (int(100_000 * scale), 200):
        sides = {"ours": "our_windows", "timeseries_dataset_from_array": "keras_windows"}
        rows[f"{length} of {count:,} rows"] = {
            name: _figures(each, count, length)[0] * 1e3 for name, each in sides.items()
        }
    _compare("windows, ms for a shuffled epoch", rows, least=10)

    rows = {}
    for items, shape in (int(100_000 * scale), (32,)), (int(20_000 * scale), (32, 32, 3)):
        with tempfile.TemporaryDirectory() as folder:
            write_hdf5(path := str(Path(folder, "items.h5")), items, shape)
            figures = {"ours": _figures("our_hdf5", path), "DataLoader": _figures("torch_hdf5", path, items)}
        rows[f"{items:,} items of {shape}"] = {name: each[0] * 1e3 for name, each in figures.items()}
    _compare("HDF5, ms for a shuffled epoch", rows, least=2)

    rows = {}
    for kind in "generator", "tf.data":
        for steps, width in (int(512 * scale), 16), (int(2048 * scale), 64):
            figures = {
                "ours": _figures("our_stream", kind, steps, width),
                "fit": _figures("keras_stream", kind, steps, width, 1),
                "fit, 64 steps an execution": _figures("keras_stream", kind, steps, width, 64),
            }
            rows[f"{kind}, {steps} batches of {width} features"] = {
                n: each[0] / steps * 1e6 for n, each in figures.items()
            }
    _compare("streams, µs a step", rows, least=10)


def sources_memory(scale=1.0):
    """An epoch over an 8 GiB file, and one over windows of 500 on ten million rows. Either fails above the cap."""
    items, rows = int(2**17 * scale), int(10_000_000 * scale)
    with tempfile.TemporaryDirectory() as folder:
        write_hdf5(path := str(Path(folder, "items.h5")), items, (128, 128))
        figures = {f"an HDF5 file of {items / 2**14:.3g} GiB": _figures("capped_hdf5", CAP_BYTES, path)}
    figures[f"windows of 500 on {rows:,} rows"] = _figures("capped_windows", CAP_BYTES, rows)
    table("an epoch under a 2 GiB cap", {name: {"s": s, "peak MiB": peak} for name, (s, peak) in figures.items()})
    verdict(
        "peak memory over the cap, worst case", max(peak for _, peak in figures.values()) * 2**20 / CAP_BYTES, most=1
    )
