"""Everything that changes the bytes of vLLM's KV, and is the same for every rank and request."""

import logging
import re
import secrets
from pathlib import Path
from typing import Any

import vllm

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
# These guess from the tokens alone, so they have no KV and change no block.
_DRAFTS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")
_DRAFT_SETTINGS = """method custom_method subfolder code_revision kv_cache_dtype max_model_len
    parallel_drafting speculator_options""".split()  # noqa: SIM905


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
        "draft": _draft(config),
        "kv_dtype_skip_layers": cache.kv_cache_dtype_skip_layers,
    }
    others |= _known.scoped_settings(config)
    if not str(parallel.worker_cls).startswith("vllm."):
        others["worker"] = parallel.worker_cls
    source = model.model_weights or model.model
    name, commit = hub_snapshot(Path(source)) or (source, None)
    optional = {"lookahead": config.num_hash_lookahead_tokens, "tenant": settings.tenant}
    return {name: value for name, value in optional.items() if value} | {
        "model": settings.model or name,
        "revision": settings.revision or _revision(config, source, commit),
        "config": config_fingerprint(model.hf_config),
        "dtype": str(model.dtype).removeprefix("torch."),
        "kv_dtype": cache.cache_dtype,
        "quantization": f"{model.quantization}/{fingerprint(model.quantization_config)}",
        "engine": f"vllm {vllm.__version__}",
        "settings": fingerprint(others),
    }


def _pick(section: Any, *names: str) -> object:
    return section and [getattr(section, name, None) for name in names]


def _draft(config: Any) -> object:
    """What decides the KV of a draft model, which is stored with the model's own."""
    speculation = config.speculative_config
    if speculation is None or speculation.method in _DRAFTS_WITHOUT_KV:
        return None
    found = [
        _pick(speculation, *_DRAFT_SETTINGS),
        _pick(speculation.draft_load_config, "load_format", "model_loader_extra_config"),
    ]
    if draft := speculation.draft_model_config:
        found += [config_fingerprint(draft.hf_config), draft.dtype, draft.quantization]
        if draft.model != config.model_config.model:  # MTP's layers are among the model's weights.
            folder = Path(draft.model)
            if not folder.exists():
                found += [draft.model, str(getattr(draft.revision, "resolved", draft.revision))]
            else:
                read_after_ns = _internals.configured_at_ns(config)
                found.append(hub_snapshot(folder) or _files_revision(folder, read_after_ns))
    return found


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
