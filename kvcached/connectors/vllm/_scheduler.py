"""The scheduler's half: decides what each step loads and saves. It never waits for the daemon."""

import logging
import secrets
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from kvcached import Scope, Tier
from kvcached.connectors._shared.identity import fingerprint
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.prefill import PrefillRate
from kvcached.connectors._shared.settings import SchedulerSettings
from kvcached.connectors.vllm import _internals, _known, _media
from kvcached.connectors.vllm._lookup import Found, Lookups
from kvcached.connectors.vllm._messages import IDLE_WAIT_SECONDS, Load, RankLayout, Report, Step
from kvcached.connectors.vllm._provenance import Provenance
from kvcached.connectors.vllm._request import Run, Tracked
from kvcached.connectors.vllm._residency import Residency
from kvcached.connectors.vllm._saves import Saves
from kvcached.connectors.vllm._scope import engine_fields
from kvcached.connectors.vllm._stats import Tally

logger = logging.getLogger(__name__)

# Long enough to let a lookup in shared memory finish, which saves the request a whole step.
_YIELD_SECONDS = 0.002
# A request that stays in the queue is looked up again, as others may have saved its prefix.
_FRESH_SECONDS = 0.25


class SchedulerHalf:
    """Follows each request from its arrival to its end. Only the scheduler's thread calls it."""

    def __init__(
        self, config: Any, block_size: int, settings: SchedulerSettings, tally: Tally
    ) -> None:
        self._config = config
        self._block_size = block_size
        self._tally = tally
        self._fields = engine_fields(config, settings) | {"block_size": block_size}
        self._private_name = secrets.token_hex(16)
        self._may_load = config.kv_transfer_config.is_kv_consumer
        self._link = Link(settings.uds, settings.timeout)
        self._rate = PrefillRate(settings.skip_slow_loads)
        self._residency = Residency(self._link)
        self._lookups = Lookups(self._link, self._residency, self._rate)
        self._provenance = Provenance(config.max_concurrent_batches)
        self._ranks: list[RankLayout] = []
        self._rank_fields: dict[int, dict[str, Any]] = {}
        self._tracked: dict[str, Tracked] = {}
        # Requests that hold pages for a load and have not run yet, aborted ones too.
        self._loaders: dict[str, Tracked] = {}
        self._loading_from: dict[bytes, Tracked] = {}
        self._awaited: list[Future[Found]] = []
        self._step = Step(number=1)

    @property
    def scopes(self) -> dict[int, Scope]:
        """For each rank, the scope of a request with no adapter and no salt."""
        return {rank: Scope(**fields) for rank, fields in self._rank_fields.items()}

    def bind(self, engine: _internals.Scheduler) -> None:
        self._engine = engine
        self._saves = Saves(
            self._config, self._block_size, engine, self._link, self._residency, self._provenance
        )
        engine.around_reset(self._before_reset, self._after_reset)

    def meet(self, ranks: list[RankLayout]) -> None:
        if not self._ranks:  # vLLM introduces them again after each sleep.
            self._ranks = ranks
            self._provenance.start(each.rank for each in ranks)
            self._residency.block_bytes = ranks[0].block_bytes
            self._name_scopes()
            logger.info("kvcached's scope for rank 0 is %r", self.scopes[0])

    def admit(self, request: Any) -> None:
        tracked = self._tracked[request.request_id] = Tracked(request)
        if name := _known.unsafe_request_field(request):
            tracked.is_cacheable = False
            self._leave_uncached(tracked, name, f"their KV may depend on their field {name}")
        else:
            self._look_up(tracked)

    def match(self, request: Any, computed_tokens: int) -> int | None:
        """How many more tokens can be loaded, or None to be asked again."""
        tracked = self._tracked[request.request_id]
        if tracked.run.first_computed is not None:  # It was preempted.
            tracked.forget_lookup()
            tracked.has_loaded = False
        tracked.run = Run(reused=computed_tokens // self._block_size)
        # After a failed load vLLM asks again, and the same answer would fail for ever.
        if tracked.has_loaded or not tracked.is_cacheable:
            return 0
        if (found := self._fresh_lookup(tracked)) is None:
            is_late = time.monotonic() - tracked.looked_up_at >= self._link.timeout
            return 0 if is_late else None
        blocks = min(len(found.tiers), tracked.max_loaded_tokens // self._block_size)
        if (
            found.chains is None
            or blocks <= tracked.run.reused
            or not (self._may_load and self._link.up and self._provenance.knows(found.adapter))
            or request.skip_reading_external_kv
        ):
            return 0
        # Once that load has ended, vLLM's own cache gives this request the same pages.
        other = self._loading_from.get(found.chains.digests[0][tracked.run.reused])
        if other and other.run.is_allocated and _internals.awaits_load(other.request):
            return None
        return blocks * self._block_size - computed_tokens

    def allocate(self, request: Any, loaded_tokens: int) -> None:
        """vLLM has given the request its pages, and asks for `loaded_tokens` of them from us."""
        tracked = self._tracked[request.request_id]
        run = tracked.run
        if run.is_allocated:
            return
        run.is_allocated = True
        # Another connector may fill these.
        pages = self._engine.pages(request, run.reused)
        self._step.written.update(pages)
        self._provenance.assign(pages, None, self._step.number)
        if loaded_tokens:
            assert tracked.found is not None and tracked.found.chains is not None
            count = -(-loaded_tokens // self._block_size)
            digests = tracked.found.chains.between(run.reused, run.reused + count)
            load = Load(request.request_id, pages[:count], digests, tracked.found.adapter)
            self._step.loads.append(load)
            tracked.has_loaded = tracked.is_loading = True
            self._loaders[request.request_id] = tracked
            if self._config.cache_config.enable_prefix_caching:
                self._loading_from[digests[0][0]] = tracked

    def load_tiers(self, request: Any, tokens: int) -> list[Tier | None]:
        """Where each block of the planned load was when it was looked up."""
        tracked = self._tracked[request.request_id]
        tiers = tracked.found.tiers if tracked.found else ()
        return list(tiers[tracked.run.reused :][: -(-tokens // self._block_size)])

    def plan_step(self, output: Any) -> Step:
        step, self._step = self._step, Step(number=self._step.number + 1)
        # In vLLM's order, because a request may reuse pages that the one before it is to fill.
        filling = [
            (tracked, tokens)
            for request_id, tokens in output.num_scheduled_tokens.items()
            if self._plan_compute(step, tracked := self._tracked[request_id], tokens)
        ]
        for load in step.loads:
            tracked = self._tracked[load.request_id]
            self._trace(tracked, tracked.run.reused, step.number)
            self._provenance.assign(load.pages, tracked.run.origin, step.number)
        self._residency.drop(step.written)
        if output.preempted_req_ids and not self._config.cache_config.enable_prefix_caching:
            self._residency.drop_those(self._engine.has_forgotten)
        self._saves.plan(step, filling)

        step.weights, step.revocations = self._provenance.weights, self._provenance.revocations
        step.computes = bool(output.num_scheduled_tokens)
        step.is_idle = not self._engine.is_running
        self._loading_from = {
            digest: tracked
            for digest, tracked in self._loading_from.items()
            if _internals.awaits_load(tracked.request)
        }
        awaited, self._awaited = self._awaited, []
        if awaited and step.is_idle and not self._loaders:
            wait(awaited, IDLE_WAIT_SECONDS, FIRST_COMPLETED)
        return step

    def hear(self, finished_loads: set[str], report: Report | None) -> None:
        """Take in what the workers say after a step."""
        for request_id in finished_loads.intersection(self._loaders):
            self._loaders[request_id].is_loading = False
            if request_id not in self._tracked:
                del self._loaders[request_id]
        if report is None:
            return
        before = self._provenance.weights
        self._provenance.learn(report)
        self._step.saves_before.clear()
        if self._provenance.weights != before:
            self._change_scopes()

    def finish(self, request: Any) -> None:
        if (tracked := self._tracked.pop(request.request_id, None)) is None:
            return
        if tracked.is_loading:
            self._step.abandoned_loads.add(request.request_id)
        else:
            self._loaders.pop(request.request_id, None)
        if tracked.run.prefill is not None:
            tracked.time_prefill(self._rate)
        self._saves.finish(self._step, tracked)
        self._explain(tracked)
        tracked.forget_lookup()
        if not self._config.cache_config.enable_prefix_caching:
            self._residency.drop(self._engine.pages(request))

    def doubt_weights(self) -> None:
        self._step.checks_weights = True

    def take_counts(self) -> Counter[str]:
        self._tally.note_link("scheduler", self._link.up)
        skipped, self._saves.skipped_blocks = self._saves.skipped_blocks, 0
        return Counter(skipped_blocks=skipped)

    def close(self) -> None:
        self._lookups.close()
        self._residency.close()
        self._link.close()

    def _look_up(self, tracked: Tracked) -> None:
        # vLLM keeps images' embeddings by their hash alone, so old weights may have made them.
        adapters = self._config.lora_config
        encoder_may_change = self._provenance.weights_since or (
            tracked.request.lora_request and adapters and adapters.enable_tower_connector_lora
        )
        trusts_media = _media.is_hashed(self._config) and not encoder_may_change
        tracked.await_lookup(
            self._lookups.start(tracked.request, self._rank_fields, trusts_media=trusts_media)
        )

    def _fresh_lookup(self, tracked: Tracked) -> Found | None:
        tracked.collect()
        age = time.monotonic() - tracked.looked_up_at
        if tracked.lookup is None and (tracked.found is None or age > _FRESH_SECONDS):
            self._look_up(tracked)
            age = 0
        if tracked.lookup is not None and age < _YIELD_SECONDS:
            wait([tracked.lookup], _YIELD_SECONDS)
            tracked.collect()
        if tracked.lookup is not None:
            self._awaited.append(tracked.lookup)
        return tracked.found

    def _plan_compute(self, step: Step, tracked: Tracked, tokens: int) -> bool:
        """Note the pages that the step writes. Returns False if it stays inside a known one."""
        request, run = tracked.request, tracked.run
        first, offset = divmod(request.num_computed_tokens, self._block_size)
        is_new = run.first_computed is None
        if is_new:
            run.first_computed = first
            self._loaders.pop(request.request_id, None)
            if not run.is_traced:
                self._trace(tracked, first, step.number)
        if is_new or run.prefill:
            tracked.time_prefill(self._rate)
        if run.origin and run.origin.adapter:
            step.adapters.add(run.origin.adapter)
        # A draft model writes ahead of the scheduled tokens.
        stays_inside = 0 < offset < self._block_size - tokens
        if stays_inside and not (is_new or self._config.speculative_config):
            return False
        pages = self._engine.pages(request, first)
        step.written.update(pages)
        self._provenance.assign(pages, run.origin, step.number)
        return True

    def _trace(self, tracked: Tracked, blocks: int, step: int) -> None:
        """Work out the origin of what the request adds to its first `blocks` pages."""
        tracked.run.is_traced = True
        adapter = tracked.found.adapter if tracked.found else None
        is_unnamed = tracked.request.lora_request and not adapter
        if is_unnamed or not (tracked.is_cacheable and self._provenance.knows(adapter)):
            return
        reused = self._engine.pages(tracked.request, 0, blocks)
        if not (doubtful := self._provenance.doubtful(reused, adapter, step)):
            tracked.run.origin = self._provenance.begin(reused, adapter, step)
        elif self._engine.has_only_our_connector:
            # Or a popular prefix would keep everything after it from being saved, for ever.
            self._engine.stop_caching(doubtful)
            self._residency.drop(doubtful)

    def _explain(self, tracked: Tracked) -> None:
        """Count a request that has run, if not all of it could be saved."""
        found, origin = tracked.found, tracked.run.origin
        if tracked.run.first_computed is None or found is None:
            return
        if not self._provenance.knows(None):
            self._leave_uncached(tracked, "hooks", "the model has hooks that it did not start with")
        elif tracked.request.lora_request and not found.adapter:
            self._leave_uncached(tracked, "adapter", "their adapter is not a local folder at rest")
        elif not self._provenance.knows(found.adapter):
            why = "their adapter's files changed after vLLM read them: load it under a new id"
            self._leave_uncached(tracked, "adapter_changed", why)
        elif not self._provenance.trusts(origin):
            why = "they ran on KV that other weights, or an unknown source, may have made"
            self._leave_uncached(tracked, "provenance", why)
        elif found.chains and found.chains.limit is not None:
            why = "from an image or a sound on, whose embedding no content hash names"
            self._leave_uncached(tracked, "media", why)

    def _leave_uncached(self, tracked: Tracked, reason: str, explanation: str) -> None:
        if not tracked.is_counted:
            tracked.is_counted = True
            self._tally.note_uncached(reason, explanation)

    def _name_scopes(self) -> None:
        fields, weights = dict(self._fields), self._provenance.weights
        if not self._provenance.is_as_started:
            fields["weights_update"] = fingerprint([self._private_name, sorted(weights.items())])
        self._rank_fields = {each.rank: fields | each.fields for each in self._ranks}

    def _change_scopes(self) -> None:
        self._name_scopes()
        self._residency.drop_those(lambda page: True)
        for tracked in self._tracked.values():
            tracked.forget_lookup()
            if tracked.is_cacheable:
                self._look_up(tracked)
        if self._provenance.is_as_started:
            logger.info("kvcached shares this engine's blocks again: it has its first weights")
        else:
            logger.info("kvcached keeps this engine's blocks apart: its model has changed")

    def _before_reset(self, running_too: bool) -> None:
        """vLLM cannot preempt a request that loads, and fails to reset while one holds pages.

        Such a request then computes its prompt, as it would with no connector.
        """
        for request_id, tracked in list(self._loaders.items()):
            if running_too or request_id not in self._tracked:
                self._engine.take_pages_from(tracked.request)
                self._step.abandoned_loads.add(request_id)
                tracked.run = Run(0)

    def _after_reset(self) -> None:
        self._residency.drop_those(self._engine.has_forgotten)
