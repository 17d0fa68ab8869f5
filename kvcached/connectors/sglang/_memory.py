"""Where the pages of SGLang's host pools lie, for each class of pool that can be restored."""

import ctypes
from collections.abc import Iterator
from typing import Any

import torch

from kvcached.connectors.sglang._fit import refuse

_PAGE_FIRST = ("page_first", "page_first_direct")
_USUAL = ("layer_first", *_PAGE_FIRST)
# By exact class: a subclass may keep scales or parts of a page in further buffers.
_LAYOUTS = {
    "AsymmetricMHATokenToKVPoolHost": _PAGE_FIRST,
    "DSAIndexerPoolHost": _USUAL,
    "DeepSeekV4PagedHostPool": _USUAL,
    "DeepSeekV4StateHostPool": _USUAL,
    "LogicalHostPool": _USUAL,
    "MHATokenToKOnlyPoolHost": _USUAL,
    "MHATokenToKVPoolHost": (*_USUAL, "page_head"),
    "MHATokenToKVPoolMXFP8Host": ("page_first",),
    "MLATokenToKVPoolHost": _USUAL,
    "MambaPoolHost": _PAGE_FIRST,
    "QSAIndexerPoolHost": _USUAL,
}
# These have no flat page, and give SGLang's other backends addresses instead.
_BY_ADDRESS = ("AsymmetricMHATokenToKVPoolHost", "MHATokenToKVPoolMXFP8Host")


def tensors_of(pool: Any) -> list[torch.Tensor]:
    """The pool's memory, with pages as the first dimension. Raises `Unsupported`."""
    _check(pool)
    match type(pool).__name__:
        case "LogicalHostPool":  # It only numbers the pages that DeepSeek V4's other pools fill.
            return []
        case "MambaPoolHost":
            buffers = pool.get_hybrid_pool_buffer()
            return [each.view(len(each), -1) for each in buffers if each.numel()]
        case "DeepSeekV4PagedHostPool" | "DeepSeekV4StateHostPool" | "QSAIndexerPoolHost":
            return list(pool.kv_buffer) if pool.layout == "layer_first" else [pool.kv_buffer]
        case "AsymmetricMHATokenToKVPoolHost":
            return [_paged(pool, each) for each in pool.kv_buffer]
        case "MHATokenToKVPoolMXFP8Host":
            keys, values = (_paged(pool, each) for each in pool.kv_buffer)
            return [keys, pool.k_scale_host, values, pool.v_scale_host]
        case _:
            return [_by_data_page(pool)]


def head_axis(pool: Any) -> int | None:
    """The dimension of `tensors_of` that counts KV heads, if each head's bytes stand apart."""
    if type(pool).__name__ != "MHATokenToKVPoolHost":
        return None
    if pool._buffer_infos[0].buffers.layout.value != "nhd":
        return None
    return -4 if pool.layout == "page_head" else -2


def check_complete(name: str, pool: Any, tensors: list[torch.Tensor]) -> None:
    """Refuse the pool unless its last page is, by SGLang's own account, just that of `tensors`."""
    last = pool.size // pool.page_size - 1
    parts = [tensor[last].view(torch.uint8) for tensor in tensors]
    original, generator = [part.clone() for part in parts], torch.Generator().manual_seed(0)
    try:
        for part in parts:
            part.random_(generator=generator)
        if page_bytes(pool, last) != b"".join(part.numpy().tobytes() for part in parts):
            refuse(f"the pages of its {name} pool do not lie where they should")
    finally:
        for part, content in zip(parts, original, strict=True):
            part.copy_(content)


def page_bytes(pool: Any, page: int) -> bytes:
    """A page as SGLang gives it to other backends."""
    start = page * pool.page_size
    if type(pool).__name__ not in _BY_ADDRESS:
        return bytes(pool.get_data_page(start).view(torch.uint8).numpy().data)
    addresses, sizes = pool.get_page_buffer_meta(torch.arange(start, start + pool.page_size))
    return b"".join(map(ctypes.string_at, _flat(addresses), _flat(sizes)))


def _check(pool: Any) -> None:
    kind = type(pool).__name__
    if kind not in _LAYOUTS:
        refuse(f"it has a host pool of the class {kind}, whose pages cannot be restored")
    if pool.layout not in _LAYOUTS[kind]:
        refuse(f"--hicache-mem-layout is {pool.layout}, not one of {', '.join(_LAYOUTS[kind])}")
    if getattr(pool, "dcp_size", 1) > 1 or getattr(pool, "storage_pages_per_key", 1) > 1:
        refuse("decode context parallelism spreads a page's tokens over ranks")
    if getattr(pool, "_is_dummy", False) or (
        kind == "MLATokenToKVPoolHost" and pool.kv_buffer is None
    ):
        refuse("this rank's host pool holds no pages of its own")


def _paged(pool: Any, buffer: torch.Tensor) -> torch.Tensor:
    by_token = pool.layout == "page_first"
    return buffer.view(-1, pool.page_size, *buffer.shape[1:]) if by_token else buffer


def _by_data_page(pool: Any) -> torch.Tensor:
    """For a pool whose `get_data_page` gives views, at even distances."""
    count = pool.size // pool.page_size
    first, last = (pool.get_data_page(at * pool.page_size, flat=False) for at in (0, count - 1))
    step = (last.storage_offset() - first.storage_offset()) // max(1, count - 1)
    pages: torch.Tensor = first.as_strided((count, *first.shape), (step, *first.stride()))
    return pages


def _flat(items: list[Any]) -> Iterator[int]:
    for item in items:
        yield from item if isinstance(item, list) else (item,)
