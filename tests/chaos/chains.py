"""Chains whose shapes and bytes follow from their names, so that any process can check a read."""

from typing import NamedTuple

from blake3 import blake3

from kvcached import Scope

LAYERS = 4
SHARED_MODEL, SHARED_CHAINS = "shared", 60
# Odd and far apart, so that the arena fragments and blocks are slid over themselves.
_SIZES = [600, 4096, 4096, 12_004, 12_004, 65_536, 65_536, 150_000, 600_000]
_LONGEST = 6


class Chain(NamedTuple):
    scope: Scope
    digests: list

    @classmethod
    def named(cls, model, number):
        scope = Scope(model=model, dtype="float16", block_size=1)
        return cls(scope, scope.digests([number] * (1 + number % _LONGEST)))

    def blocks(self):
        return [content(digest) for digest in self.digests]


def size_of(digest):
    return _SIZES[digest[0] % len(_SIZES)]


def content(digest, layer=None):
    if layer is None:
        return blake3(digest).digest(size_of(digest))
    size = size_of(digest) // LAYERS
    return blake3(digest).digest(size, seek=layer * size)
