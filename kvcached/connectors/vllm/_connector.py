"""vLLM's connector interface, mapped onto the scheduler's half and the workers' halves."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    SupportsHMA,
)

from kvcached.connectors import Unsupported
from kvcached.connectors._shared.settings import SchedulerSettings
from kvcached.connectors.vllm import _fit, _internals, _known
from kvcached.connectors.vllm._internals import VLLM
from kvcached.connectors.vllm._messages import RankLayout, Refusal, Report, Step
from kvcached.connectors.vllm._records import UncachedEngine
from kvcached.connectors.vllm._scheduler import SchedulerHalf
from kvcached.connectors.vllm._stats import Metrics, Stats, Tally
from kvcached.connectors.vllm._worker import WorkerHalf

logger = logging.getLogger(__name__)

_REMEDY = (
    'To start all the same, set "on_unsupported": "run_uncached" in kv_connector_extra_config, '
    "or leave out --kv-transfer-config."
)
# Whether to keep the request's pages, and the `kv_transfer_params` for its reply.
_Finished = tuple[bool, dict[str, object] | None]


class KvcachedConnector(KVConnectorBase_V1, SupportsHMA):  # type: ignore[misc]
    """Loads prefixes from kvcached, and saves what later ones need to it, both asynchronously.

    With no half, it does nothing, and the engine runs uncached.
    """

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        _internals.log_through_vllm()
        self._settings = _settings(vllm_config)
        self._tally = Tally()
        self._scheduler: SchedulerHalf | None = None
        self._worker: WorkerHalf | None = None
        self._uncached: UncachedEngine | None = None
        self._refusal: str | None = None
        self._unsafe_setting: str | None = None
        with self._starting():
            _check_engine(vllm_config)
            self._unsafe_setting = _known.unsafe_setting(vllm_config)
            if role is KVConnectorRole.SCHEDULER and not self._unsafe_setting:
                groups = _fit.cached_groups(vllm_config, kv_cache_config)
                self._scheduler = SchedulerHalf(vllm_config, groups, self._settings, self._tally)
            elif role is KVConnectorRole.SCHEDULER and self._unsafe_setting:
                self._uncached = UncachedEngine(vllm_config, self._settings, self._unsafe_setting)

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> None:
        # vLLM calls this early, so a refusal here saves the warm-up.
        settings = _settings(vllm_config)
        try:
            with VLLM.expecting_tested_interface():
                _check_engine(vllm_config)
        except Unsupported as error:
            _raise_if_refusing(error, settings)

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @property
    def has_unordered_loads(self) -> bool:
        return False

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    def get_kv_connector_stats(self) -> Stats | None:
        half = self._scheduler or self._worker
        return self._tally.take(half.take_counts() if half else Counter())

    def shutdown(self) -> None:
        half, self._scheduler, self._worker = self._scheduler or self._worker, None, None
        if half:
            half.close()
        if self._uncached:
            self._uncached.close()

    @contextmanager
    def _starting(self) -> Iterator[None]:
        """For a part of the start-up that may find the engine unsupported."""
        try:
            with VLLM.expecting_tested_interface():
                yield
        except Unsupported as error:
            self.shutdown()
            _raise_if_refusing(error, self._settings)
            self._refusal = str(error)
            if self.role is KVConnectorRole.SCHEDULER:
                logger.error("%s The engine runs uncached.", error)
                self._uncached = UncachedEngine(self._vllm_config, self._settings, "unsupported")

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        if self._scheduler:
            with self._starting():
                self._scheduler.bind(_internals.Scheduler(kv_cache_manager, self))

    def set_xfer_handshake_metadata_pp_aware(
        self, metadata: dict[Any, RankLayout | Refusal]
    ) -> None:
        if self._scheduler:
            with self._starting():
                for rank in metadata.values():
                    if isinstance(rank, Refusal):
                        raise Unsupported(rank.reason)
                self._scheduler.meet([r for r in metadata.values() if isinstance(r, RankLayout)])

    def on_new_request(self, request: Any) -> None:
        if self._uncached:
            self._uncached.report(request)
        if self._scheduler:
            self._scheduler.admit(request)
        elif name := self._unsafe_setting:
            self._tally.note_uncached(name, f"the engine's KV may depend on its setting {name}")
        else:
            self._tally.note_uncached("unsupported")

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens) if self._scheduler else 0
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._scheduler:
            self._scheduler.allocate(request, num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[Any, int]:
        tiers = self._scheduler.load_tiers(request, num_external_tokens) if self._scheduler else []
        sources = Counter(map(_internals.hit_source, tiers))
        return {name: num_external_tokens * count // len(tiers) for name, count in sources.items()}

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.plan_step(scheduler_output) if self._scheduler else Step()

    def update_connector_output(self, connector_output: Any) -> None:
        if self._scheduler:
            finished = connector_output.finished_recving or set()
            self._scheduler.hear(finished, connector_output.kv_connector_worker_meta)

    def has_pending_push_work(self) -> bool:
        return bool(self._scheduler and self._scheduler.wants_step)

    def request_finished(self, request: Any, block_ids: object) -> _Finished:
        return False, self._scheduler.finish(request) if self._scheduler else None

    def request_finished_all_groups(self, request: Any, block_ids: object) -> _Finished:
        return self.request_finished(request, block_ids)

    def reset_cache(self) -> bool:
        """vLLM asks for this on every pause. The daemon's blocks are other engines' too."""
        if self._scheduler:
            self._scheduler.doubt_weights()
        return True

    # In each worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        if self._refusal is None and not self._unsafe_setting:
            with self._starting():
                config, layout = self._vllm_config, self._kv_cache_config
                self._worker = WorkerHalf(
                    self, config, layout, kv_caches, self._settings, self._tally
                )

    def on_kv_cache_ready(self) -> None:
        if self._worker:
            with self._starting():
                self._worker.start()

    def unregister_kv_caches(self) -> None:
        if self._worker:
            self._worker.let_go_of_pages()

    def get_handshake_metadata(self) -> RankLayout | Refusal:
        return self._worker.layout if self._worker else Refusal(self._refusal or "")

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        if self._worker:
            self._worker.before_step(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        if self._worker:
            self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all its layers are loaded."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """All layers are saved together, after the step."""

    def wait_for_save(self) -> None:
        if self._worker:
            self._worker.after_step(self._get_connector_metadata())

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        return None, self._worker.finished_loads() if self._worker else set()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        results = super().get_transfer_results(finished_req_ids)
        if self._worker:
            results.failed_recving |= self._worker.take_failed_requests()
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_failed_pages() if self._worker else set()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report() if self._worker else None

    # In the API server.

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> Stats:
        return Stats(data or {})

    @classmethod
    def build_prom_metrics(
        cls,
        vllm_config: Any,
        metric_types: Any,
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)


def _settings(config: Any) -> SchedulerSettings:
    given = config.kv_transfer_config.kv_connector_extra_config
    return SchedulerSettings.parse(given, "kv_connector_extra_config")


def _check_engine(config: Any) -> None:
    _internals.check_interface()
    _fit.check_model(config)


def _raise_if_refusing(error: Unsupported, settings: SchedulerSettings) -> None:
    if settings.on_unsupported == "refuse":
        raise Unsupported(f"{error} {_REMEDY}") from error.__cause__


_internals.register(KvcachedConnector)
