"""Learning subwords by byte-pair encoding. `tokenizers` applies merges, but has nothing that learns them."""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

#: Marks a piece that continues a word.
PREFIX = "##"
#: A longer word is learnt from in parts, since each merge goes through the whole of every word that it touches.
MAX_WORD_LENGTH = 64
Pair = tuple[str, str]


def learn_subwords(words: Mapping[str, int], size: int, min_count: int) -> tuple[list[str], list[Pair]]:
    """Up to `size` pieces, which begin with the single characters, and the merges that make the others."""
    pieces, counts = [], []
    for word, count in words.items():
        characters = [word[0], *(PREFIX + each for each in word[1:])]
        for start in range(0, len(word), MAX_WORD_LENGTH):
            pieces.append(characters[start : start + MAX_WORD_LENGTH])
            counts.append(count)
    alphabet = Counter[str]()
    for characters, count in zip(pieces, counts, strict=True):
        for each in characters:
            alphabet[each] += count
    tokens, merges = dict.fromkeys(most_frequent(alphabet, size, min_count)), []
    candidates = _merges(pieces, counts, min_count)
    while len(tokens) < size and (pair := next(candidates, None)):
        merges.append(pair)
        tokens[_joined(pair)] = None
    return list(tokens), merges


def most_frequent(counts: Mapping[str, int], size: int, min_count: int) -> list[str]:
    """Ties go by spelling, so that the order of the items does not matter."""
    return [token for _, token in sorted((-n, token) for token, n in counts.items() if n >= min_count)[:size]]


def _merges(words: list[list[str]], counts: list[int], min_count: int) -> Iterator[Pair]:
    """Join the most frequent pair of neighbours in `words`, again and again."""
    frequency, holders = defaultdict[Pair, int](int), defaultdict[Pair, set[int]](set)
    for number, word in enumerate(words):
        for pair in itertools.pairwise(word):
            frequency[pair] += counts[number]
            holders[pair].add(number)
    queue = sorted((-count, pair) for pair, count in frequency.items())
    while queue and -queue[0][0] >= min_count:
        count, best = heapq.heappop(queue)
        if -count != frequency[best]:  # a later entry has its present count
            continue
        yield best
        changes = defaultdict[Pair, int](int)
        for number in holders.pop(best):
            for pair in itertools.pairwise(words[number]):
                changes[pair] -= counts[number]
            words[number] = _merged(words[number], best)
            for pair in itertools.pairwise(words[number]):
                changes[pair] += counts[number]
                holders[pair].add(number)
        for pair, change in changes.items():
            frequency[pair] += change
            if change and frequency[pair]:
                heapq.heappush(queue, (-frequency[pair], pair))


def _merged(word: list[str], pair: Pair) -> list[str]:
    merged: list[str] = []
    for piece in word:
        if piece == pair[1] and merged and merged[-1] == pair[0]:
            merged[-1] = _joined(pair)
        else:
            merged.append(piece)
    return merged


def _joined(pair: Pair) -> str:
    return pair[0] + pair[1].removeprefix(PREFIX)
