"""Guesses how a text goes on, from where its last few tokens have occurred before."""

SIZES = (4, 2)  # the longer match is the better guide


class NgramIndex:
    """Follows one growing list of tokens. Each token is indexed once, and nothing is scanned."""

    def __init__(self) -> None:
        # By hash, since numbers are no work for the collector and a collision costs one guess.
        self._ends: dict[int, int] = {}  # where each n-gram last ended
        self._indexed = 0
        self._distance = 0  # back to the passage that is being repeated

    def extend(self, tokens: list[int], most: int) -> None:
        """Index up to `most` more tokens. The last is left out, or it would match itself."""
        stop = min(self._indexed + most, len(tokens) - 1)
        for size in SIZES:
            ends = range(max(self._indexed + 1, size), stop + 1)
            if ends:
                columns = [
                    tokens[ends.start - back : stop + 1 - back] for back in range(size, 0, -1)
                ]
                self._ends.update(zip(map(hash, zip(*columns, strict=True)), ends, strict=True))
        self._indexed = stop

    def guess(self, tokens: list[int], count: int) -> list[int]:
        """The next `count` tokens, or none."""
        size, distance = SIZES[0], self._distance
        if not distance or tokens[-size:] != tokens[-size - distance : -distance]:
            distance = self._distance = self._find(tokens)
        if not distance:
            return []
        source = len(tokens) - distance
        return [tokens[source + ahead % distance] for ahead in range(count)]  # a loop goes round

    def _find(self, tokens: list[int]) -> int:
        for size in SIZES:
            if end := self._ends.get(hash(tuple(tokens[-size:]))):
                return len(tokens) - end
        return 0
