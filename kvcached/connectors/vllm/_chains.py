"""One request's digests."""

import struct
from collections.abc import Sequence
from typing import Any

from kvcached import Scope
from kvcached.connectors.vllm._groups import Kind
from kvcached.connectors.vllm._media import Item
from kvcached.connectors.vllm._messages import Stream
from kvcached.connectors.vllm._streams import Streams


class Chains:
    """Hashes on demand, for one thread at a time. `token_ids` is only ever appended to.

    Full attention has a chain of tokens in each scope. Few of the other groups' blocks are stored,
    so their digests are keyed by one chain that all scopes with their block size share.
    """

    def __init__(
        self,
        streams: Streams,
        fields: dict[str, Any],
        token_ids: Sequence[int],
        media: Sequence[Item],
    ) -> None:
        self._streams = streams
        self._fields = fields
        self._token_ids = token_ids
        self._scopes: dict[Stream | int, Scope] = {}
        self._chains: dict[Stream | int, list[bytes]] = {}
        self.limit: int | None = None
        """The first token whose KV depends on an image or a sound that cannot be identified."""
        self._media: list[tuple[int, bytes]] = []
        for offset, name in media:
            first_affected = max(0, offset - streams.lookahead)
            if name is None:
                self.limit = first_affected
                break
            self._media.append((first_affected, name))

    def scope(self, stream: Stream) -> Scope:
        if stream not in self._scopes:
            self._scopes[stream] = Scope(**self._fields, **self._streams.fields[stream])
        return self._scopes[stream]

    def identified(self, tokens: int) -> int:
        """The longest aligned prefix that has digests, if the first `tokens` are known."""
        tokens -= self._streams.lookahead
        return self._streams.aligned(tokens if self.limit is None else min(tokens, self.limit))

    def digests(self, stream: Stream, blocks: range) -> list[bytes]:
        """The blocks must lie within `identified`, and may be in any order or have gaps."""
        if not blocks:
            return []
        group, scope = self._streams.group(stream), self.scope(stream)
        count = max(blocks[0], blocks[-1]) + 1
        span = slice(blocks.start, None if blocks.stop < 0 else blocks.stop, blocks.step)
        if group.kind is Kind.FULL:
            return self._chain(stream, scope, count)[span]
        return list(map(scope.key_digest, self._shared_chain(group.block_size, count)[span]))

    def name(self, tokens: int) -> bytes:
        """Names an identified prefix, the same with any number of ranks."""
        size = self._streams.alignment
        return self._shared_chain(size, tokens // size)[tokens // size - 1]

    def _shared_chain(self, block_size: int, blocks: int) -> list[bytes]:
        if block_size not in self._scopes:
            self._scopes[block_size] = Scope(**self._fields, block_size=block_size)
        return self._chain(block_size, self._scopes[block_size], blocks)

    def _chain(self, key: Stream | int, scope: Scope, blocks: int) -> list[bytes]:
        chain, size = self._chains.setdefault(key, []), scope.block_size
        if (first := len(chain)) < blocks:
            tokens = self._token_ids[first * size : blocks * size]
            parent = chain[-1] if chain else None
            chain += scope.digests(tokens, self._extras(size, first, blocks), parent=parent)
        return chain

    def _extras(self, size: int, first: int, last: int) -> dict[int, bytes]:
        """What the blocks' KV depends on beside their tokens, by their distance from `first`."""
        extras: dict[int, bytes] = {}
        if ahead := self._streams.lookahead:
            pack, tokens = struct.Struct(f"<{ahead}I").pack, self._token_ids
            ends = range((first + 1) * size, last * size + 1, size)
            extras = {at: pack(*tokens[end : end + ahead]) for at, end in enumerate(ends)}
        for offset, name in self._media:
            # The chain carries this on to the item's later blocks.
            if 0 <= (at := offset // size - first) < last - first:
                extras[at] = extras.get(at, b"") + name
        return extras
