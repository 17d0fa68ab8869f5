"""Everything that changes the bytes of vLLM's KV, as scopes and digest chains."""

import logging
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import vllm

from kvcached import Scope
from kvcached.connectors._shared.identity import (
    config_fingerprint,
    files_fingerprint,
    files_stamp,
    fingerprint,
    hub_snapshot,
)
from kvcached.connectors._shared.settings import Settings
from kvcached.connectors.vllm import _internals, _known
from kvcached.connectors.vllm._fit import refuse
from kvcached.connectors.vllm._media import Item

logger = logging.getLogger(__name__)

_COMMIT = re.compile(r"[0-9a-f]{40}")
_MEDIA_SETTINGS = (
    "media_io_kwargs",
    "mm_encoder_attn_dtype",
    "mm_processor_kwargs",
    "video_pruning_method",
    "video_pruning_rate",
)
# The other formats take their weights from elsewhere, such as another process.
_FORMATS_THAT_READ_THE_MODEL = """auto hf dummy fastsafetensors instanttensor mistral npcache pt
    runai_streamer runai_streamer_sharded safetensors sharded_state""".split()  # noqa: SIM905


def engine_fields(config: Any, settings: Settings) -> dict[str, Any]:
    """The scope's fields that are the same for every rank and request."""
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    rope = repr(getattr(model.hf_text_config, "rope_parameters", None))
    scales_with_length = any(kind in rope for kind in ("dynamic", "longrope"))
    others = {
        "implementation": (model.model_impl, model.model_class_overrides, model.code_revision),
        "max_model_len": model.max_model_len if scales_with_length else None,
        "sliding_window": (model.disable_sliding_window, model.get_sliding_window()),
        "dummy_weights": [model.seed] if config.load_config.load_format == "dummy" else None,
        "media": _pick(model.multimodal_config, *_MEDIA_SETTINGS),
        "adapters": _pick(config.lora_config, "lora_dtype", "target_modules"),
        "draft": _pick(config.speculative_config, "method", "model", "revision"),
        "kv_dtype_skip_layers": cache.kv_cache_dtype_skip_layers,
    }
    others |= _known.scoped_settings(config)
    if not str(parallel.worker_cls).startswith("vllm."):
        others["worker"] = parallel.worker_cls
    source = model.model_weights or model.model
    name, commit = hub_snapshot(Path(source)) or (source, None)
    return {
        "model": settings.model or name,
        "revision": settings.revision or _revision(config, source, commit),
        "config": config_fingerprint(model.hf_config),
        "dtype": str(model.dtype).removeprefix("torch."),
        "kv_dtype": cache.cache_dtype,
        "quantization": f"{model.quantization}/{fingerprint(model.quantization_config)}",
        "engine": f"vllm {vllm.__version__}",
        "parallel": f"tp{parallel.tensor_parallel_size} pp{parallel.pipeline_parallel_size}",
        "settings": fingerprint(others),
    }


def _pick(section: Any, *names: str) -> object:
    return section and [getattr(section, name, None) for name in names]


def _revision(config: Any, source: str, snapshot: str | None) -> str:
    model, load_format = config.model_config, config.load_config.load_format
    remedy = 'name their version in kv_connector_extra_config, as in {"revision": "2026-12-01"}'
    if load_format not in _FORMATS_THAT_READ_THE_MODEL:
        refuse(config, f"--load-format {load_format} may read other weights than these: {remedy}")
    if Path(source).exists():
        found = snapshot or _files_revision(Path(source), _internals.configured_at_ns(config))
    else:
        commit = getattr(model.revision, "resolved", model.revision)
        found = str(commit) if source == model.model and _COMMIT.fullmatch(str(commit)) else None
    return found or refuse(
        config,
        f"the weights at {source} have neither local files nor a commit to identify them: {remedy}",
    )


def _files_revision(folder: Path, read_after_ns: int | None) -> str | None:
    found = files_fingerprint(folder)
    if read_after_ns and any(changed_ns > read_after_ns for *_, changed_ns in files_stamp(folder)):
        logger.warning(
            "kvcached shares no blocks between this engine and others, because %s changed while "
            "the engine started: restart the engine to share again",
            folder,
        )
        return secrets.token_hex(16)
    return found


class Chains:
    """One request's digests, for each rank."""

    def __init__(self, scopes: dict[int, Scope], media: Sequence[Item]) -> None:
        self.scopes = scopes
        self.digests: dict[int, list[bytes]] = {rank: [] for rank in scopes}
        self._block_size = next(iter(scopes.values())).block_size
        self.blocks = 0
        self.limit: int | None = None
        """The block of the first image or sound that cannot be identified."""
        self._extras: dict[int, bytes] = {}
        for offset, name in media:
            block = offset // self._block_size
            if name is None:
                self.limit = block
                break
            # The chain carries this on to the item's later blocks.
            self._extras[block] = self._extras.get(block, b"") + name

    def extend(self, token_ids: Sequence[int], blocks: int) -> None:
        """Have digests for the first `blocks` blocks, or as many as can be identified."""
        first, last = self.blocks, blocks if self.limit is None else min(blocks, self.limit)
        if last <= first:
            return
        tokens = token_ids[first * self._block_size : last * self._block_size]
        extras = {at - first: extra for at, extra in self._extras.items() if first <= at < last}
        for rank, chain in self.digests.items():
            chain += self.scopes[rank].digests(tokens, extras, parent=chain[-1] if chain else None)
        self.blocks = last

    def between(self, first: int, last: int) -> dict[int, list[bytes]]:
        return {rank: chain[first:last] for rank, chain in self.digests.items()}
