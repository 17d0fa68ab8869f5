"""The kernel's io_uring queues, as far as block files need them.

The `liburing` package is no substitute: it never releases a memoryview that it is given, which
leaks on every read and keeps the arena mapped, and it holds the GIL in the kernel.
"""

import ctypes
import errno
import mmap
import os
import platform
import struct
import threading
from array import array

READV, WRITEV, CANCEL, OPEN, CLOSE, UNLINK = 1, 2, 14, 18, 19, 36
FIXED_FILE, LINK, HARD_LINK, ASYNC, SILENT_SUCCESS = 1, 4, 8, 16, 64

_SETUP, _ENTER, _REGISTER = 425, 426, 427
_MACHINES = ("x86_64", "aarch64")
_SETUP_SUBMIT_ALL = 1 << 7  # Linux 5.18, which has everything else that is used here
_REGISTER_FILES, _REGISTER_MAX_WORKERS = 2, 19
_SQES_OFFSET = 0x10000000

# Entry counts and flags, then the offsets of each queue's head, tail and entries.
_PARAMS = struct.Struct("<III28x II16xI12x II12xI16x")
# opcode, flags, fd, file offset, address, length, the operation's flags, tag, file slot + 1
_SQE = struct.Struct("<BB2xiQQIIQ4xI16x")
_CQE = struct.Struct("<Qi4x")
_U32_MASK = 2**32 - 1

_syscall = ctypes.CDLL(None, use_errno=True).syscall
_syscall.restype = ctypes.c_long
_syscall.argtypes = [ctypes.c_long] * 7


def _call(number: int, *arguments: int) -> int:
    result: int = _syscall(number, *arguments, *(0,) * (6 - len(arguments)))
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def operation(
    tag: int,
    opcode: int,
    flags: int,
    fd: int,
    address: int = 0,
    length: int = 0,
    op_flags: int = 0,
    slot: int = -1,
    offset: int = 0,
) -> bytes:
    return _SQE.pack(opcode, flags, fd, offset, address, length, op_flags, tag, slot + 1)


class Ring:
    """A ring with `files` file slots. Its user keeps at most `entries` operations unfinished.

    It keeps `kept_fd` open until its last operation has ended, even after the process has.
    """

    def __init__(self, entries: int, files: int, workers: int, kept_fd: int = -1) -> None:
        if platform.machine() not in _MACHINES:
            raise OSError(errno.ENOSYS, f"not supported on {platform.machine()}")
        params = array("B", _PARAMS.pack(0, 0, _SETUP_SUBMIT_ALL, 0, 0, 0, 0, 0, 0))
        self.fd = _call(_SETUP, entries, params.buffer_info()[0])
        """Readable while completions wait."""
        self._sq_size, self._cq_size, _, *offsets = _PARAMS.unpack(params)
        _, self._sq_tail, order, self._cq_head, self._cq_tail, _ = (at // 4 for at in offsets)
        self._cqes_at = offsets[-1]
        try:
            slots, limits = array("i", [-1] * files + [kept_fd]), array("I", [workers, workers])
            _call(_REGISTER, self.fd, _REGISTER_FILES, slots.buffer_info()[0], len(slots))
            _call(_REGISTER, self.fd, _REGISTER_MAX_WORKERS, limits.buffer_info()[0], 2)
            length = max(4 * (order + self._sq_size), self._cqes_at + self._cq_size * _CQE.size)
            self._queues = mmap.mmap(self.fd, length)
            self._sqes = mmap.mmap(self.fd, self._sq_size * _SQE.size, offset=_SQES_OFFSET)
        except OSError:
            os.close(self.fd)
            raise
        self._words = memoryview(self._queues).cast("I")
        self._words[order : order + self._sq_size] = array("I", range(self._sq_size))
        self._pushed = self._submitted = 0
        self.queued = bytearray()
        """Operations for the next `submit`."""
        self._fence = threading.Lock()

    def submit(self) -> bool:
        """Hand over what is queued. False if the kernel is short of memory: call again later."""
        while self.queued:
            at = self._pushed % self._sq_size * _SQE.size
            part = self.queued[: len(self._sqes) - at]
            self._sqes[at : at + len(part)] = part
            self._pushed += len(part) // _SQE.size
            del self.queued[: len(part)]
        if self._submitted < self._pushed:
            self._words[self._sq_tail] = self._pushed & _U32_MASK
            try:
                self._submitted += _call(_ENTER, self.fd, self._pushed - self._submitted)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EBUSY, errno.EINTR, errno.ENOMEM):
                    raise
        return self._submitted == self._pushed

    def reap(self) -> list[tuple[int, int]]:
        """The tag and result of each operation that has finished. An error is `-errno`."""
        head, tail = self._words[self._cq_head], self._words[self._cq_tail]
        # Python has no load-acquire. A release and then an acquire order the loads on ARM too.
        for _ in range(2):
            self._fence.acquire()
            self._fence.release()
        start, count = head % self._cq_size, (tail - head) & _U32_MASK
        wrapped = max(0, start + count - self._cq_size)
        raw = self._completions(start, count - wrapped) + self._completions(0, wrapped)
        self._words[self._cq_head] = tail
        return list(_CQE.iter_unpack(raw))

    def close(self) -> None:
        if not self._queues.closed:
            self._words.release()
            self._queues.close()
            self._sqes.close()
            os.close(self.fd)

    def _completions(self, start: int, count: int) -> bytes:
        at = self._cqes_at + start * _CQE.size
        return self._queues[at : at + count * _CQE.size]
