"""Names LoRA adapters by their files, both where requests arrive and where adapters are loaded."""

import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

from kvcached.connectors._shared.identity import files_fingerprint, files_stamp, fingerprint

_REMEMBERED_FOLDERS = 4096
_hashing = threading.Lock()


def identify(request: Any) -> str | None:
    """What a worker would read now for this `LoRARequest`, or None if that cannot be told."""
    return reading(request)()


def reading(request: Any) -> Callable[[], str | None]:
    """Call this before the adapter is read, and its result after, to name what was read."""
    # Trainers' subclasses carry their tensors with them.
    if type(request).__name__ != "LoRARequest":
        return lambda: None
    folder = Path(request.lora_path).expanduser()
    before = _stamp(folder)

    def name() -> str | None:
        if not before:
            return None
        try:
            with _hashing:
                files = _fingerprint(folder, before)
        except OSError:
            return None
        is_unchanged = files is not None and _stamp(folder) == before
        return fingerprint([files, request.is_3d_lora_weight]) if is_unchanged else None

    return name


def _stamp(folder: Path) -> tuple[object, ...]:
    try:
        return tuple(files_stamp(folder))
    except OSError:
        return ()


@lru_cache(maxsize=_REMEMBERED_FOLDERS)
def _fingerprint(folder: Path, stamp: tuple[object, ...]) -> str | None:
    return files_fingerprint(folder)
