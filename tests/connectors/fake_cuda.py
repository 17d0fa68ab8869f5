"""A stand-in for CUDA, under which a CPU's tensors take the GPU's copy path.

The driver is reached through ctypes with the signatures of `cuda.h`, and refuses what the real one
does. Its DMA is `memmove`, put off until the stream is waited for. The kernel is the real one, in
Triton's interpreter.
"""

import contextlib
import ctypes
import threading
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

import pytest
import torch

from kvcached.connectors._shared import cuda, driver, pages
from kvcached.libc import address_of

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, NOT_REGISTERED = 1, 2, 201, 713
DEVICE = torch.device("cpu", 3)
WORDS = POINTER(c_uint64)
SIGNATURES = {
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuMemHostRegister_v2": (c_void_p, c_size_t, c_uint),
    "cuMemHostUnregister": (c_void_p,),
    "cuMemHostGetDevicePointer_v2": (WORDS, c_void_p, c_uint),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuGetProcAddress_v2": (c_char_p, POINTER(c_void_p), c_int, c_uint64, POINTER(c_int)),
    "batch_v12080": (
        WORDS,
        WORDS,
        WORDS,
        c_size_t,
        POINTER(c_uint),
        WORDS,
        c_size_t,
        WORDS,
        c_void_p,
    ),
}


class ThreadState(threading.local):
    def __init__(self):
        self.contexts, self.capture_mode, self.stream = [], 0, None


class Stream:
    def __init__(self):
        self.cuda_stream, self.queued, self.fences = id(self), [], []

    def wait_event(self, fence):
        self.queued.append(fence)

    def record_event(self):
        return lambda: None

    def synchronize(self):
        while self.queued:
            self.queued.pop(0)()


class Event:
    def __init__(self, blocking):
        pass

    def record(self, stream):
        self.synchronize = stream.synchronize


class FakeCuda:
    """A fence is a function, which runs when a stream gets to it."""

    def __init__(self, patch):
        self.registered, self.allocated, self.streams = {}, {}, {}
        self.registering_threads, self.launches = set(), []
        self.version, self.address_shift = 13000, 0
        self.before_register = lambda: 0
        self._thread, self._interpreting = ThreadState(), threading.Lock()
        for name, arguments in SIGNATURES.items():
            setattr(self, name, CFUNCTYPE(c_int, *arguments)(getattr(self, f"_{name}")))
        patch.setattr(driver, "_library", lambda keeps_gil: self)
        for name in ("_batch_copy", "_primary_context"):
            patch.setattr(driver, name, getattr(driver, name).__wrapped__)
        patch.setattr(cuda, "device_of", lambda tensors: DEVICE)
        patch.setattr(cuda, "_page_locked", self._page_locked)
        patch.setattr(cuda, "_gpus", {})
        patch.setattr(cuda, "_side_streams", {})
        patch.setattr(pages, "_failed_ways", set())
        patch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
        patch.setattr(torch.cuda, "current_stream", self._new_stream)
        patch.setattr(torch.cuda, "Stream", self._new_stream)
        patch.setattr(torch.cuda, "stream", self._on_stream)
        patch.setattr(torch.cuda, "Event", Event)
        self._interpret_kernel(patch)

    def is_pinned(self, start, size):
        """Whether one registration or allocation holds all of it."""
        ranges = [*self.registered.items(), *self.allocated.items()]
        return any(at <= start and start + size <= at + length for at, length in ranges)

    def _interpret_kernel(self, patch):
        triton = pytest.importorskip("triton")
        from kvcached.connectors._shared import kernel
        from kvcached.connectors._shared.packing import kernels

        patch.setenv("TRITON_INTERPRET", "1")
        patch.setattr(kernel, "copy_chunks", triton.jit(kernel.copy_chunks.fn))
        patch.setattr(kernel, "PROGRAMS", 3)
        launch = kernel.launch

        def checked_launch(table, layout, alignment):
            self._thread.stream.synchronize()
            base, _, chunks, blocks = table[:4].tolist()
            for offset in table[4 + 4 * chunks :][:blocks].tolist():
                ends = base + offset, base + offset + layout.block_bytes - 1
                if not all(self.is_pinned(end, 1) for end in ends) or (
                    self.address_shift and base not in self.allocated
                ):
                    pytest.fail("the kernel would fault")
            self.launches.append("kernel")
            with self._interpreting:
                launch(table, layout, alignment)

        patch.setattr(kernel, "launch", checked_launch)
        self._interpret_packing(patch, triton, kernels)

    def _interpret_packing(self, patch, triton, kernels):
        # Functions that kernels call, Triton's own too, were made for a GPU on their import.
        for module in (kernels, triton.language):
            for name, value in list(vars(module).items()):
                if isinstance(value, triton.JITFunction):
                    is_kernel = name in ("pack_blocks", "unpack_tiles")
                    interpreted = triton.jit(value.fn)
                    patch.setattr(module, name, interpreted if is_kernel else interpreted.rewrite())
        # The interpreter takes over the modules that it finds beside a kernel.
        patch.setattr(kernels, "core", triton.language.core, raising=False)
        patch.setattr(kernels, "PROGRAMS", 3)
        launch = kernels.launch

        def checked_launch(table, layout, to_pages):
            self._thread.stream.synchronize()
            base, flags, size, blocks, pieces = table[:5].tolist()
            ends = [flags, flags + blocks - 1]
            for offset in table[9 + 2 * pieces :][: blocks if size else 0].tolist():
                ends += base + offset, base + offset + size - 1
            if not all(self.is_pinned(end, 1) for end in ends):
                pytest.fail("the kernel would fault")
            self.launches.append("unpack" if to_pages else "pack" if size else "check")
            with self._interpreting:
                launch(table, layout, to_pages)

        patch.setattr(kernels, "launch", checked_launch)

    def _page_locked(self, size):
        view = memoryview(torch.empty(size, dtype=torch.uint8).numpy())
        self.allocated[address_of(view)] = size
        return view

    def _new_stream(self, device):
        stream = Stream()
        self.streams[stream.cuda_stream] = stream
        return stream

    @contextlib.contextmanager
    def _on_stream(self, stream):
        before, self._thread.stream = self._thread.stream, stream
        try:
            yield
        finally:
            self._thread.stream = before

    def _is_ready(self):
        return self._thread.contexts[-1:] == [100 + DEVICE.index] and self._thread.capture_mode == 2

    def _cuGetErrorName(self, status, name):
        return INVALID_VALUE

    def _cuDeviceGet(self, device, index):
        device[0] = index
        return 0

    def _cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = 100 + device
        return 0

    def _cuCtxPushCurrent_v2(self, context):
        self._thread.contexts.append(context)
        return 0

    def _cuCtxPopCurrent_v2(self, context):
        context[0] = self._thread.contexts.pop()
        return 0

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self._thread.capture_mode = self._thread.capture_mode, mode[0]
        return 0

    def _cuMemHostRegister_v2(self, address, size, flags):
        if not self._is_ready():
            return INVALID_CONTEXT
        self.registering_threads.add(threading.current_thread().name)
        if status := self.before_register():
            return status
        if flags != 3 or any(
            at < address + size and address < at + n for at, n in self.registered.items()
        ):
            return INVALID_VALUE
        self.registered[address] = size
        return 0

    def _cuMemHostUnregister(self, address):
        if not self._is_ready():
            return INVALID_CONTEXT
        ctypes.string_at(address, 1)  # It must still be mapped.
        return 0 if self.registered.pop(address, None) else NOT_REGISTERED

    def _cuMemHostGetDevicePointer_v2(self, seen, address, flags):
        seen[0] = address + self.address_shift
        return 0

    def _cuMemcpyHtoDAsync_v2(self, target, source, size, stream):
        if not (self._is_ready() and self.is_pinned(source, size)):
            return INVALID_VALUE
        self.streams[stream].queued.append(lambda: ctypes.memmove(target, source, size))
        return 0

    def _cuGetProcAddress_v2(self, name, function, version, flags, outcome):
        if version > self.version:
            return INVALID_VALUE
        if name == b"cuMemcpyBatchAsync" and 12080 <= version < 13000:
            function[0] = ctypes.cast(self.batch_v12080, c_void_p).value
        return 0

    def _batch_v12080(self, targets, sources, sizes, count, attributes, firsts, kinds, _, stream):
        copies = list(zip(targets[:count], sources[:count], sizes[:count], strict=True))
        if not (
            self._is_ready()
            and (kinds, firsts[0]) == (1, 0)
            and attributes[0] in (1, 3)
            and not any(attributes[1:6])
            and all(n and (self.is_pinned(a, n) or self.is_pinned(b, n)) for a, b, n in copies)
        ):
            return INVALID_VALUE
        self.launches.append("dma")
        self.streams[stream].queued.append(lambda: [ctypes.memmove(*copy) for copy in copies])
        return 0
