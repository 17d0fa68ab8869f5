"""One of SGLang's host pools as chains of blocks: one for each shard that this rank holds."""

import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kvcached import Client, Scope
from kvcached.client.finding import find
from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.identity import fingerprint
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.pages import Pages
from kvcached.connectors.sglang import _memory
from kvcached.connectors.sglang._sharding import sharding_of, writers

KV = "kv"
"""The name of the pool whose pages the others follow."""


class Owner(NamedTuple):
    """The scope's fields that differ between the chains of one engine."""

    salt: str = ""  # The daemon takes a scope without this field for one that hides its salts.
    cleared: str = ""


class Pool:
    """Self-tests when it is made, and raises `Unsupported`. Any thread may then use it."""

    def __init__(
        self, name: str, host: Any, link: Link, storage: Any, fields: Mapping[str, Any], pack: bool
    ) -> None:
        """`storage` is SGLang's `HiCacheStorageConfig`, and `fields` are those of every scope."""
        self.name, self.host, self._link = name, host, link
        self._memories: dict[int, Pages] = {}
        self._scopes: list[Scope] = []
        if not (tensors := _memory.tensors_of(host)):
            return
        _memory.check_complete(name, host, tensors)
        sharding = sharding_of(host, storage)
        self._writers, self._rank = writers(sharding, storage), storage.tp_rank
        own = sharding.of_rank(storage.tp_rank)
        parts = [tensors]
        if len(own) > 1:
            parts = [[each] for each in tensors[0].chunk(len(own), _memory.head_axis(host) or 0)]
        for shard, part in zip(own, parts, strict=True):
            self._memories[shard] = memory = transfer.pages_of(part, pack=pack)
            transfer.self_test(memory, [0, host.size // host.page_size - 1])

        shapes = [(*each.shape[1:], each.dtype) for each in parts[0]]
        size = "" if sharding.is_portable else f" tp{storage.tp_size}"
        fields = {
            **fields,
            "kv_dtype": f"{fields['kv_dtype']}/{host.dtype}",
            "layers": f"{getattr(host, 'start_layer', '')}-{getattr(host, 'end_layer', '')}",
            "layout": f"{type(host).__name__}/{host.layout}/{host.storage_format_tag}/"
            + fingerprint(shapes),
            "parallel": f"shards{sharding.shards}{size} "
            f"pp{storage.pp_size} cp{storage.attn_cp_size}",
        }
        if name != KV:
            fields["kind"] = name
        place = f"pp{storage.pp_rank} cp{storage.attn_cp_rank}"
        self._scopes = [
            Scope(**fields, rank=f"shard{shard} {place}") for shard in range(sharding.shards)
        ]

    @property
    def has_bytes(self) -> bool:
        return bool(self._memories)

    def scopes(self, owner: Owner) -> list[Scope]:
        """Those of every shard, other ranks' too."""
        return [_owned(scope, owner) for scope in self._scopes]

    def match(self, owner: Owner, keys: Sequence[str], rate: float | None = None) -> int:
        """How many leading pages are stored, and worth loading at this prefill rate."""

        def match(client: Client) -> int:
            count, together = len(keys), rate and rate * len(self._memories)
            for shard in self._memories:
                digests = self._digests(shard, owner, keys[:count])
                count, together = client.match(digests, prefill_tokens_per_sec=together), None
                if not count:
                    break
            return count

        return self._link.call(match, 0)

    def find(self, owner: Owner, keys: Sequence[str]) -> list[int]:
        """The positions of the pages that are stored. It counts as no use."""

        def narrow(client: Client) -> list[int]:
            held = list(range(len(keys)))
            for shard in self._memories:
                tiers = find(client, self._digests(shard, owner, [keys[at] for at in held]))
                held = [at for at, tier in zip(held, tiers, strict=True) if tier]
            return held

        return self._link.call(narrow, [])

    def pages(self, indices: torch.Tensor | None) -> list[int]:
        size = self.host.page_size
        return [] if indices is None else [slot // size for slot in indices[::size].tolist()]

    def load(self, owner: Owner, keys: Sequence[str], pages: Sequence[int]) -> int:
        """Returns how many leading pages are whole."""
        count = len(keys)
        for shard, memory in self._memories.items():
            digests = self._digests(shard, owner, keys[:count])
            count = transfer.load(self._link, memory, digests, pages[:count], fence=None)
        return count

    def saves(self, key: str) -> bool:
        """Whether pages up to `key` are this rank's turn, among those with the same bytes."""
        return self.has_bytes and (zlib.crc32(key.encode()) - self._rank) % self._writers == 0

    def save(
        self,
        owner: Owner,
        keys: Sequence[str],
        pages: Sequence[int],
        parent: tuple["Pool", str] | None,
    ) -> int:
        """Store pages as a chain that hangs from one of `parent`. Returns how many are held."""
        count = len(keys)
        for shard, memory in self._memories.items():
            count = transfer.save(
                self._link,
                memory,
                _owned(self._scopes[shard], owner),
                self._digests(shard, owner, keys[:count]),
                pages[:count],
                parent=parent and parent[0]._digest_beside(shard, owner, parent[1], self),
                layers=1,  # Most layouts interleave the layers, so a block is not divided by them.
                fence=None,
            )
        return count

    def _digest_beside(self, shard: int, owner: Owner, key: str, other: "Pool") -> bytes:
        """That of the page's shard which lies on the same rank as `shard` of the other pool."""
        ours = shard * len(self._scopes) // len(other._scopes)
        return _owned(self._scopes[ours], owner).key_digest(key)

    def _digests(self, shard: int, owner: Owner, keys: Sequence[str]) -> list[bytes]:
        return list(map(_owned(self._scopes[shard], owner).key_digest, keys))


@functools.lru_cache(4096)
def _owned(scope: Scope, owner: Owner) -> Scope:
    fields: dict[str, Any] = {**scope.fields, "salt": owner.salt}
    if owner.cleared:
        fields["cleared"] = owner.cleared
    return Scope(**fields)
