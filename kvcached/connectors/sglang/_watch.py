"""Watches the scheduler, since SGLang tells a storage backend nothing but keys.

A key is a hash chain that begins with the request's namespace: its `extra_key`, adapter and salt.
So the first key of a chain tells whose pages follow. A request that must stay uncached is moved to
a namespace that is never admitted, and no other request can then build on its pages.
"""

import functools
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.managers.req import Req
from sglang.srt.managers.schedule_batch import ScheduleBatch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.mem_cache.utils import get_storage_hash_str

from kvcached.connectors._shared.identity import fingerprint
from kvcached.connectors._shared.uncached import Uncached
from kvcached.connectors.sglang import _safe_settings
from kvcached.connectors.sglang._requests import Requests
from kvcached.connectors.sglang._safe_messages import may_change_weights, unsafe_field
from kvcached.connectors.sglang._safe_settings import setting

logger = logging.getLogger(__name__)

OPT_OUT = "kvcached:off"
"""A request whose `extra_key` contains this is neither loaded nor stored."""
MAX_CHAINS = 65536
"""The pages of a chain that was not used among the last so many are not saved."""

Reason = tuple[str, str]


class Watcher:
    """What is known of this process's engine. Other threads call `salt_of` and `on_backup`."""

    def __init__(self) -> None:
        self.stopped: Reason | None = None
        self.files_changed_at = 0.0
        self.saves = setting("disaggregation_mode") != "decode"
        self.window_tokens: int | None = None
        """How far back the model's sliding window reaches, if it has just one."""
        self.requests = Requests()
        self.saved_bytes: Callable[[], Mapping[str, int]] = dict
        self._foreign_media = next(_safe_settings.changed("foreign_media"), None)
        self._launch_adapters = tuple(each.lora_id for each in setting("lora_paths") or ())
        self._uncached = Uncached(logger)
        self._refusals: dict[str, str | None] = {}
        """For each request of the message at hand, why it goes uncached."""
        self._lock = threading.Lock()
        self._salts: OrderedDict[str, str] = OrderedDict()

    def stop(self, name: str, why: str) -> None:
        """Neither load nor save for the rest of the process's life."""
        self.stopped = self.stopped or (name, f"{why}, so this engine neither loads nor saves")

    def salt_of(self, first_key: str) -> str | None:
        """The fingerprint of a chain's salt, "" if it has none, or None if it is not cached."""
        with self._lock:
            return None if self.stopped else self._salts.get(first_key)

    def admit_chain(self, first_key: str, salt: str | None) -> None:
        with self._lock:
            # The request's own key comes first. Keys that SGLang rebuilds can lack the raw salt.
            self._salts.setdefault(first_key, fingerprint(salt) if salt else "")
            self._salts.move_to_end(first_key)
            if len(self._salts) > MAX_CHAINS:
                self._salts.popitem(last=False)

    def on_message(self, handle: Callable[..., Any], scheduler: Any, message: Any) -> Any:
        self._check_files(scheduler)
        self.window_tokens = getattr(scheduler.tree_cache, "sliding_window_size", None)
        requests = scheduler._tokenized_requests(message)
        if not requests and self._changes_weights(message):
            self.stop("weights_changed", f"{type(message).__name__} may have changed the weights")
        for request in requests:  # Two of them can have one id.
            self._refusals[request.rid] = self._refusal(request) or self._refusals.get(request.rid)
        try:
            return handle(scheduler, message)
        finally:
            self._refusals = {}

    def on_new_request(self, create: Callable[..., None], request: Any, *a: Any, **k: Any) -> None:
        create(request, *a, **k)
        is_sent = request.rid in self._refusals
        if is_sent:
            self.requests.add(request, self._refusals[request.rid])
        # Once stopped, no chain is served, and SGLang's own cache can stay as it is.
        is_admitted = is_sent and (self.stopped or not self._refusals[request.rid])
        if not is_admitted and OPT_OUT not in (request.extra_key or ""):
            request.extra_key = f"{request.extra_key or ''}|{OPT_OUT}"

    def on_tree_use(self, use: Callable[..., Any], tree: Any, params: Any) -> Any:
        # Otherwise a call in the middle of a chain would not say where that began.
        tree.hicache_storage_pass_prefix_keys = True
        key, size = params.key, tree.page_size
        if key is not None and OPT_OUT not in (key.extra_key or ""):
            head, _ = key[: size + 1].maybe_to_bigram_view(tree.tree_core.is_eagle)
            if len(head) >= size:
                (first_key,) = get_storage_hash_str(head[:size], page_size=size)
                self.admit_chain(first_key, key.request_cache_salt)
        return use(tree, params)

    def on_backup(self, back_up: Callable[..., Any], controller: Any, operation: Any) -> Any:
        in_order = getattr(controller.storage_backend, "whole_prefix_first", None)
        if not in_order or controller.storage_stop_event.is_set():
            return back_up(controller, operation)
        with in_order(operation):
            return back_up(controller, operation)

    def on_prefetch(self, submit: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        submission = submit(*arguments, **keywords)
        if submission.operation:
            self.requests.note_lookup(submission.operation)
        return submission

    def on_batch(self, prepare: Callable[..., Any], batch: Any, *a: Any, **k: Any) -> Any:
        with self.requests.starting(batch):
            return prepare(batch, *a, **k)

    def on_result(self, process: Callable[..., Any], scheduler: Any, batch: Any, *a: Any) -> Any:
        try:
            return process(scheduler, batch, *a)
        finally:
            self.requests.note_finished(batch)

    def on_state_query(self, report: Callable[..., Any], scheduler: Any, query: Any) -> Any:
        reply = report(scheduler, query)
        reply.internal_state["kvcached_uncached"] = dict(self._uncached.counts())
        reply.internal_state["kvcached_saved"] = dict(self.saved_bytes())
        return reply

    def _check_files(self, scheduler: Any) -> None:
        started_at = time.time() - (time.perf_counter() - scheduler.scheduler_startup_begin)
        if self.files_changed_at > started_at:
            self.stop("files_changed", "the weights' files changed while the engine was starting")
        self.files_changed_at = 0.0

    def _changes_weights(self, message: Any) -> bool:
        return may_change_weights(message) or (
            type(message).__name__.startswith("LoadLoRA")
            and message.lora_id in self._launch_adapters
        )

    def _refusal(self, request: Any) -> str | None:
        if reason := self.stopped or self._fault_of(request):
            return self._uncached.note(*reason)
        if not self.saves:
            self._uncached.note("decode", "a decoding engine loads, but did not compute its KV")
        return None

    def _fault_of(self, request: Any) -> Reason | None:
        extra_key = getattr(request, "extra_key", None) or ""
        if OPT_OUT in extra_key:
            return "opt_out", f"extra_key contains {OPT_OUT}"
        if name := unsafe_field(request):
            return name, f"the field {name} is set, and is not known to be safe with stored KV"
        if self._foreign_media and request.mm_inputs is not None:
            return self._foreign_media, "its media was identified or encoded elsewhere"
        # SGLang joins the two with nothing between, so this would pass for the adapter's request.
        if extra_key.endswith(self._launch_adapters):
            return "extra_key", "extra_key ends with the id of an adapter"
        return None


current: Watcher | None = None


def start() -> Watcher:
    """Begin to watch, which must be before the scheduler's first message."""
    global current
    current = Watcher()
    _route(Scheduler, "_process_input_request", "on_message")
    _route(Scheduler, "get_internal_state", "on_state_query")
    _route(Req, "__init__", "on_new_request")
    _route(UnifiedRadixCache, "match_prefix", "on_tree_use")
    _route(UnifiedRadixCache, "insert", "on_tree_use")
    _route(HybridCacheController, "_page_backup_with_stable_layout", "on_backup")
    _route(HybridCacheController, "submit_prefetch", "on_prefetch")
    _route(ScheduleBatch, "prepare_for_extend", "on_batch")
    _route(ScheduleBatch, "prepare_for_prebuilt", "on_batch")
    _route(Scheduler, "process_batch_result", "on_result")
    return current


def _route(owner: type, method: str, handler: str) -> None:
    original = getattr(owner, method)
    if hasattr(original, "watched_by_kvcached"):
        return

    @functools.wraps(original)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        return getattr(current, handler)(original, *arguments, **keywords)

    vars(watched)["watched_by_kvcached"] = True
    setattr(owner, method, watched)
