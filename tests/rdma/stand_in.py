"""The daemon, with plain shared memory standing for a GPU's: `python -m tests.rdma.stand_in`.

Soft-RoCE cannot register a dma-buf. This registers a memfd in its place, so that every later step
runs on real verbs. A real dma-buf still goes to the real call.
"""

import mmap
import os
import signal
import sys

from kvcached.libc import address_of
from kvcached.transports.rdma.device import Device

FREEZING_BYTES = 77 * 4096
"""A buffer of this size stops the daemon once it is registered."""

_register_dmabuf = Device.register_dmabuf


def register_dmabuf(device, fd, offset, length):
    if not os.readlink(f"/proc/self/fd/{fd}").startswith("/memfd:"):
        return _register_dmabuf(device, fd, offset, length)
    memory = mmap.mmap(fd, 0)
    region = device.register(address_of(memory) + offset, length)
    region.memory = memory
    if len(memory) == FREEZING_BYTES:
        os.kill(os.getpid(), signal.SIGSTOP)
    return region


if __name__ == "__main__":
    from kvcached.cli import main

    Device.register_dmabuf = register_dmabuf
    sys.exit(main())
