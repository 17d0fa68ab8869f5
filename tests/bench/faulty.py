"""Contenders that answer wrongly, in ways that a careless check would miss."""

from bench.peers.contenders.plain_copy import PlainCopy


class FlipsOneBit(PlainCopy):
    def get(self, chain):
        copy = super().get(chain)

        def get():
            copy()
            if chain.count > 1:
                self.memory[chain.offsets[-1] + chain.size - 1] ^= 1

        return get


class StopsStoring(PlainCopy):
    """After one round it serves that round's blocks."""

    cleared = False

    def put(self, chain):
        return (lambda: None) if self.cleared else super().put(chain)

    def clear(self):
        self.cleared = True


class MissesSingles(PlainCopy):
    def get(self, chain):
        return (lambda: None) if chain.count == 1 else super().get(chain)
