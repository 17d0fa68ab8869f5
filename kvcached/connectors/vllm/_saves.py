"""The scheduler's choice of the blocks to save, as steps fill them."""

from collections.abc import Sequence
from typing import Any

from kvcached.connectors._shared.link import Link
from kvcached.connectors.vllm import _internals
from kvcached.connectors.vllm._messages import Save, Step
from kvcached.connectors.vllm._provenance import Provenance
from kvcached.connectors.vllm._request import Tracked
from kvcached.connectors.vllm._residency import Residency


class Saves:
    """Offers each full block once, as soon as its tokens and its origin are known."""

    def __init__(
        self,
        config: Any,
        block_size: int,
        engine: _internals.Scheduler,
        link: Link,
        residency: Residency,
        provenance: Provenance,
    ) -> None:
        self.skipped_blocks = 0
        """Not offered, because the daemon was away."""
        self._may_save = config.kv_transfer_config.is_kv_producer
        self._block_size = block_size
        self._engine = engine
        self._link = link
        self._residency = residency
        self._provenance = provenance
        # These have a full page with no digest yet. With asynchronous scheduling, a step is planned
        # before the token that it computes has been sampled.
        self._behind: dict[Tracked, None] = {}

    def plan(self, step: Step, filling: Sequence[tuple[Tracked, int]]) -> None:
        """`filling` has the requests that may fill a page in this step, with their new tokens."""
        behind, self._behind = self._behind, {}
        for tracked in behind:
            step.saves_before += self._offer(tracked, tracked.request.num_computed_tokens)
        for tracked, tokens in filling:
            step.saves_after += self._offer(tracked, tracked.request.num_computed_tokens + tokens)

    def finish(self, step: Step, tracked: Tracked) -> None:
        """Add what is left of a request that has ended to the coming step."""
        request = tracked.request
        computed = min(request.num_computed_tokens, request.num_tokens - 1)
        step.saves_before += self._offer(tracked, computed)
        self._behind.pop(tracked, None)

    def _offer(self, tracked: Tracked, computed_tokens: int) -> list[Save]:
        request, run, size = tracked.request, tracked.run, self._block_size
        origin = run.origin
        if run.first_computed is None or origin is None or not self._provenance.trusts(origin):
            return []
        tracked.collect()
        found = tracked.found
        computed_tokens = min(computed_tokens, tracked.max_saved_tokens)
        # Beyond `num_tokens` lie drafts, which may yet be rejected, and tokens yet to be sampled.
        full = min(computed_tokens, request.num_tokens) // size
        if found is None or full < computed_tokens // size:
            self._behind[tracked] = None
        if found is None or found.chains is None or found.adapter != origin.adapter:
            return []
        if run.offered is None:
            # What is computed again was missing from the daemon, whatever the lookup said.
            run.offered = min(len(found.tiers), run.first_computed)
        chains, is_saving = found.chains, self._may_save and self._link.up
        chains.extend(request.all_token_ids, full)
        full = min(full, chains.blocks)
        if full > run.reported:
            pages = self._engine.pages(request, run.reported, full)
            self._residency.add(pages, chains.between(run.reported, full).values())
            if self._may_save and not is_saving:
                self.skipped_blocks += max(0, full - max(run.reported, run.offered))
            run.reported = full
        if not is_saving or full <= run.offered:
            return []
        first, run.offered = run.offered, full
        save = Save(
            self._engine.pages(request, first, full),
            {rank: scope.pack() for rank, scope in chains.scopes.items()},
            chains.between(first, full),
            {rank: chain[first - 1] if first else None for rank, chain in chains.digests.items()},
            origin.adapter,
            origin.since,
        )
        return [save]
