"""The few calls of the CUDA driver's API that torch lacks, or makes without the GIL."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

from kvcached.connectors._shared.layout import Table

_LIBRARY = "libcuda.so.1"
_CAPTURE_MODE_RELAXED = 2
_REGISTER_PORTABLE, _REGISTER_DEVICEMAP = 1, 2
_SOURCE_IN_STREAM_ORDER, _SOURCE_IN_ANY_ORDER = 1, 3
# CUDA 13 dropped the argument `failIdx`. Asked for by this version, every driver gives the form
# that has it.
_BATCH_VERSION = 12080
_BatchCopy = ctypes.CFUNCTYPE(
    c_int, *[c_void_p] * 3, c_size_t, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p
)


class DriverError(RuntimeError):
    pass


class _CopyAttributes(ctypes.Structure):
    """`CUmemcpyAttributes`. The hints are for managed memory."""

    _fields_ = (
        ("source_order", c_uint),
        ("source_hint", c_int * 2),
        ("target_hint", c_int * 2),
        ("flags", c_uint),
    )


@functools.cache
def _library(*, keeps_gil: bool) -> Any:
    """A call that returns at once keeps the GIL, which a busy engine is slow to hand back."""
    return (ctypes.PyDLL if keeps_gil else ctypes.CDLL)(_LIBRARY)


def _call(name: str, *arguments: object, keeps_gil: bool = True) -> None:
    _check(name, getattr(_library(keeps_gil=keeps_gil), name)(*arguments))


def _check(name: str, status: int) -> None:
    if status:
        text = c_char_p()
        _library(keeps_gil=True).cuGetErrorName(status, byref(text))
        raise DriverError(f"{name} failed with {(text.value or b'error').decode()} ({status})")


@functools.cache
def _primary_context(index: int) -> c_void_p:
    device, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(device), index)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@contextlib.contextmanager
def on_device(index: int) -> Iterator[None]:
    """Make this thread's calls go to that GPU, and not fail another thread's graph capture."""
    mode = c_int(_CAPTURE_MODE_RELAXED)
    with contextlib.ExitStack() as restore:
        _call("cuCtxPushCurrent_v2", _primary_context(index))
        restore.callback(_call, "cuCtxPopCurrent_v2", byref(c_void_p()))
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))
        restore.callback(_call, "cuThreadExchangeStreamCaptureMode", byref(mode))
        yield


def register(address: int, size: int) -> None:
    """Page-lock host memory, for every GPU."""
    flags = c_uint(_REGISTER_PORTABLE | _REGISTER_DEVICEMAP)
    _call("cuMemHostRegister_v2", c_void_p(address), c_size_t(size), flags, keeps_gil=False)


def unregister(address: int) -> None:
    _call("cuMemHostUnregister", c_void_p(address), keeps_gil=False)


def is_addressable(address: int) -> bool:
    """Whether a kernel finds this registered memory at the host's own address."""
    seen = c_uint64()
    with contextlib.suppress(DriverError):
        _call("cuMemHostGetDevicePointer_v2", byref(seen), c_void_p(address), c_uint(0))
    return seen.value == address


def upload(target: int, source: int, size: int, stream: int) -> None:
    """Queue a copy from page-locked memory to the device."""
    _call(
        "cuMemcpyHtoDAsync_v2", c_uint64(target), c_void_p(source), c_size_t(size), c_void_p(stream)
    )


@functools.cache
def _batch_copy() -> Any:
    found, name = c_void_p(), b"cuMemcpyBatchAsync"
    _call("cuGetProcAddress_v2", name, byref(found), _BATCH_VERSION, c_uint64(0), byref(c_int()))
    if not found.value:
        raise DriverError("this driver has no cuMemcpyBatchAsync, which came with CUDA 12.8")
    return _BatchCopy(found.value)


def copy_batch(descriptors: Table, to_device: bool, stream: int) -> None:
    """Queue the copies of `Layout.descriptors`. The stream must not be the default one."""
    hosts, pages, lengths = (row.ctypes.data for row in descriptors)
    # No work on the stream writes a load's source, so the driver may read that early.
    attributes = _CopyAttributes(_SOURCE_IN_ANY_ORDER if to_device else _SOURCE_IN_STREAM_ORDER)
    status = _batch_copy()(
        *((pages, hosts) if to_device else (hosts, pages)),
        lengths,
        descriptors.shape[1],
        byref(attributes),
        byref(c_size_t(0)),
        1,
        byref(c_size_t()),
        stream,
    )
    _check("cuMemcpyBatchAsync", status)
