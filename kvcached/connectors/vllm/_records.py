"""Tells the daemon, once for each request, what the cache saved it and why no more."""

from typing import Any

from kvcached import Scope
from kvcached.client.reports import Chain
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.settings import Settings
from kvcached.connectors.vllm import _internals, _known
from kvcached.connectors.vllm._hits import Hit
from kvcached.connectors.vllm._idle import Waker
from kvcached.connectors.vllm._provenance import Provenance
from kvcached.connectors.vllm._request import Tracked
from kvcached.connectors.vllm._streams import Streams
from kvcached.connectors.vllm._throughput import Rates
from kvcached.wire.local import MAX_NAME


class Records:
    """Only the scheduler's thread calls it, and it never waits."""

    def __init__(
        self,
        config: Any,
        engine: _internals.Scheduler,
        link: Link,
        streams: Streams,
        rates: Rates,
        provenance: Provenance,
    ) -> None:
        self._may_load = config.kv_transfer_config.is_kv_consumer
        self._min_computed_tokens = engine.min_computed_tokens
        self._link = link
        self._streams = streams
        self._rates = rates
        self._provenance = provenance

    def report(self, tracked: Tracked, fields: dict[str, Any]) -> None:
        """For a request that first starts to compute, when it is known what has really loaded.

        `fields` are the engine's own in every scope.
        """
        request, found, streams = tracked.request, tracked.found, self._streams
        reached = request.num_computed_tokens
        held = min(tracked.run.reused, reached) if tracked.has_loaded else reached
        longest_hit = request.num_tokens - self._min_computed_tokens
        reusable = min(streams.reusable(request.num_tokens), streams.aligned(longest_hit))
        reason, detail = self._reason(tracked, reached) if reached < reusable else (None, "")
        chains = self._chains(tracked, reusable)
        self._link.client.report_request(
            request.request_id,
            chains or self._no_chain(fields),
            tokens=request.num_prompt_tokens,
            engine_tokens=held,
            matched_tokens=found.hit.tokens if found else 0,
            loaded_tokens=reached - held,
            looked_up_at=tracked.arrived_at,
            prefill_tokens_per_sec=self._rates.engine_tokens_per_sec,
            token_ids=request.all_token_ids,
            missing=_missing(found.hit, chains) if found else (),
            reason=reason,
            detail=detail,
        )

    def report_abort(self, request: Any, fields: dict[str, Any]) -> None:
        """For a request that ends before it runs, and so neither hits nor misses a token."""
        chains = self._no_chain(fields)
        self._link.client.report_request(request.request_id, chains, tokens=0, detail="aborted")

    def _reason(self, tracked: Tracked, reached: int) -> tuple[str | None, str]:
        """Why the hit is no longer, if that is for the engine to say and not for the daemon."""
        if obstacle := self._obstacle(tracked, reached):
            return "not_cacheable", obstacle
        is_answered = tracked.found and tracked.found.hit.streams
        return None if is_answered and self._link.up else "daemon_away", ""

    def _obstacle(self, tracked: Tracked, reached: int) -> str | None:
        request, found = tracked.request, tracked.found
        if not tracked.is_cacheable:
            return _known.unsafe_request_field(request)
        if not self._may_load:
            return "kv_producer"
        if request.skip_reading_external_kv and not tracked.has_loaded:  # A failed load sets it.
            return "skip_reading_prefix_cache"
        if self._streams.aligned(tracked.max_loaded_tokens) <= reached:
            return "max_load_tokens"
        if not self._provenance.knows(None):
            return "hooks"
        if found is None:
            return None
        if found.chains is None:
            return "adapter" if request.lora_request else "error"
        if not self._provenance.knows(found.adapter):
            return "adapter_changed"
        return "media" if found.chains.identified(request.num_tokens) <= reached else None

    def _chains(self, tracked: Tracked, reusable: int) -> list[Chain]:
        found, streams = tracked.found, self._streams
        if found is None or (chains := found.chains) is None:
            return []
        tokens = min(reusable, chains.identified(tracked.request.num_tokens))
        searched = found.hit.streams or streams.own
        return [
            (chains.scope(s), chains.digests(s, range(tokens // streams.group(s).block_size)))
            for s in streams.full(searched) or searched[:1]
        ]

    def _no_chain(self, fields: dict[str, Any]) -> list[Chain]:
        return [(Scope(**fields | self._streams.fields[self._streams.own[0]]), [])]


def _missing(hit: Hit, chains: list[Chain]) -> list[bytes]:
    """Where full attention ends before the window or the state, what ended it is the cause."""
    if not hit.missing:
        return []
    scope, digests = chains[0]
    return [*digests[hit.shared_tokens // scope.block_size :][:1], *hit.missing]


class UncachedEngine:
    """Leaves a record of each request of an engine that caches nothing, and says why."""

    def __init__(self, config: Any, settings: Settings, why: str) -> None:
        model = config.model_config
        self._scope = Scope(
            model=settings.model or model.model,
            dtype=str(model.dtype).removeprefix("torch."),
            block_size=config.cache_config.block_size,
            **({"tenant": settings.tenant} if settings.tenant else {}),
        )
        self._why = why
        self._link = open_link(config, settings, quiet=True)
        self._waker = Waker(self._link, None)

    def report(self, request: Any) -> None:
        self._link.client.report_request(
            request.request_id,
            [(self._scope, [])],
            tokens=request.num_prompt_tokens,
            reason="not_cacheable",
            detail=self._why,
        )

    def close(self) -> None:
        self._waker.close()
        self._link.close()


def open_link(config: Any, settings: Settings, *, quiet: bool = False) -> Link:
    """Every process of an engine gives the same name. Data-parallel engines are numbered."""
    parallel = config.parallel_config
    name, number = settings.engine, parallel.data_parallel_index
    if number:
        name = f"{name[: MAX_NAME - len(str(number)) - 1]}/{number}"
    return Link(settings.uds, settings.timeout, quiet=quiet, engine=name)
