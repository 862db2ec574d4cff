"""The runs of tokens that generation_config.json forbids. As in transformers, the prompt counts."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray


class Phrases:
    """A phrase's last token is banned wherever its others have just been written."""

    def __init__(self, phrases: Iterable[Sequence[int]]) -> None:
        self._last_by_start = defaultdict[tuple[int, ...], list[int]](list)
        for *start, last in phrases:
            self._last_by_start[tuple(start)].append(last)
        self.always_banned = self._last_by_start.pop((), [])
        self._lengths = set(map(len, self._last_by_start))
        self.longest_start = max(self._lengths, default=0)

    def banned_after(self, tokens: list[int]) -> list[int]:
        starts = (tuple(tokens[-length:]) for length in self._lengths)
        return [last for start in starts for last in self._last_by_start.get(start, ())]


class Bans:
    def __init__(self, phrases: Iterable[Sequence[int]], no_repeat_ngram_size: int) -> None:
        self._phrases, self._ngram_size = Phrases(phrases), no_repeat_ngram_size

    def banned_after(self, prompt: NDArray[np.int32], output: Sequence[int]) -> list[int]:
        tokens = np.concatenate([prompt, np.asarray(output, np.int32)])
        recent = tokens[max(len(tokens) - self._phrases.longest_start, 0) :].tolist()
        return self._phrases.banned_after(recent) + _repeating(tokens, self._ngram_size)


def _repeating(tokens: NDArray[np.int32], size: int) -> list[int]:
    """The next tokens that would complete an n-gram for the second time."""
    count = len(tokens) - size + 1  # of the n-grams so far
    if not size or count < 1:
        return []
    same_start = np.ones(count, bool)
    for offset, token in enumerate(tokens[count:]):
        same_start &= tokens[offset : offset + count] == token
    return list(np.unique(tokens[size - 1 :][same_start]).tolist())
