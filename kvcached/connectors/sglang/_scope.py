"""Everything that changes the bytes of SGLang's KV and that its keys leave out.

A key covers the tokens, images, `cache_salt`, `extra_key` and an adapter's id.
"""

from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import try_to_load_from_cache
from sglang.srt.runtime_context import process_model_config

from kvcached.connectors._shared.identity import (
    config_fingerprint,
    files_fingerprint,
    files_stamp,
    fingerprint,
    hub_snapshot,
)
from kvcached.connectors._shared.settings import Settings
from kvcached.connectors.sglang import _safe_settings
from kvcached.connectors.sglang._fit import SGLANG, refuse
from kvcached.connectors.sglang._safe_settings import setting

HOW_TO_NAME_WEIGHTS = (
    'name their version in --hicache-storage-backend-extra-config, as in {"revision": "2026-12-01"}'
)
# These read no files but those at the model's path.
_FORMATS_FROM_FILES = (
    *("auto", "bitsandbytes", "dummy", "fastsafetensors", "gguf", "instanttensor", "layered"),
    *("mistral", "pt", "runai_streamer", "safetensors", "sharded_state"),
)


class Weights(NamedTuple):
    name: str
    changed_at: float = 0.0
    """When a local file that `name` stands for last changed, by the wall clock."""


def common_fields(ours: Settings, page_size: int, revision: str) -> dict[str, Any]:
    """The fields that the scopes of all pools and ranks share."""
    model = process_model_config()
    settings = _safe_settings.in_scope()
    rope = repr(getattr(model.hf_text_config, "rope_parameters", None))
    if any(kind in rope for kind in ("dynamic", "longrope")):
        settings["context_length"] = model.context_len
    if "dummy" in _load_formats():
        settings["dummy_weights"] = (*_load_formats(), setting("random_seed"))
    return {
        "model": ours.model or setting("model_path"),
        "revision": revision,
        "config": config_fingerprint(model.hf_config),
        "dtype": str(model.dtype).removeprefix("torch."),
        "kv_dtype": setting("kv_cache_dtype"),
        "quantization": model.quantization,
        "block_size": page_size,
        "engine": f"sglang {SGLANG.version}",
        "settings": fingerprint(settings),
    } | ({"tenant": ours.tenant} if ours.tenant else {})


def weights_depend_on_ranks() -> bool:
    """Each rank draws its own dummy weights, and picks its own scales when it quantises."""
    model = process_model_config()
    return bool(
        "dummy" in _load_formats()
        or setting("quantization_param_path")
        or (model.quantization and not getattr(model.hf_config, "quantization_config", None))
    )


def setting_that_hides_weights() -> str | None:
    """A setting under which the engine's weights may differ from the files that we can read."""
    if any(each not in _FORMATS_FROM_FILES for each in _load_formats()):
        return "load_format"
    return next(_safe_settings.changed("hides_weights"), None)


def identify_weights() -> Weights:
    """Names all weights: model, draft and adapters."""
    parts = {"model": _identify(setting("model_path"), setting("revision"))}
    if draft := setting("speculative_draft_model_path"):
        parts["draft"] = _identify(draft, setting("speculative_draft_model_revision"))
    for name in _safe_settings.WEIGHT_PATHS:
        if path := setting(name):
            parts[name] = _identify(path)
    # These adapters' ids stand for a name and a path, whatever lies there. Adapters that are
    # loaded later get random ids, and so share nothing.
    for adapter in setting("lora_paths") or ():
        parts[adapter.lora_id] = _identify(adapter.lora_path, config="adapter_config.json")
    return Weights(
        fingerprint({part: weights.name for part, weights in parts.items()}),
        max(weights.changed_at for weights in parts.values()),
    )


def _load_formats() -> list[str]:
    given = (setting("load_format"), setting("speculative_draft_load_format"))
    return [getattr(each, "value", each) for each in given if each]


def _identify(source: str, revision: str | None = None, config: str = "config.json") -> Weights:
    """A fingerprint of local files, or the commit that was downloaded from the hub."""
    if (path := Path(source).absolute()).exists():
        snapshot = hub_snapshot(path)
        if name := snapshot[1] if snapshot else files_fingerprint(path):
            return Weights(name, _last_change(path))
    else:
        for folder in (setting("download_dir"), None):
            try:
                file = try_to_load_from_cache(source, config, folder, revision)
            except ValueError:  # not a repository's name
                break
            if isinstance(file, str):
                return Weights(Path(file).parent.name)
    refuse(
        f"its weights cannot be identified, because {source} has neither local files nor a "
        f"commit: {HOW_TO_NAME_WEIGHTS}"
    )


def _last_change(path: Path) -> float:
    times = [changed_ns / 1e9 for *_, changed_ns in files_stamp(path)]
    # Older files can come into place through a link that is moved, or a folder that is renamed.
    times += [each.lstat().st_ctime for each in (path, *path.parents) if each.is_symlink()]
    if (folder := path.stat()).st_ctime_ns != folder.st_mtime_ns:
        times.append(folder.st_ctime)
    return max(times)
