"""Turning the digests of a request into addresses."""

from itertools import repeat

from kvcached.address import Address


def addresses_at(digests: list[bytes], layer: int) -> list[Address]:
    """Each digest's address at one layer, made without running Python for each."""
    return list(map(tuple.__new__, repeat(Address), zip(digests, repeat(layer))))


class LongRead:
    """A client's latest read, which names its remaining blocks again for each piece.

    Their addresses are made only once. It holds those of one request at most.
    """

    def __init__(self) -> None:
        self._digests: list[bytes] = []
        self._addresses: list[Address] = []

    def addresses(self, digests: list[bytes], layer: int) -> list[Address]:
        """The same as `addresses_at`."""
        known: list[Address] = []
        if digests and digests[0] in self._digests and self._addresses[0].layer == layer:
            start = self._digests.index(digests[0])
            if digests[: len(self._digests) - start] == self._digests[start:]:
                known = self._addresses[start:]
        self._digests, self._addresses = digests, known + addresses_at(digests[len(known) :], layer)
        return self._addresses

    def end(self) -> None:
        self._digests, self._addresses = [], []
