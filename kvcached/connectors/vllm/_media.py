"""Names a request's images and sounds by their content."""

import re
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from kvcached.connectors.vllm import _internals

# Callers may name their images instead. An adapter's hash may come first.
_CONTENT_HASH = re.compile(r"([0-9a-f]+:)?content:[0-9a-f]+")
_REMEMBERED_ITEMS = 1 << 16


class Item(NamedTuple):
    """An image or a sound in a prompt."""

    offset: int
    name: bytes | None
    """None if its content cannot be told."""


def is_hashed(config: Any) -> bool:
    """Whether vLLM hashes media, and shows the scheduler their content.

    With its own caches off it only numbers them, from 1 again in each process.
    """
    media = config.model_config.multimodal_config
    if media is None or (media.mm_processor_cache_gb and media.mm_processor_cache_type != "lru"):
        return False
    return bool(config.cache_config.enable_prefix_caching or media.mm_processor_cache_gb)


class Media:
    """Thread-safe.

    Given processor options, what vLLM calls a content hash may be a hash of the caller's own name
    for an image. So the content is hashed here too. vLLM's caches go by its hash alone, so one that
    has stood for two contents is not trusted again.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._contents: OrderedDict[str, str | None] = OrderedDict()

    def items(self, features: Sequence[Any], *, trusted: bool) -> list[Item]:
        return sorted(
            (
                Item(each.mm_position.offset, self._name(each) if trusted else None)
                for each in features
            ),
            key=lambda item: item.offset,
        )

    def _name(self, feature: Any) -> bytes | None:
        identifier, place = feature.identifier, feature.mm_position
        if not _CONTENT_HASH.fullmatch(identifier):
            return None
        if (content := _internals.media_content_hash(feature)) is None:
            return None
        with self._lock:
            is_same = self._contents.pop(identifier, content) == content
            self._contents[identifier] = content if is_same else None
            if len(self._contents) > _REMEMBERED_ITEMS:
                self._contents.popitem(last=False)
        name = f"{feature.modality}:{identifier}:{content}:{place.offset}:{place.length};"
        return name.encode() if is_same else None
