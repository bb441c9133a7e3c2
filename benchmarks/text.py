"""From a text file to a saved classifier, beside Keras's `TextVectorization` with `fit`."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.report import table, verdict
from benchmarks.timing import measure

_WORDS = 30_000


def write_messages(path, count):
    """Messages of about 20 words with Zipf's frequencies. One class prefers words of even rank."""
    random = np.random.default_rng(0)
    words = np.array(["".join(random.choice(list("etaoinshrdlu"), size)) for size in random.integers(2, 9, _WORDS)])
    lengths, labels = np.clip(random.lognormal(2.8, 0.6, count).astype(int), 1, 120), random.integers(2, size=count)
    ranks = random.zipf(1.2, lengths.sum()) % _WORDS
    ranks -= ranks % 2 * np.repeat(labels, lengths) * (random.random(len(ranks)) < 0.5)
    texts = (" ".join(each).capitalize() for each in np.split(words[ranks], lengths.cumsum()[:-1]))
    rows = (f"{('ham', 'spam')[label]}\t{text}.\n" for label, text in zip(labels, texts, strict=True))
    path.write_text("kind\ttext\n" + "".join(rows))


def text(sizes=(2_000, 20_000)):
    """Print the seconds to read, fit a vocabulary, train for ten epochs and save, imports aside."""
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        for size in sizes:
            write_messages(path := Path(folder, "messages.tsv"), size)
            rows[f"{size:,} messages"] = {
                "ours": measure("text.ours", str(path)).cold,
                "fit": measure("text.keras_fit", str(path), 1).cold,
                "fit, 32 steps an execution": measure("text.keras_fit", str(path), 32).cold,
            }
    table("text to a saved classifier, s", rows)
    verdict("against fit, worst case", min(row["fit"] / row["ours"] for row in rows.values()), least=3)
