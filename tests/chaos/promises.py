"""What one daemon has acknowledged, by the journals of its clients."""

from collections import defaultdict

from tests.chaos.chains import Chain


class Promises:
    def __init__(self):
        self._committed, self._flushed = defaultdict(set), defaultdict(set)
        self._clearing = {}
        self.cleared = set()
        """The digests that must never be served again."""

    @property
    def committed(self):
        return set().union(*self._committed.values())

    @property
    def flushed(self):
        return set().union(*self._flushed.values())

    def hear(self, kind, model, number=0, held=0, positions=()):
        if kind == "committed":
            self._committed[model].update(Chain.named(model, number).digests[:held])
        elif kind == "flushed":
            digests = Chain.named(model, number).digests
            self._flushed[model].update(digests[position] for position in positions)
        elif kind == "clearing":
            # Until the daemon answers, either outcome is right.
            self._flushed.pop(model, None)
            self._clearing[model] = self._committed.pop(model, set())
        else:
            self.cleared |= self._clearing.pop(model)

    def clear_all(self):
        """The whole node was cleared while its clients rested."""
        self.cleared = self.committed
        self._committed.clear()
        self._flushed.clear()
