"""Finds the longest prefix for which the daemon has what every group and rank needs."""

from collections.abc import Sequence
from typing import NamedTuple

from kvcached import Client, Tier
from kvcached.client.finding import find
from kvcached.connectors.vllm._chains import Chains
from kvcached.connectors.vllm._messages import Stream
from kvcached.connectors.vllm._streams import Streams

# The window or the state is usually at one of the last few lengths.
_FIRST_PROBES = 16


class Hit(NamedTuple):
    """A prefix that can be loaded. A shorter one needs other windows and states."""

    streams: Sequence[Stream] = ()
    """This engine's own, or those of an engine with another number of ranks."""
    tokens: int = 0
    shared_tokens: int = 0
    """How far full attention matches. An earlier request shared that much with this one."""
    missing: Sequence[bytes] = ()
    """Blocks of windows or states for want of which the hit is no longer."""


class Search:
    """One lookup. `rate` is the engine's prefill rate, if slow loads are to be left out."""

    def __init__(
        self, client: Client, streams: Streams, chains: Chains, rate: float | None
    ) -> None:
        self._client = client
        self._streams = streams
        self._chains = chains
        self._rate = rate

    def hit(self, streams: Sequence[Stream], reusable: int, most: int) -> Hit:
        """The longest hit of at most `most` tokens, in a prompt that could reuse `reusable`."""
        full, tails = self._streams.full(streams), self._streams.tails(streams)
        # A token's KV is one block of each stream, and they all load from the same daemon.
        shared, rate = reusable, self._rate and self._rate * len(full)
        for stream in full:
            chain = self._needed(stream, shared)
            blocks = self._client.match(chain, prefill_tokens_per_sec=rate)
            shared = self._streams.aligned(blocks * self._streams.group(stream).block_size)
        longest = self._streams.aligned(min(shared, most))
        tokens, missing = self._with_tails(tails, longest) if tails else (longest, [])
        return Hit(streams, tokens, shared if full else tokens, missing)

    def promising(self, beyond: int) -> list[list[Stream]]:
        """The other engines' streams that may have more than the first `beyond` tokens."""
        others = self._streams.others
        if not others or not self._streams.full(self._streams.own):
            return others
        # The first block needs next to no hashing, and usually settles it.
        for tokens in sorted({0, beyond}):
            block = tokens // self._streams.group(self._streams.own[0]).block_size
            digests = [self._chains.digests(each[0], range(block, block + 1))[0] for each in others]
            tiers = find(self._client, digests)
            others = [each for each, tier in zip(others, tiers, strict=True) if tier]
        return others

    def tiers(self, hit: Hit) -> list[Tier | None]:
        """Where the hit is, for each aligned stretch of its tokens."""
        if not hit.tokens:
            return []
        count, chain = (
            hit.tokens // self._streams.alignment,
            self._needed(hit.streams[0], hit.tokens),
        )
        if self._streams.full(hit.streams):
            return self._client.locate(chain[:: len(chain) // count])
        return (self._client.locate(chain[-1:]) or [Tier.RAM]) * count

    def prefetch(self, hit: Hit, after: int) -> None:
        """Have the daemon bring into RAM what a request that has `after` tokens would load."""
        if after < hit.tokens:
            for stream in hit.streams:
                group = self._streams.group(stream)
                blocks = group.needed(hit.tokens)
                blocks = range(max(blocks.start, after // group.block_size), blocks.stop)
                self._client.prefetch(self._chains.digests(stream, blocks[group.order]))

    def _needed(self, stream: Stream, tokens: int) -> list[bytes]:
        return self._chains.digests(stream, self._streams.group(stream).needed(tokens))

    def _with_tails(self, tails: Sequence[Stream], longest: int) -> tuple[int, list[bytes]]:
        """Let each stream shorten the hit, until none does."""
        tokens = self._last_end(tails[0], longest)
        missing = self._needed(tails[0], longest)[-1:] if tokens < longest else []
        while tokens:
            for stream in tails:
                digests = self._needed(stream, tokens)
                if (count := self._client.match(digests)) < len(digests):
                    break
            else:
                break
            # Every length between that block and this one needs the block too.
            group, missing = self._streams.group(stream), missing or [digests[count]]
            gap = group.needed(tokens)[count] * group.block_size
            tokens = self._last_end(stream, self._streams.aligned(gap))
        return tokens, missing

    def _last_end(self, stream: Stream, longest: int) -> int:
        """The greatest length up to `longest` whose last block is there, or which needs none."""
        group, alignment = self._streams.group(stream), self._streams.alignment
        lengths, stride = range(longest, 0, -alignment), alignment // group.block_size
        for part in (lengths[:_FIRST_PROBES], lengths[_FIRST_PROBES:]):
            last_blocks = range(part.start // group.block_size - 1, -1, -stride)[: len(part)]
            tiers = find(self._client, self._chains.digests(stream, last_blocks))
            for tokens, tier in zip(part, tiers, strict=True):
                if tier or not group.needed(tokens):
                    return tokens
        return 0
