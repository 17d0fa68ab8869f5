"""The blocks that the machine puts: for each model, a forest of chains that fork."""

import random
from functools import cache

import attrs

from kvcached.abc import Address
from kvcached.address import Scope

MODELS = ("first", "second")
_TENANTS = ("a", "b", "c", "a")
CHAINS_PER_MODEL = 8
CHAIN_BLOCKS = 6
LAYERS = 2
_SIZES = (2, 4096, 4096, 5000, 8192, 12290, 20000)


@attrs.frozen(eq=False)
class Block:
    name: str
    scope: Scope
    address: Address
    size: int
    parent: "Block | None"

    def __repr__(self) -> str:
        return self.name

    @property
    def tenant(self) -> str:
        return self.scope.fields["tenant"]

    @cache  # noqa: B019 (the blocks live for ever anyway)
    def payload(self, clears: int) -> bytes:
        """Other bytes after each `clear`, so that a block which returns gives itself away."""
        return bytes([clears % 256]) + random.Random(self.name).randbytes(self.size - 1)

    def lineage(self) -> list["Block"]:
        """This block, then its ancestors."""
        return [self, *self.parent.lineage()] if self.parent else [self]


BY_ADDRESS: dict[Address, Block] = {}


def _chain(model: str, number: int) -> list[Block]:
    scope = Scope(model=model, dtype="uint8", block_size=1)
    owned = Scope(model=model, dtype="uint8", block_size=1, tenant=_TENANTS[number // 2])
    tokens = [number // 2] * 2 + [number] * (CHAIN_BLOCKS - 2)  # pairs of chains share a prefix
    chain: list[Block] = []
    for depth, digest in enumerate(scope.digests(tokens)):
        name = f"{model}/{''.join(map(str, tokens[: depth + 1]))}"
        size = _SIZES[digest[0] % len(_SIZES)]
        block = Block(name, owned, Address(digest), size, chain[-1] if chain else None)
        chain.append(BY_ADDRESS.setdefault(block.address, block))
    return chain


CHAINS = [_chain(model, number) for number in range(CHAINS_PER_MODEL) for model in MODELS]
