"""vLLM's scheduler, its block tables and its pool of pages."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from kvcached.connectors.vllm._internals.callers import caller
from kvcached.connectors.vllm._internals.publisher import Publisher

NO_PAGE = 0
"""In a block table, a position that has no page."""


class SideWrites(NamedTuple):
    """What a step does to pages, beside computing its requests' tokens into their tables."""

    pages: set[int]
    """All that it writes to in these ways."""
    copies: list[tuple[int, int]]
    """Source and target."""
    states: Mapping[str, Sequence[tuple[int, int, int]]]
    """By request, the group, page and token count of each state that vLLM now caches."""


def side_writes(output: Any) -> SideWrites:
    copies = [(each.src_block_id, each.dst_block_id) for each in output.kv_cache_block_copies or ()]
    checkpoints = getattr(output, "mamba_prefill_checkpoints", None) or {}  # since vLLM 0.36
    pages = {
        *(output.new_block_ids_to_zero or ()),
        *(target for _, target in copies),
        *(page for group in checkpoints.values() for _, page in group.values()),
    }
    return SideWrites(pages, copies, output.kv_connector_block_state.boundary_state_offloads)


def loop_waker() -> Callable[[], None] | None:
    """Rouses the engine's loop from any thread. Call it while the scheduler is being made.

    An engine in its caller's process has no loop.
    """
    from vllm.v1.engine import EngineCoreRequestType, core

    try:
        inputs = caller(core.EngineCore).input_queue
    except AttributeError:
        return None
    return partial(inputs.put_nowait, (EngineCoreRequestType.WAKEUP, None))


class Scheduler:
    """vLLM's scheduler. Make this while the scheduler binds its cache manager."""

    def __init__(self, manager: Any, connector: object) -> None:
        from vllm.v1.core.sched import scheduler

        self._scheduler = caller(scheduler.Scheduler)
        self._manager = manager
        self._pool = manager.block_pool
        self._block_sizes = [each.block_size for each in manager.coordinator.single_type_managers]
        self._is_cached = [
            each.prefix_cacheable for each in manager.kv_cache_config.kv_cache_groups
        ]
        self.alignment: int = self._scheduler.block_size
        """Every group's blocks end on each multiple of this."""
        self.retention_interval: int | None = manager.coordinator.retention_interval
        """How many tokens apart vLLM keeps further windows: 0 for none, and None for all."""
        # Such kernels would round differently if the last token were computed alone.
        self.min_computed_tokens = min(2, getattr(self._scheduler, "prefill_chunk_alignment", 1))
        self.has_only_our_connector = self._scheduler.connector is connector
        # The default fails the request. Inside `MultiConnector` the setting is out of our reach.
        self._scheduler.recompute_kv_load_failures = True
        if self.has_only_our_connector:
            # Our loads are ordered after the steps in flight, so freed pages need not wait for
            # those. Pages that wait would make a pause or a reset fail.
            self._scheduler.defer_block_free = False

    def around_reset(self, before: Callable[[bool], None], after: Callable[[], None]) -> None:
        """`before` is told whether running requests give up their pages too."""
        reset = self._scheduler.reset_prefix_cache

        def reset_prefix_cache(
            reset_running_requests: bool = False, *more: Any, **named: Any
        ) -> Any:
            before(reset_running_requests)
            succeeded = reset(reset_running_requests, *more, **named)
            after()
            return succeeded

        self._scheduler.reset_prefix_cache = reset_prefix_cache

    @property
    def is_running(self) -> bool:
        return bool(self._scheduler.running)

    @property
    def is_paused(self) -> bool:
        return bool(self._scheduler.pause_state.name != "UNPAUSED")

    def publisher(self) -> Publisher | None:
        """None without `--kv-events-config`. Call it once."""
        is_on = self._scheduler.enable_kv_cache_events
        return Publisher(self._scheduler, self._manager) if is_on else None

    def table(self, request: Any, group: int, blocks: range) -> list[int]:
        """The pages of some blocks of a group, with `NO_PAGE` wherever the request has none."""
        table = self._manager.get_blocks(request.request_id).blocks[group]
        pages = [block.block_id for block in table[blocks.start : blocks.stop]]
        return pages + [NO_PAGE] * (len(blocks) - len(pages))

    def pages_before(self, request: Any, tokens: int) -> list[int]:
        """The pages of every cached group that hold some of the request's first `tokens`."""
        tables = self._manager.get_blocks(request.request_id).blocks
        return [
            block.block_id
            for table, size, is_cached in zip(
                tables, self._block_sizes, self._is_cached, strict=True
            )
            if is_cached
            for block in table[: -(-tokens // size)]
            if not block.is_null
        ]

    def pages_after(self, request: Any, tokens: int) -> list[int]:
        """The pages of every group that the request may write to once it has `tokens`."""
        tables = self._manager.get_blocks(request.request_id).blocks
        return [
            block.block_id
            for table, size, is_cached in zip(
                tables, self._block_sizes, self._is_cached, strict=True
            )
            for block in table[tokens // size if is_cached else 0 :]
            if not block.is_null
        ]

    def caches_state(self, request: Any, group: int, page: int, tokens: int) -> bool:
        """Whether vLLM's own cache has this page as the request's state after `tokens`."""
        from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id

        hashes = request.block_hashes[tokens // self._pool.hash_block_size - 1 :][:1]
        known = self._pool.blocks[page].block_hash
        return bool(hashes and known == make_block_hash_with_group_id(hashes[0], group))

    def keep_junction(self, request: Any, tokens: int) -> set[int]:
        """Have vLLM keep the windows and states where the request leaves an earlier one's prefix.

        It keeps one such place, the later of its own and this one. Returns both.
        """
        places = {request.shared_prefix_boundary, tokens}
        request.shared_prefix_boundary = max(places)
        return places

    def hold(self, pages: Iterable[int]) -> None:
        """Keep pages from being reused until `release`."""
        self._pool.touch([self._pool.blocks[page] for page in pages])

    def release(self, pages: Iterable[int]) -> None:
        self._pool.free_blocks([self._pool.blocks[page] for page in pages])

    def disown_load(self, request: Any) -> None:
        """Or vLLM, as it frees the request's pages, would cache a state that never arrived."""
        request.num_computed_tokens = 0

    def take_pages_from(self, request: Any) -> None:
        """Leave a request that has not run yet as a load that failed at once would."""
        self.disown_load(request)
        self._manager.free(request)
        if not request.is_finished():
            # It stays ahead of later loads, which would wait behind it for ever with its room.
            self._scheduler._reserve_parked(request)

    def stop_caching(self, pages: Sequence[int]) -> None:
        """Take pages out of vLLM's prefix cache. Requests that use them keep them."""
        self._manager.evict_blocks(set(pages))

    def has_forgotten(self, page: int) -> bool:
        """Whether vLLM neither uses nor caches the page."""
        block = self._pool.blocks[page]
        return block.block_hash is None and not block.ref_cnt
