"""LMCache's objects as pages of the shared copy path."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch

from kvcached import InvalidRequest
from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.pages import Pages
from kvcached.libc import address_of


def pages_of(objects: Sequence[Any], pack: bool) -> tuple[Pages, list[int]]:
    """Pages that overlap, so that one starts at each of these objects of one layout, and which.

    They span the memory between the objects too, so only the numbered ones may be touched.
    """
    buffers = [memoryview(each.byte_array).cast("B") for each in objects]
    starts, size = list(map(address_of, buffers)), len(buffers[0])
    if any(len(buffer) != size for buffer in buffers):
        raise InvalidRequest("LMCache's objects of one layout differ in size")
    first, metadata = min(starts), objects[0].metadata
    step = math.gcd(size, *(start - first for start in starts))
    span = (ctypes.c_uint8 * (max(starts) - first + size)).from_address(first)
    pages = torch.frombuffer(span, dtype=torch.uint8).unfold(0, size, step)
    if set(metadata.dtypes or [metadata.dtype]) == {torch.bfloat16} and step % 2 == 0:
        pages = pages.view(torch.bfloat16)
    return transfer.pages_of([pages], pack=pack), [(start - first) // step for start in starts]


def self_test(pack: bool) -> None:
    """On pages of its own, since L1's are not the adapter's to write."""
    pages = torch.zeros(3, 1 << 15, dtype=torch.bfloat16)
    transfer.self_test(transfer.pages_of([pages], pack=pack), range(len(pages)))
