"""vLLM's worker and its model runner."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kvcached.connectors.vllm._internals.callers import caller


class Worker:
    """vLLM's worker. Make this while the worker registers its KV cache."""

    def __init__(self) -> None:
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        self._wrapper = caller(WorkerWrapperBase)
        self._worker = self._wrapper.worker

    @property
    def model(self) -> Any:
        """With the draft model, whose KV is in the same blocks."""
        model, draft = self._worker.get_model(), self._worker.model_runner.get_draft_model()
        return torch.nn.ModuleList([model, draft]) if isinstance(draft, torch.nn.Module) else model

    def before_writes(self, connector: object, prepare: Callable[[Any], None]) -> None:
        """Pass on each step's metadata before the step touches a page.

        `handle_preemptions` comes after the zeroing and the copies of states, on a CPU and in 0.35.
        """
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        runner = self._worker.model_runner
        update = runner.update_requests

        def update_requests(output: Any) -> Any:
            metadata = output.kv_connector_metadata  # None in the warm-up
            if metadata is not None:
                prepare(_own_part(metadata, get_kv_transfer_group(), connector))
            return update(output)

        runner.update_requests = update_requests

    def on_use(self, note: Callable[[str], None]) -> None:
        """Pass on the name of whatever a remote call, or a trainer, takes from the worker."""
        plain = type(self._wrapper)

        def noting(wrapper: Any, name: str) -> Any:
            note(name)
            return plain.__getattr__(wrapper, name)

        self._wrapper.__class__ = type(plain.__name__, (plain,), {"__getattr__": noting})

    def tag_adapters(self, reading: Callable[[Any], Callable[[], str | None]]) -> None:
        """`reading(request)` precedes each load of an adapter. Its result names what was read."""
        manager = self._worker.model_runner.lora_manager
        load = manager._load_adapter

        def load_and_tag(request: Any) -> Any:
            identify = reading(request)
            adapter = load(request)
            adapter.kvcached_identity = identify()
            return adapter

        manager._load_adapter = load_and_tag

    def adapters(self, ids: Sequence[int]) -> dict[int, str | None]:
        """The tags of those of `ids` that are loaded."""
        held = self._worker.model_runner.lora_manager._adapter_manager.list_adapters()
        return {
            each: getattr(held[each], "kvcached_identity", None) for each in ids if each in held
        }


def _own_part(metadata: Any, connector: Any, ours: object) -> Any:
    """Our part of a step's metadata, which a `MultiConnector` has for each of its children."""
    if connector is ours:
        return metadata
    children = getattr(connector, "sub_connectors", ())
    parts = (_own_part(metadata.metadata[at], child, ours) for at, child in enumerate(children))
    return next((part for part in parts if part is not None), None)
