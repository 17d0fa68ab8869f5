"""Fingerprints of the things that decide what a model's KV bytes are."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from blake3 import blake3

# Weights, configuration and model code. Logs and model cards change without changing the model.
_MODEL_SUFFIXES = frozenset(
    (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".tensors", ".npz", ".json", ".py")
)
_HUB_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/([0-9a-f]{40})")


def fingerprint(value: object) -> str:
    """A short name for JSON-like data, the same in every process."""
    text = json.dumps(value, sort_keys=True, default=_plain)
    return blake3(text.encode()).hexdigest(16)


def config_fingerprint(config: Any) -> str:
    """Names a transformers configuration, wherever it was loaded from."""

    def without_origin(fields: dict[str, object]) -> dict[str, object]:
        origin = ("_name_or_path", "transformers_version")
        return {name: value for name, value in fields.items() if name not in origin}

    text = json.dumps(config.to_dict(), default=_plain)
    return fingerprint(json.loads(text, object_hook=without_origin))


def files_fingerprint(path: Path) -> str | None:
    """Names a model or an adapter on disk by its whole content. None if there is nothing."""
    hashes = {}
    for name, file in _model_files(path).items():
        hasher = blake3(max_threads=blake3.AUTO)
        with file.open("rb") as stream:
            while chunk := stream.read(16 << 20):
                hasher.update(chunk)
        hashes[name] = hasher.hexdigest()
    return fingerprint(hashes) if hashes else None


def files_stamp(path: Path) -> list[tuple[str, int, int, int]]:
    """Cheap, and changes whenever `files_fingerprint` may have."""
    found = ((name, file.stat()) for name, file in _model_files(path).items())
    return [(name, stat.st_ino, stat.st_size, stat.st_ctime_ns) for name, stat in found]


def hub_snapshot(path: Path) -> tuple[str, str] | None:
    """The repository and the commit, if `path` is a snapshot in the Hugging Face cache."""
    if not (found := _HUB_SNAPSHOT.fullmatch(str(path.resolve()))):
        return None
    # The cache links every file or none, so a mixture means that someone has saved into it.
    is_untouched = len({file.is_symlink() for file in _model_files(path).values()}) == 1
    return (found[1].replace("--", "/"), found[2]) if is_untouched else None


def _model_files(path: Path) -> dict[str, Path]:
    if not path.is_dir():
        return {path.name: path} if path.is_file() else {}
    names = {file.name for file in path.iterdir() if file.suffix in _MODEL_SUFFIXES}
    # Subfolders often hold other checkpoints, so only the shards that an index names count there.
    for index in [path / name for name in names if name.endswith(".index.json")]:
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            names.update(map(str, json.loads(index.read_bytes())["weight_map"].values()))
    return {name: path / name for name in sorted(names) if (path / name).is_file()}


def _plain(value: object) -> object:
    # A set's order differs between processes.
    return sorted(map(repr, value)) if isinstance(value, set | frozenset) else repr(value)
