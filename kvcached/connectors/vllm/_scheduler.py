"""The scheduler's half: decides what each step loads and saves. It never waits for the daemon."""

import logging
import secrets
import time
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from kvcached import Scope, Tier
from kvcached.connectors._shared.identity import fingerprint
from kvcached.connectors._shared.settings import SchedulerSettings
from kvcached.connectors.vllm import _internals, _known, _media
from kvcached.connectors.vllm._events import Events
from kvcached.connectors.vllm._groups import Group
from kvcached.connectors.vllm._handoff import Handoffs
from kvcached.connectors.vllm._idle import Waker
from kvcached.connectors.vllm._lookup import Found, Lookups, Query
from kvcached.connectors.vllm._messages import (
    IDLE_WAIT_SECONDS,
    Load,
    Part,
    RankLayout,
    Report,
    Step,
)
from kvcached.connectors.vllm._provenance import Provenance
from kvcached.connectors.vllm._records import Records, open_link
from kvcached.connectors.vllm._request import Run, Tracked
from kvcached.connectors.vllm._residency import Residency
from kvcached.connectors.vllm._saves import Saves
from kvcached.connectors.vllm._scope import engine_fields
from kvcached.connectors.vllm._stats import Tally
from kvcached.connectors.vllm._streams import Streams
from kvcached.connectors.vllm._throughput import Rates

logger = logging.getLogger(__name__)

# Long enough to let a lookup in shared memory finish, which saves the request a whole step.
_YIELD_SECONDS = 0.002
# A request that stays in the queue is looked up again, as others may have saved its prefix.
_FRESH_SECONDS = 0.25


class SchedulerHalf:
    """Follows each request from its arrival to its end. Only the scheduler's thread calls it."""

    def __init__(
        self, config: Any, groups: list[Group], settings: SchedulerSettings, tally: Tally
    ) -> None:
        self._config = config
        self._groups = groups
        self._tally = tally
        self._fields = self._first_fields = engine_fields(config, settings)
        self._private_name = secrets.token_hex(16)
        self._may_load = config.kv_transfer_config.is_kv_consumer
        self._link = open_link(config, settings)
        self._rate = Rates(settings.skip_slow_loads)
        self._residency = Residency(self._link)
        self._waker = Waker(self._link, _internals.loop_waker())
        self._lookups: Lookups | None = None
        self._provenance = Provenance(config.max_concurrent_batches)
        self._tracked: dict[str, Tracked] = {}
        # Requests that hold pages for a load and have not run yet, aborted ones too.
        self._loaders: dict[str, Tracked] = {}
        self._loading_from: dict[bytes, Tracked] = {}
        self._awaited: list[Future[Found]] = []
        self._step = Step(number=1)

    @property
    def scopes(self) -> dict[int, Scope]:
        """For each rank, the first group's scope for a request with no adapter and no salt."""
        return {
            rank: Scope(**self._fields, **self._streams.fields[streams[0]])
            for rank, streams in self._streams.of_rank.items()
        }

    @property
    def wants_step(self) -> bool:
        """Even with no request. A paused engine must come to rest."""
        return self._waker.wants_step and not self._engine.is_paused

    def bind(self, engine: _internals.Scheduler) -> None:
        self._engine = engine
        engine.around_reset(self._before_reset, self._after_reset)

    def meet(self, ranks: list[RankLayout]) -> None:
        if self._lookups:  # vLLM introduces them again after each sleep.
            return
        config, engine, link = self._config, self._engine, self._link
        streams = Streams(self._groups, ranks, engine.alignment, config.num_hash_lookahead_tokens)
        self._streams = streams
        # Routers should count on no block that this engine would not load.
        self._events = Events(engine.publisher() if self._may_load else None, link, streams)
        self._lookups = Lookups(link, streams, self._residency, self._rate)
        self._saves = Saves(
            config, streams, engine, link, self._residency, self._provenance, self._events
        )
        self._records = Records(config, engine, link, streams, self._rate, self._provenance)
        self._handoffs = Handoffs(engine, link, streams, self._tally, self._look_up)
        self._provenance.start(each.rank for each in ranks)
        first = streams.own[0]
        self._residency.block_bytes = max(each.block_bytes.get(first, 0) for each in ranks)
        logger.info("kvcached's scope for rank 0 is %r", self.scopes[0])

    def admit(self, request: Any) -> None:
        tracked = self._tracked[request.request_id] = Tracked(request)
        if name := _known.unsafe_request_field(request):
            tracked.is_cacheable = False
            self._leave_uncached(tracked, name, f"their KV may depend on their field {name}")
        else:
            self._handoffs.admit(request)
            self._look_up(tracked)

    def match(self, request: Any, computed_tokens: int) -> int | None:
        """How many more tokens can be loaded, or None to be asked again."""
        tracked = self._tracked[request.request_id]
        if tracked.run.first_computed is not None:  # It was preempted.
            tracked.forget_lookup()
            tracked.has_loaded = False
        tracked.run = Run(computed_tokens, {request.shared_prefix_boundary})
        # After a failed load vLLM asks again, and the same answer would fail for ever.
        if tracked.has_loaded or not tracked.is_cacheable:
            return 0
        if (found := self._fresh_lookup(tracked)) is None:
            is_late = time.monotonic() - tracked.looked_up_at >= self._link.timeout
            return 0 if is_late else None
        hit = found.hit
        if hit.shared_tokens > computed_tokens and self._streams.tails(hit.streams):
            tracked.run.junctions = self._engine.keep_junction(request, hit.shared_tokens)
        if (
            found.chains is None
            or not (self._may_load and self._link.up and self._provenance.knows(found.adapter))
            or request.skip_reading_external_kv
        ):
            return 0
        if self._handoffs.waits(tracked, max(hit.tokens, computed_tokens)):
            return None
        if hit.tokens <= computed_tokens:
            return 0
        # Once that load has ended, vLLM's own cache gives this request the same pages.
        other = self._loading_from.get(self._first_to_load(tracked))
        if other and other.run.is_allocated and _internals.awaits_load(other.request):
            return None
        return hit.tokens - computed_tokens

    def allocate(self, request: Any, loaded_tokens: int) -> None:
        """vLLM has given the request its pages, and asks for `loaded_tokens` of them from us."""
        tracked = self._tracked[request.request_id]
        run = tracked.run
        if run.is_allocated:
            return
        run.is_allocated = True
        # Another connector may fill these.
        pages = self._engine.pages_after(request, run.reused)
        self._step.written.update(pages)
        self._provenance.assign(pages, None, self._step.number)
        if loaded_tokens:
            self._step.loads.append(self._plan_load(tracked, run.reused + loaded_tokens))
            tracked.has_loaded = tracked.is_loading = True
            self._loaders[request.request_id] = tracked
            if self._config.cache_config.enable_prefix_caching:
                self._loading_from[self._first_to_load(tracked)] = tracked

    def load_tiers(self, request: Any, tokens: int) -> list[Tier | None]:
        """Where each aligned stretch of the planned load was when it was looked up."""
        tracked = self._tracked[request.request_id]
        tiers = tracked.found.tiers if tracked.found else ()
        size = self._streams.alignment
        return list(tiers[tracked.run.reused // size :][: -(-tokens // size)])

    def plan_step(self, output: Any) -> Step:
        step, self._step = self._step, Step(number=self._step.number + 1)
        self._waker.note_step()
        side = _internals.side_writes(output)
        step.written |= side.pages
        for source, target in side.copies:
            self._provenance.note_copy(source, target)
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
        states = {self._tracked[r]: each for r, each in side.states.items() if r in self._tracked}
        for tracked, each in states.items():
            # A state that is taken in the middle of a step is in no block table.
            self._provenance.assign((page for _, page, _ in each), tracked.run.origin, step.number)
        self._residency.drop(step.written)
        if output.preempted_req_ids and not self._config.cache_config.enable_prefix_caching:
            self._residency.drop_those(self._engine.has_forgotten)
        step.is_idle = not self._engine.is_running
        self._saves.plan(step, dict(filling), states)

        step.weights, step.revocations = self._provenance.weights, self._provenance.revocations
        step.computes = bool(output.num_scheduled_tokens)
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

    def finish(self, request: Any) -> dict[str, object] | None:
        """Returns the `kv_transfer_params` for the reply."""
        if (tracked := self._tracked.pop(request.request_id, None)) is None:
            return None
        if not tracked.is_reported:
            self._records.report_abort(request, self._fields)
        if tracked.is_loading:
            self._step.abandoned_loads.add(request.request_id)
            self._engine.disown_load(request)
        else:
            self._loaders.pop(request.request_id, None)
        if tracked.run.prefill is not None:
            tracked.time_prefill(self._rate)
        self._saves.finish(self._step, tracked)
        self._explain(tracked)
        if tracked.lookup is not None:
            tracked.lookup.cancel()
        if not self._config.cache_config.enable_prefix_caching:
            self._residency.drop(self._engine.pages_after(request, 0))
        if parameters := self._handoffs.send(tracked):
            # Ranks may hold saves back until the steps in flight have reported.
            self._waker.ask_for_steps(self._config.max_concurrent_batches + 1)
        return parameters

    def doubt_weights(self) -> None:
        self._step.checks_weights = True

    def take_counts(self) -> Counter[str]:
        self._tally.note_link("scheduler", self._link.up)
        skipped, self._saves.skipped_blocks = self._saves.skipped_blocks, 0
        return Counter(skipped_blocks=skipped)

    def close(self) -> None:
        if self._lookups:
            self._lookups.close()
            self._events.close()
        self._waker.close()
        self._residency.close()
        self._link.close()

    def _look_up(self, tracked: Tracked) -> None:
        # vLLM keeps images' embeddings by their hash alone, so old weights may have made them.
        adapters = self._config.lora_config
        encoder_may_change = self._provenance.weights_since or (
            tracked.request.lora_request and adapters and adapters.enable_tower_connector_lora
        )
        trusts_media = _media.is_hashed(self._config) and not encoder_may_change
        request, tokens = tracked.request, tracked.request.num_tokens
        longest = min(tracked.max_loaded_tokens, tokens - self._engine.min_computed_tokens)
        weighs = not self._handoffs.expects(request)  # A decoder is not there to prefill.
        assert self._lookups is not None
        tracked.await_lookup(
            self._lookups.start(Query(request, tokens, longest, self._fields, trusts_media, weighs))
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

    def _first_to_load(self, tracked: Tracked) -> bytes:
        """A name that is the same for requests whose loads would start with the same blocks."""
        found = tracked.found
        assert found is not None and found.chains is not None
        group = self._streams.group(stream := found.hit.streams[0])
        first = max(group.needed(found.hit.tokens).start, tracked.run.reused // group.block_size)
        last = found.hit.tokens // group.block_size - 1
        return found.chains.digests(stream, range(min(first, last), last + 1)[:1])[0]

    def _plan_load(self, tracked: Tracked, tokens: int) -> Load:
        """Fill every page that vLLM has given the request for its first `tokens`, and no other."""
        request, found = tracked.request, tracked.found
        assert found is not None and found.chains is not None
        assert tokens == found.hit.tokens or not self._streams.tails(found.hit.streams)
        places = {}
        for group in self._groups:
            blocks = range(tracked.run.reused // group.block_size, -(-tokens // group.block_size))
            pages = self._engine.table(request, group.id, blocks)
            skipped = pages.count(_internals.NO_PAGE)  # They lie before the window or the state.
            places[group.id] = blocks[skipped:][group.order], pages[skipped:][group.order]
        parts = [
            Part(stream, pages, found.chains.digests(stream, blocks))
            for stream in found.hit.streams
            for blocks, pages in [places[stream.group]]
        ]
        pages = [page for _, each in places.values() for page in each]
        return Load(request.request_id, parts, pages, found.adapter)

    def _plan_compute(self, step: Step, tracked: Tracked, tokens: int) -> bool:
        """Note the pages that the step writes. Returns False if it stays inside a known one."""
        request, run = tracked.request, tracked.run
        first, size = request.num_computed_tokens, self._streams.step
        is_new = run.first_computed is None
        if is_new:
            run.first_computed = first
            self._loaders.pop(request.request_id, None)
            if not tracked.is_reported:
                tracked.is_reported = True
                self._records.report(tracked, self._fields)
                self._handoffs.settle(request)
            if not run.is_traced:
                # Some models compute the end of a hit again.
                self._trace(tracked, max(first, run.reused), step.number)
        if is_new or run.prefill:
            tracked.time_prefill(self._rate)
        if run.origin and run.origin.adapter:
            step.adapters.add(run.origin.adapter)
        # A draft model writes ahead of the scheduled tokens.
        stays_inside = 0 < first % size < size - tokens
        if stays_inside and not (is_new or self._config.speculative_config):
            return False
        pages = self._engine.pages_after(request, first)
        step.written.update(pages)
        self._provenance.assign(pages, run.origin, step.number)
        return True

    def _trace(self, tracked: Tracked, tokens: int, step: int) -> None:
        """Work out the origin of what the request adds to its first `tokens`."""
        tracked.run.is_traced = True
        adapter = tracked.found.adapter if tracked.found else None
        is_unnamed = tracked.request.lora_request and not adapter
        if is_unnamed or not (tracked.is_cacheable and self._provenance.knows(adapter)):
            return
        reused = self._engine.pages_before(tracked.request, tokens)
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

    def _change_scopes(self) -> None:
        self._fields = dict(self._first_fields)
        if not self._provenance.is_as_started:
            weights = sorted(self._provenance.weights.items())
            self._fields["weights_update"] = fingerprint([self._private_name, weights])
        self._residency.drop_those(lambda page: True)
        self._events.forget()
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
        self._saves.release_pages()
        for request_id, tracked in list(self._loaders.items()):
            if running_too or request_id not in self._tracked:
                self._engine.take_pages_from(tracked.request)
                self._step.abandoned_loads.add(request_id)
                tracked.run = Run(0)

    def _after_reset(self) -> None:
        self._residency.drop_those(self._engine.has_forgotten)
