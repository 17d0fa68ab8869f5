"""Notices when a worker's weights change, whoever changes them and however.

Trainers write weights through vLLM's calls, through calls of their own, and through references
that they kept, and vLLM tells a connector of none of these. So the weights themselves are compared:
all of them after anything but a known call has reached the worker, and a sample in every step.
"""

import secrets
from collections.abc import Iterator
from typing import Any

import torch

from kvcached.connectors._shared.checksums import device_checksum
from kvcached.connectors._shared.identity import fingerprint
from kvcached.connectors.vllm._messages import AS_STARTED

# What vLLM takes from a worker to serve requests, manage adapters and pause.
_HARMLESS_USES = frozenset(
    """sample_tokens take_draft_token_ids next_kv_transfer_poll_time poll_kv_transfers
    execute_dummy_batch probe_forward check_health synchronize_device set_kv_cache_reclaimable
    reset_mm_cache reset_encoder_cache flush_aux_output release_late_interaction_query_cache
    add_lora remove_lora pin_lora list_loras get_supported_tasks get_kv_connector_handshake_metadata
    get_encoder_timing_stats profile device shutdown""".split()  # noqa: SIM905
)
_SAMPLED_WORDS = 509  # of each tensor


class Weights:
    """The version of one rank's weights. For the model's thread, while the weights are in memory.

    `version` is `AS_STARTED`, a checksum of other weights, or None while foreign hooks are on the
    model. It has held since the step `since`.
    """

    def __init__(self, model: Any, device: torch.device, *, experts_move: bool) -> None:
        self.version: str | None = AS_STARTED
        self.since = 0
        self._model = model
        self._device = device
        self._experts_move = experts_move
        self._first_hooks = _hooks(model)
        slots = self._slots()
        self._first_checksum = _checksum(slots)
        self.sample = Sample(slots, device)
        self._is_suspect = False

    def note_use(self, name: str) -> None:
        if name not in _HARMLESS_USES:
            self.doubt()

    def doubt(self) -> None:
        self._is_suspect = True
        self.sample.release()  # The weights may be about to be replaced.

    def check(self, step: int) -> bool:
        """Call before a step that computes or loads. Returns whether all weights were compared."""
        if not (self._is_suspect or self.version is None) and self.sample.compare():
            return False
        self._is_suspect = False
        self.sample.release()
        slots, version = self._slots(), None
        if _hooks(self._model) == self._first_hooks:
            if self._experts_move or any(_is_hidden(name, owner[name]) for owner, name in slots):
                version = secrets.token_hex(16)  # The checksum does not see all.
            elif (version := _checksum(slots)) == self._first_checksum:
                version = AS_STARTED
            if version != self.version or self.sample.differs:
                self.since = step
            self.sample = Sample(slots, self._device)
        self.version = version
        return True

    def _slots(self) -> list[tuple[dict[str, Any], str]]:
        """Where each parameter and quantisation scale is kept."""
        return [
            (owner, name)
            for path, module in self._model.named_modules()
            # Load balancing moves experts between ranks, which changes no result.
            if not (self._experts_move and "experts" in path.split("."))
            for owner in (module._parameters, module._buffers)
            for name, tensor in owner.items()
            if tensor is not None and (owner is module._parameters or name.endswith("_scale"))
        ]


class Sample:
    """Words from all over every tensor, and whether they have ever been seen to differ."""

    def __init__(self, slots: list[tuple[dict[str, Any], str]], device: torch.device) -> None:
        self._slots = [(owner, name) for owner, name in slots if _is_plain(owner[name])]
        self._addresses = self._current_addresses()
        self._hook_count = torch.utils.hooks.RemovableHandle.next_id
        words = [_words(each) for each in _storages(self._slots) if each.device == device]
        self._views = [each[:: len(each) // _SAMPLED_WORDS | 1] for each in words if len(each)]
        self._expected = torch.cat(self._views)
        self._differs = torch.zeros((), dtype=torch.bool, device=device)
        self._on_host = torch.zeros_like(
            self._differs, device="cpu", pin_memory=self._differs.is_cuda
        )
        self._flag = self._on_host.numpy()

    @property
    def differs(self) -> bool:
        """Any thread may ask. It covers each `compare` that the device has got to."""
        return bool(self._flag)

    def compare(self) -> bool:
        """Queue a comparison on the device, and return False if a difference is known by now."""
        if (
            self._addresses != self._current_addresses()
            or self._hook_count != torch.utils.hooks.RemovableHandle.next_id
        ):
            return False
        with torch.inference_mode():
            self._differs.logical_or_(torch.cat(self._views).ne(self._expected).any())
            self._on_host.copy_(self._differs, non_blocking=True)
        return not self.differs

    def release(self) -> None:
        """Stop keeping the weights' memory alive."""
        self._views = []

    def _current_addresses(self) -> list[int]:
        return [
            0 if (t := owner.get(name)) is None else t.data_ptr() for owner, name in self._slots
        ]


def _hooks(model: Any) -> list[object]:
    """All that runs in a forward pass beside the code of the model's classes."""
    shared = torch.nn.modules.module
    found: list[object] = [*shared._global_forward_hooks, *shared._global_forward_pre_hooks]
    for module in model.modules():
        own = vars(module).get("forward")
        found += [type(module), own, *module._forward_hooks, *module._forward_pre_hooks]
    return found


def _is_plain(tensor: torch.Tensor) -> bool:
    return bool(tensor.layout == torch.strided and not tensor.is_meta)


def _is_hidden(name: str, tensor: torch.Tensor) -> bool:
    """Some kernels keep a packed copy of a weight to themselves, and leave an empty parameter."""
    return not _is_plain(tensor) or (name == "weight" and not tensor.numel())


def _storages(slots: list[tuple[dict[str, Any], str]]) -> Iterator[torch.Tensor]:
    """The memory behind the tensors, as bytes, each piece once."""
    tensors = [owner[name] for owner, name in slots if _is_plain(owner[name])]
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in tensors}
    for storage in storages.values():
        yield torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _words(memory: torch.Tensor) -> torch.Tensor:
    return memory[: len(memory) // 8 * 8].view(torch.int64)


def _checksum(slots: list[tuple[dict[str, Any], str]]) -> str:
    sums = [device_checksum(memory) for memory in _storages(slots)]
    return fingerprint([each.item() for each in sums])
