"""vLLM's connector interface, mapped onto the scheduler's half and the workers' halves."""

from collections import Counter
from typing import Any

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorRole
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from kvcached import Tier
from kvcached.connectors._shared.settings import SchedulerSettings
from kvcached.connectors.vllm._fit import VLLM, check_layout, check_model
from kvcached.connectors.vllm._messages import RankLayout, Step
from kvcached.connectors.vllm._scheduler import SchedulerHalf
from kvcached.connectors.vllm._stats import Metrics, Stats
from kvcached.connectors.vllm._worker import WorkerHalf

_SOURCES: dict[Tier | None, Any] = {
    Tier.RAM: CacheHitSource.HOST,
    Tier.SSD: CacheHitSource.DISK,
    Tier.REMOTE: CacheHitSource.P2P,
    None: CacheHitSource.P2P,  # It matched, and this node does not hold it.
    Tier.GPU: CacheHitSource.EXTERNAL_UNSPECIFIED,  # Another engine's report hides the tier.
}


class KvcachedConnector(KVConnectorBase_V1):  # type: ignore[misc]
    """Loads prefixes from kvcached, and saves every full block to it, both asynchronously."""

    _scheduler: SchedulerHalf
    _worker: WorkerHalf

    @VLLM.expecting_tested_interface()
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = SchedulerSettings.parse(
            self._kv_transfer_config.kv_connector_extra_config, "kv_connector_extra_config"
        )
        check_model(vllm_config)
        check_layout(vllm_config, kv_cache_config)
        # The default fails the request. vLLM's scheduler reads this after it has built us.
        vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"
        if role is KVConnectorRole.SCHEDULER:
            block_size = kv_cache_config.kv_cache_groups[0].block_size
            self._scheduler = SchedulerHalf(vllm_config, block_size, self._settings)

    @classmethod
    @VLLM.expecting_tested_interface()
    def get_required_kvcache_layout(cls, vllm_config: Any) -> None:
        # The first hook that vLLM calls. A hybrid model would fail obscurely before `__init__`.
        check_model(vllm_config)

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    def shutdown(self) -> None:
        for name in ("_scheduler", "_worker"):
            if half := getattr(self, name, None):
                delattr(self, name)
                half.close()

    # In the scheduler.

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        self._scheduler.manager = kv_cache_manager

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, RankLayout]) -> None:
        self._scheduler.meet(list(metadata.values()))

    def on_new_request(self, request: Any) -> None:
        self._scheduler.admit(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.match(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            self._scheduler.plan_load(request, blocks.get_block_ids()[0], num_external_tokens)

    def get_external_cache_hit_sources(
        self, request: Any, num_external_tokens: int
    ) -> dict[Any, int]:
        tiers = self._scheduler.load_tiers(request, num_external_tokens)
        sources = Counter(_SOURCES[tier] for tier in tiers)
        return {name: num_external_tokens * count // len(tiers) for name, count in sources.items()}

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.plan_step(scheduler_output)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        self._scheduler.finish(request, block_ids)
        return False, None

    def reset_cache(self) -> bool:
        return self._scheduler.reset()

    # In each worker.

    @VLLM.expecting_tested_interface()
    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        self._worker = WorkerHalf(
            self._vllm_config, self._kv_cache_config, kv_caches, self._settings
        )

    def unregister_kv_caches(self) -> None:
        self._worker.settle()

    def get_handshake_metadata(self) -> RankLayout:
        return self._worker.layout

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        self._worker.before_step(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata())

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all its layers are loaded."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """All layers are saved together, after the step."""

    def wait_for_save(self) -> None:
        self._worker.start_saves(self._get_connector_metadata())

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        return None, self._worker.finished_loads()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_failed_pages()

    def get_kv_connector_stats(self) -> Stats | None:
        if self.role is not KVConnectorRole.WORKER or not self._worker.counts:
            return None
        stats = Stats(dict(self._worker.counts))
        self._worker.counts.clear()
        return stats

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
