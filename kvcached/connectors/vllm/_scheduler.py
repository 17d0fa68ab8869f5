"""The scheduler's half: decides what each step loads and saves. It never waits for the daemon."""

import logging
import secrets
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any

from kvcached import Client, Scope, Tier
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.prefill import PrefillRate
from kvcached.connectors._shared.settings import SchedulerSettings
from kvcached.connectors.vllm._lookup import Found, Lookups
from kvcached.connectors.vllm._messages import Load, RankLayout, Save, Step
from kvcached.connectors.vllm._residency import Residency
from kvcached.connectors.vllm._scope import Chains, engine_fields, hashes_media

logger = logging.getLogger(__name__)

# Long enough to let a lookup in shared memory finish, which saves the request a whole step.
_YIELD_SECONDS = 0.002
# A request that stays in the queue is looked up again, as others may have saved its prefix.
_FRESH_SECONDS = 0.25


@dataclass
class _Tracked:
    request: Any
    lookup: Future[Found] | None
    looked_up_at: float = field(default_factory=time.monotonic)
    found: Found | None = None
    load_from: int = 0
    has_loaded: bool = False
    saved: int = 0
    """Leading blocks that the daemon has, or has been offered."""
    reported: int = 0
    prefill: tuple[int, float] | None = None
    """How many tokens were left to compute, and when that began."""

    def collect(self) -> None:
        if self.lookup is not None and self.lookup.done():
            (chains, tiers), self.lookup = self.lookup.result(), None
            # An earlier lookup has had its blocks brought into RAM. Count where they came from.
            earlier = self.found.tiers[: len(tiers)] if self.found else ()
            self.found = Found(chains, [*earlier, *tiers[len(earlier) :]])
            self.saved = len(tiers)


class SchedulerHalf:
    def __init__(self, config: Any, block_size: int, settings: SchedulerSettings) -> None:
        self.manager: Any = None
        self._block_size = block_size
        self._fields = engine_fields(config, settings.revision)
        self._fields["block_size"] = block_size
        self._engine_caches = config.cache_config.enable_prefix_caching
        self._may_load = config.kv_transfer_config.is_kv_consumer
        self._may_save = config.kv_transfer_config.is_kv_producer
        self._link = Link(settings.uds, settings.timeout)
        self._rate = PrefillRate(settings.skip_slow_loads)
        self._residency = Residency(self._link)
        self._lookups = Lookups(self._link, self._residency, self._rate, hashes_media(config))
        self._tracked: dict[str, _Tracked] = {}
        self._step = Step()
        self._ranks: list[RankLayout] = []

    @property
    def scopes(self) -> dict[int, Scope]:
        """For each rank, the scope of a request with no adapter and no salt."""
        return {rank: Scope(**fields) for rank, fields in self._lookups.rank_fields.items()}

    def meet(self, ranks: list[RankLayout]) -> None:
        self._ranks = ranks
        self._lookups.rank_fields = {each.rank: self._fields | each.fields for each in ranks}
        self._residency.block_bytes = ranks[0].block_bytes
        logger.info("kvcached's scope for rank 0 is %r", self.scopes[0])

    def admit(self, request: Any) -> None:
        self._tracked[request.request_id] = _Tracked(request, self._lookups.start(request))

    def match(self, request: Any, computed_tokens: int) -> int | None:
        """How many more tokens can be loaded, or None to be asked again."""
        tracked = self._tracked[request.request_id]
        # After a failed load vLLM asks again, and the same answer would fail for ever.
        if tracked.has_loaded:
            return 0
        if tracked.lookup is None or tracked.lookup.done():
            tracked.collect()
            if tracked.found is None or time.monotonic() - tracked.looked_up_at > _FRESH_SECONDS:
                tracked.lookup = self._lookups.start(request)
                tracked.looked_up_at = time.monotonic()
                wait([tracked.lookup], _YIELD_SECONDS)
        elif time.monotonic() - tracked.looked_up_at < _YIELD_SECONDS:
            wait([tracked.lookup], _YIELD_SECONDS)
        tracked.collect()
        if tracked.found is None:
            return None if time.monotonic() - tracked.looked_up_at < self._link.timeout else 0
        if not (self._may_load and self._link.up):
            return 0
        tracked.load_from = computed_tokens // self._block_size
        return max(0, len(tracked.found.tiers) * self._block_size - computed_tokens)

    def plan_load(self, request: Any, pages: list[int], tokens: int) -> None:
        tracked = self._tracked[request.request_id]
        assert tracked.found is not None and tracked.found.chains is not None
        first, last = tracked.load_from, tracked.load_from + -(-tokens // self._block_size)
        digests = tracked.found.chains.between(first, last)
        self._step.loads.append(Load(request.request_id, pages[first:last], digests))
        self._step.written.update(pages[first:])
        tracked.has_loaded = True

    def load_tiers(self, request: Any, tokens: int) -> list[Tier | None]:
        """Where each block of the planned load was when it was looked up."""
        tracked = self._tracked[request.request_id]
        assert tracked.found is not None
        return list(tracked.found.tiers[tracked.load_from :][: tokens // self._block_size])

    def plan_step(self, output: Any) -> Step:
        step, self._step = self._step, Step()
        for request_id in output.preempted_req_ids or ():
            if tracked := self._tracked.get(request_id):
                self._forget(tracked)
                tracked.has_loaded = False
        filled, saving = [], self._may_save and self._link.up
        for request_id, tokens in output.num_scheduled_tokens.items():
            tracked = self._tracked[request_id]
            request, blocks = tracked.request, self.manager.get_blocks(request_id).blocks[0]
            first_written = request.num_computed_tokens // self._block_size
            step.written.update(block.block_id for block in blocks[first_written:])
            self._time_prefill(tracked)
            tracked.collect()
            # What is computed again was missing from the daemon, whatever the lookup said.
            tracked.saved = min(tracked.saved, first_written)
            # Beyond `num_tokens` lie drafts, which may yet be rejected.
            full = min(request.num_computed_tokens + tokens, request.num_tokens) // self._block_size
            done = min(tracked.saved, tracked.reported) if saving else tracked.reported
            if full > done and (chains := self._chains(tracked)):
                chains.extend(request.all_token_ids, full)
                pages = [block.block_id for block in blocks[: min(full, chains.blocks)]]
                filled.append((tracked, chains, pages))
        self._residency.drop(step.written)
        self._residency.drop_forgotten(
            self.manager.block_pool,
            thorough=bool(output.preempted_req_ids) and not self._engine_caches,
        )
        for tracked, chains, pages in filled:
            first, tracked.reported = tracked.reported, len(pages)
            self._residency.add(pages[first:], chains.between(first, len(pages)).values())
            if saving and len(pages) > tracked.saved:
                step.saves.append(_save(chains, pages, tracked.saved))
                tracked.saved = len(pages)
        return step

    def finish(self, request: Any, pages: list[int]) -> None:
        if tracked := self._tracked.pop(request.request_id, None):
            if tracked.prefill is not None:
                self._time_prefill(tracked)
            self._forget(tracked)
        if not self._engine_caches:
            self._residency.drop(pages)

    def reset(self) -> bool:
        """vLLM asks for this when its weights have changed, and does not say to what."""
        self._fields["weights_update"] = secrets.token_hex(16)
        self.meet(self._ranks)
        for tracked in self._tracked.values():
            self._forget(tracked)
            if tracked.request.num_computed_tokens:
                tracked.found = Found()  # It goes on from KV that the earlier weights gave.
        self._residency.drop_forgotten(self.manager.block_pool, thorough=True)

        def clear(client: Client) -> None:
            client.clear(model=self._fields["model"])

        self._link.call(clear, None)
        return True

    def close(self) -> None:
        self._lookups.close()
        self._residency.close()
        self._link.close()

    def _chains(self, tracked: _Tracked) -> Chains | None:
        chains = tracked.found.chains if tracked.found else None
        known = chains and self._lookups.adapters.still_known(tracked.request.lora_request)
        return chains if known else None

    def _forget(self, tracked: _Tracked) -> None:
        if tracked.lookup is not None:
            tracked.lookup.cancel()
        tracked.lookup = tracked.found = tracked.prefill = None
        tracked.saved = tracked.reported = 0

    def _time_prefill(self, tracked: _Tracked) -> None:
        request = tracked.request
        if not request.num_output_tokens:
            remaining = request.num_tokens - request.num_computed_tokens
            tracked.prefill = tracked.prefill or (remaining, time.monotonic())
        elif tracked.prefill is not None:
            (tokens, began), tracked.prefill = tracked.prefill, None
            self._rate.observe(tokens, time.monotonic() - began)


def _save(chains: Chains, pages: list[int], first: int) -> Save:
    return Save(
        pages[first:],
        {rank: scope.pack() for rank, scope in chains.scopes.items()},
        chains.between(first, len(pages)),
        {rank: chain[first - 1] if first else None for rank, chain in chains.digests.items()},
    )
