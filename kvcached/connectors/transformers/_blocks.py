"""Moves a cache's tensors to and from the daemon, as one chain of blocks for each group."""

import time
from collections.abc import Sequence
from functools import partial

import torch

from kvcached import Client
from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.pages import Pages
from kvcached.connectors._shared.windows import Window, longest_restorable
from kvcached.connectors.transformers._cache import RestoredCache, empty
from kvcached.connectors.transformers._layers import STATE
from kvcached.connectors.transformers._model import Description

# A window can go between its lookup and its load. A shorter prefix is then tried.
_LOAD_ATTEMPTS = 3


class Lookup:
    """How much of a batch's prompts is stored. The last token is always left to compute."""

    def __init__(
        self, link: Link, description: Description, prompt: torch.Tensor, rate: float | None
    ) -> None:
        self.description = description
        self.chains = [[scope.digests(row[:-1]) for row in prompt] for scope in description.scopes]
        """The digests by group, row and block."""
        self._link, self._prompt, self._began = link, prompt, time.monotonic()
        self.blocks = len(self.chains[0][0])
        self.full_blocks = self.blocks
        """How many of them the full-attention layers have."""
        if description.has_full_attention:
            self.full_blocks = link.call(partial(_match, self.chains[0], rate), 0)
        self.matched_blocks = self.restorable(self.full_blocks)
        if rate and self.matched_blocks and not description.has_full_attention:
            self.matched_blocks *= link.call(partial(self._pays_to_load, rate), False)

    def restorable(self, most: int) -> int:
        """The longest prefix, of at most so many blocks, whose windows and states are stored."""

        def search(client: Client) -> int:
            windows = [
                Window(partial(self.first_block, number), partial(self._held, client, number))
                for number in self.description.trailing
            ]
            return longest_restorable(most, windows)

        return self._link.call(search, 0)

    def first_block(self, number: int, end: int) -> int:
        return self.description.groups[number].first_block(end, self.description.block_size)

    def needed(self, number: int, row: int, end: int) -> list[bytes]:
        return self.chains[number][row][self.first_block(number, end) : end]

    def prefetch(self) -> None:
        """Have the daemon bring the match into RAM, while the caller does something else."""
        for number, chains in enumerate(self.chains if self.matched_blocks else ()):
            for row in range(len(chains)):
                digests = self.needed(number, row, self.matched_blocks)
                self._link.call(partial(Client.prefetch, digests=digests), None)

    def report(self, loaded_blocks: int, rate: float | None) -> None:
        """Tell the daemon what became of each row, for its figures and its records of misses."""
        description, size = self.description, self.description.block_size
        is_away = not self._link.up and loaded_blocks < self.blocks
        trailing = description.trailing if self.matched_blocks < self.full_blocks else ()
        for row, tokens in enumerate(self._prompt):
            self._link.client.report_request(
                "",
                [(description.scopes[0], self.chains[0][row])],
                tokens=len(tokens),
                matched_tokens=self.matched_blocks * size,
                loaded_tokens=loaded_blocks * size,
                looked_up_at=self._began,
                prefill_tokens_per_sec=rate,
                token_ids=tokens,
                missing=[self.chains[number][row][self.full_blocks - 1] for number in trailing],
                reason="daemon_away" if is_away else None,
            )

    def _pays_to_load(self, rate: float, client: Client) -> bool:
        """The few blocks of a window spare the computing of the whole prefix."""
        end = self.matched_blocks
        digests = self.needed(0, 0, end)
        return not digests or _match([digests], rate * len(digests) / end, client) == len(digests)

    def _held(self, client: Client, number: int, first: int, end: int) -> int:
        return _match([chain[first:end][::-1] for chain in self.chains[number]], None, client)


class Blocks:
    """Loads and saves the caches of one link."""

    def __init__(self, link: Link, pack: bool) -> None:
        self._link = link
        self._pack = pack

    def self_test(self, description: Description) -> None:
        blocks, size = 3, description.block_size
        for group in description.groups:
            if group.kind == STATE:
                tensors = [empty(part, (blocks, *part.shape)) for part in group.parts]
            else:
                shapes = [(part.shape[0], blocks * size, part.shape[1]) for part in group.parts]
                tensors = [_paged(tensor, size) for tensor in map(empty, group.parts, shapes)]
            transfer.self_test(self._pages_of(tensors), range(blocks))

    def load(self, cache: RestoredCache, lookup: Lookup) -> None:
        """Fill an empty cache with as much of the match as can still be read."""
        description, end, loaded = cache.description, lookup.matched_blocks, {}
        if end and description.has_full_attention:
            loaded[0] = cache.allocate(0, end)
            if (count := self._load(lookup, 0, loaded[0], end)) < end:
                end = lookup.restorable(count)
        for _ in range(_LOAD_ATTEMPTS):
            if not end:
                return
            for number in description.trailing:
                loaded[number] = cache.allocate(number, end)
                if self._load(lookup, number, loaded[number], end) < end:
                    end = lookup.restorable(end - 1)
                    break
            else:
                return cache.adopt(loaded, end)

    def save(self, cache: RestoredCache, row: int, tokens: torch.Tensor) -> int:
        """Returns how many blocks longer the stored prefix of this row is than the restored one."""
        description, first = cache.description, cache.restored_blocks
        chains = [scope.digests(tokens) for scope in description.scopes]
        end = len(chains[0])
        if description.has_full_attention:
            tensors = [part.of(cache.layers) for part in description.groups[0].parts]
            parent = chains[0][first - 1] if first else None
            end = first + self._save(
                description, 0, tensors, row, chains[0][first:], range(first, end), parent
            )
        if not description.trailing:
            return end - first
        last = end
        if description.has_states:
            last = max((at for _, at in cache.checkpoints if at <= end), default=0)
        ends = sorted(at for at in {*cache.wanted, last} if first < at <= end)
        saved = [at for at in ends if self._save_checkpoint(cache, row, chains, at)]
        return max(saved, default=first) - first

    def _save_checkpoint(
        self, cache: RestoredCache, row: int, chains: Sequence[list[bytes]], end: int
    ) -> bool:
        description, found = cache.description, {}
        for number in description.trailing:
            kept = cache.checkpoint(number, end)
            if kept is None or len(kept.tensors) < len(description.groups[number].parts):
                return False
            found[number] = kept
        # Newest first, so that eviction takes a window from its far end and before its prefix.
        parent = chains[0][end - 1] if description.has_full_attention else None
        for number, kept in found.items():
            group = description.groups[number]
            digests = chains[number][group.first_block(end, description.block_size) : end][::-1]
            tensors, pages = [kept.tensors[part] for part in group.parts], range(len(digests))[::-1]
            if digests and len(digests) > self._save(
                description, number, tensors, int(kept.rows[row]), digests, pages, parent
            ):
                return False
        return True

    def _load(self, lookup: Lookup, number: int, tensors: list[torch.Tensor], end: int) -> int:
        """Returns the position of the first block that some row lacks."""
        first = lookup.first_block(number, end)
        for row, chain in enumerate(lookup.chains[number]):
            if first < end:
                memory = self._pages(lookup.description, number, tensors, row)
                end = first + transfer.load(
                    self._link, memory, chain[first:end], range(end - first), fence=memory.fence()
                )
        return end

    def _save(
        self,
        description: Description,
        number: int,
        tensors: list[torch.Tensor],
        row: int,
        digests: list[bytes],
        pages: Sequence[int],
        parent: bytes | None,
    ) -> int:
        memory = self._pages(description, number, tensors, row)
        return transfer.save(
            self._link,
            memory,
            description.scopes[number],
            digests,
            pages,
            parent=parent,
            layers=1 if number in description.trailing else description.layers,
            fence=memory.fence(),
        )

    def _pages(
        self, description: Description, number: int, tensors: list[torch.Tensor], row: int
    ) -> Pages:
        if description.groups[number].kind == STATE:
            return self._pages_of([tensor[row : row + 1] for tensor in tensors])
        return self._pages_of([_paged(tensor[row], description.block_size) for tensor in tensors])

    def _pages_of(self, tensors: list[torch.Tensor]) -> Pages:
        return transfer.pages_of(tensors, pack=self._pack)


def _match(chains: Sequence[list[bytes]], rate: float | None, client: Client) -> int:
    return min(client.match(chain, prefill_tokens_per_sec=rate) for chain in chains)


def _paged(tensor: torch.Tensor, block_size: int) -> torch.Tensor:
    """(head, token, dim) as (block, head, token, dim), without the tokens of a last part block."""
    blocks = tensor.shape[1] // block_size
    return tensor[:, : blocks * block_size].unflatten(1, (blocks, block_size)).transpose(0, 1)
