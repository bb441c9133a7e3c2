"""What `tokenize` learns and does."""

from __future__ import annotations

import functools
import os
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from batchflow_lite.data.schedule import read_count
from batchflow_lite.errors import FileFormatError, ItemError, check_names, import_extra
from batchflow_lite.rows import as_objects
from batchflow_lite.tables.transforms import Function
from batchflow_lite.tables.values import is_missing
from batchflow_lite.text.subwords import PREFIX, learn_subwords, most_frequent

#: The first ids of a vocabulary that is learnt. No text can spell them, since a bracket is a token of its own.
PAD, UNKNOWN = RESERVED = "[PAD]", "[UNK]"
#: The names that pretrained tokenizers give their padding token.
_PAD_TOKENS = (PAD, "<pad>", "<PAD>", "<|pad|>", "<|padding|>")
#: Chinese characters and hiragana. They are written without spaces, so each counts as a word.
_UNSPACED = "\u3040-\u309f\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U000323af"


@dataclass(frozen=True)
class Tokenization:
    """A fitted `tokenize`."""

    #: The content of a `tokenizer.json`.
    json: str
    pad_id: int | None
    #: The ids of a text with no tokens.
    empty: tuple[int, ...] = ()

    @classmethod
    def from_pretrained(cls, source: str | os.PathLike[str]) -> Tokenization:
        """From a `tokenizer.json`, its folder, or the name of a model on the Hugging Face Hub."""
        library, path = import_extra("tokenizers", "text"), Path(source).expanduser()
        try:
            if isinstance(source, str) and not path.exists() and path.suffix != ".json":
                tokenizer = library.Tokenizer.from_pretrained(source)
            else:
                tokenizer = library.Tokenizer.from_file(path / "tokenizer.json" if path.is_dir() else path)
            padding, tokenizer.padding, tokenizer.truncation = tokenizer.padding, None, None
            compiled = _compile(json := tokenizer.to_str())
        except ValueError as error:
            raise FileFormatError(f"Cannot read {os.fspath(source)!r} as a tokenizer: {error}") from error
        named = (number for number in map(compiled.token_to_id, _PAD_TOKENS) if number is not None)
        return cls(json, next(named, None) if padding is None else padding.pad_id)

    def special_ids(self) -> tuple[list[int], list[int]]:
        """The ids that it adds before and after every text, such as those of `[CLS]` and `[SEP]`."""
        tokenizer = _compile(self.json)
        last_token = tokenizer.id_to_token(max(tokenizer.get_vocab().values()))
        added, ids = (list(each.ids) for each in tokenizer.encode_batch(["", f"a 0 {last_token}"]))
        count = next((n for n, each in enumerate(added) if ids[n] != each), len(added))
        return added[:count], added[count:]

    def forward(self, name: str) -> Function:
        tokenizer, empty = _compile(self.json), self.empty

        def tokenize(values: np.ndarray) -> np.ndarray:
            texts = as_texts(values, name)
            return as_objects([np.array(each.ids or empty, np.int32) for each in tokenizer.encode_batch(texts)])

        return tokenize

    def backward(self, name: str) -> Function:
        tokenizer = _compile(self.json)

        def decode(item: Any) -> str:
            ids = np.asarray(item)
            ids = ids.argmax(-1) if ids.ndim == 2 else ids
            if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
                raise ValueError(f"Expected a sequence of ids, or of scores for each id, for each item of {name!r}.")
            return str(tokenizer.decode(ids[ids != self.pad_id].tolist()))

        return lambda values: as_objects(list(map(decode, values)))

    def statistics(self) -> dict[str, Any]:
        tokenizer = _compile(self.json)
        size = max(tokenizer.get_vocab().values()) + 1
        return {"vocabulary": list(map(tokenizer.id_to_token, range(size)))}


class TokenizationLearner:
    """Counts words or characters batch by batch, and keeps no text."""

    def __init__(self, name: str, method: str, vocabulary_size: int, min_count: int, lowercase: bool) -> None:
        check_names("method", [method], ("word", "character", "subword"))
        for option, value, least in (
            ("vocabulary_size", vocabulary_size, len(RESERVED) + 1),
            ("min_count", min_count, 1),
        ):
            read_count({option: value}, option, least)
        self._library = import_extra("tokenizers", "text")
        self._name, self._method, self._lowercase = name, method, lowercase
        self._limits = vocabulary_size - len(RESERVED), min_count
        #: Characters, or the runs of them between spaces.
        self._counts = Counter[str]()

    def add(self, values: np.ndarray) -> None:
        texts = (unicodedata.normalize("NFKC", each) for each in as_texts(values, self._name))
        text = ("" if self._method == "character" else " ").join(texts)
        if self._lowercase:  # as `tokenizers` does it, with no other form for a sigma that ends a word
            text = text.replace("\N{GREEK CAPITAL LETTER SIGMA}", "\N{GREEK SMALL LETTER SIGMA}").lower()
        self._counts.update(text if self._method == "character" else text.split())

    def result(self) -> Tokenization:
        if not self._counts:
            raise ValueError(f"The column {self._name!r} has no text to learn from.")
        library, method = self._library, self._method
        counts = self._counts if method == "character" else _count_words(self._counts)
        tokens, merges = (
            learn_subwords(counts, *self._limits) if method == "subword" else (most_frequent(counts, *self._limits), [])
        )
        vocabulary = {token: number for number, token in enumerate((*RESERVED, *tokens))}
        if method == "word":
            tokenizer = library.Tokenizer(library.models.WordLevel(vocabulary, UNKNOWN))
        elif method == "subword":
            model = library.models.BPE(vocabulary, merges, unk_token=UNKNOWN, continuing_subword_prefix=PREFIX)
            tokenizer = library.Tokenizer(model)
            tokenizer.decoder = library.decoders.WordPiece(PREFIX, cleanup=False)
        else:
            tokenizer = library.Tokenizer(library.models.BPE(vocabulary, [], unk_token=UNKNOWN))
            tokenizer.decoder = library.decoders.Fuse()
        normalizers = library.normalizers
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), *[normalizers.Lowercase()] * self._lowercase])
        if method != "character":
            pattern = _word_pattern(rf"[\p{{L}}\p{{M}}\p{{N}}&&[^{_UNSPACED}]]", r"\p{M}")
            tokenizer.pre_tokenizer = library.pre_tokenizers.Split(library.Regex(pattern), "removed", invert=True)
        # A row of nothing but padding would make masked pooling divide by zero.
        return Tokenization(tokenizer.to_str(), vocabulary[PAD], (vocabulary[UNKNOWN],))


def as_texts(values: np.ndarray, name: str) -> list[str]:
    """A column as strings, with an empty one for a missing value."""
    if values.size != len(values):
        raise ValueError(f"Expected one text for each item in {name!r}, found the shape {values.shape}.")
    texts: list[Any] = values.ravel().tolist()
    try:
        "".join(texts).encode()
    except (TypeError, UnicodeEncodeError):
        return [_as_text(each, name, row) for row, each in enumerate(texts)]
    return texts


def _as_text(value: Any, name: str, row: int) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, str):  # it may hold half of a surrogate pair, as JSON that was cut short does
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if is_missing(value):
        return ""
    if not isinstance(value, int | float | np.number):
        raise ItemError(f"has {value!r:.50} in the column {name!r}, which is not text.", row)
    return str(value).removesuffix(".0")


def _word_pattern(letter: str, marks: str) -> str:
    """A word, a flag, or any other character with the marks and joiners that make it one emoji."""
    symbol = f"\\S[{marks}\U0001f3fb-\U0001f3ff]*"
    return f"{letter}+(?:['\u2019]{letter}+)*|[\U0001f1e6-\U0001f1ff]{{2}}|{symbol}(?:\u200d{symbol})*"


def _count_words(runs: Counter[str]) -> Counter[str]:
    """The words that the tokenizer will find. Python's patterns have no Unicode categories, so they are spelt out."""
    kinds = {each: unicodedata.category(each)[0] for each in set("".join(runs))}
    letters = re.sub(f"[{_UNSPACED}]", "", "".join(each for each, kind in kinds.items() if kind in "LMN"))
    marks = "".join(each for each, kind in kinds.items() if kind == "M")
    find, words = re.compile(_word_pattern(f"[a-z{letters}]", marks)).findall, Counter[str]()
    for run, count in runs.items():
        for word in find(run):
            words[word] += count
    return words


@functools.lru_cache(maxsize=8)
def _compile(json: str) -> Any:
    return import_extra("tokenizers", "text").Tokenizer.from_str(json).compile()
