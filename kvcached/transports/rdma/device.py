"""An open RDMA device, and the memory registered with it."""

import contextlib
import errno
import resource
from collections.abc import Iterator
from typing import Any

from kvcached.abc import Lease
from kvcached.errors import PeerError, StartupError
from kvcached.libc import address_of
from kvcached.transports.rdma import bindings
from kvcached.transports.rdma.options import Options
from kvcached.transports.rdma.ports import Port
from kvcached.transports.rdma.windows import Windows

# Lets the NIC's writes to host memory pass each other on the bus. Older pyverbs has no name for it.
_RELAXED_ORDERING = 1 << 20


class VerbsError(PeerError):
    """The device refused a call or failed a transfer."""

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.code = code


@contextlib.contextmanager
def verbs_errors() -> Iterator[None]:
    try:
        yield
    except (bindings.load().PyverbsError, OSError) as error:
        raise VerbsError(str(error), getattr(error, "error_code", None)) from None


class Region:
    """Registered memory. Its keys work only on its device's pairs."""

    def __init__(self, device: "Device", handle: Any, address: int) -> None:
        self._device = device
        self.handle = handle
        self.address = address
        self.local_key: int = handle.lkey
        self.remote_key: int = handle.rkey
        device.regions += 1
        device.registrations += 1

    def close(self) -> None:
        """Revoke both keys. Closing twice is fine."""
        if self.handle is not None:
            self.handle.close()
            self.handle = None
            self._device.regions -= 1


class Device:
    """A port of a device, with the arena registered once. No peer may write to that.

    With memory windows, a peer reads only through those. Without, it gets the arena's own key.
    """

    def __init__(self, port: Port, options: Options, memory: memoryview) -> None:
        self.verbs = verbs = bindings.load()
        self.port = port
        self.options = options
        self.regions = 0
        self.registrations = 0
        """How many regions there have ever been."""
        self.pairs = 0
        self.memory = memory
        try:
            with verbs_errors():
                self.context = self.verbs.Context(name=port.device)
                self.domain = self.verbs.PD(self.context)
                limits = self.context.query_device()
            self.read_depth: int = min(16, limits.max_qp_rd_atom, limits.max_qp_init_rd_atom)
            self.windows = Windows(self.domain) if self._offers_windows(limits) else None
            lending = verbs.IBV_ACCESS_MW_BIND if self.windows else verbs.IBV_ACCESS_REMOTE_READ
            self.arena = self.register(
                address_of(memory), memory.nbytes, lending | _RELAXED_ORDERING
            )
        except VerbsError as error:
            raise self.explain(error) from None

    def _offers_windows(self, limits: Any) -> bool:
        kinds = self.verbs.IBV_DEVICE_MEM_WINDOW_TYPE_2A | self.verbs.IBV_DEVICE_MEM_WINDOW_TYPE_2B
        return bool(limits.device_cap_flags & kinds and limits.max_mw)

    def explain(self, error: VerbsError) -> StartupError:
        limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
        if error.code in (errno.ENOMEM, errno.EPERM) and limit != resource.RLIM_INFINITY:
            return StartupError(
                f"RDMA must lock more than the RAM tier's {self.memory.nbytes} bytes for each "
                f"port, and the limit on locked memory is {limit}: set LimitMEMLOCK=infinity in "
                "the service unit, run `ulimit -l unlimited`, or see docs/rdma.md for a container"
            )
        return StartupError(
            f"{self.port} cannot serve reliable-connected pairs over the RAM tier ({error}): lower "
            "ram_gib, keep ram_path on tmpfs, check device and pkey_index in [kv.plugins.rdma], "
            'or set transport = "quic"'
        )

    def locate(self, lease: Lease) -> int:
        """The address of a lease's first byte."""
        if not 0 <= lease.offset <= self.memory.nbytes - lease.meta.size:
            raise ValueError(f"the lease of {lease.meta.address} lies outside the RAM tier")
        return self.arena.address + lease.offset

    def register(self, address: int, length: int, further_access: int = 0) -> Region:
        """Let the NIC read and fill this range for us."""
        access = self.verbs.IBV_ACCESS_LOCAL_WRITE | further_access
        with verbs_errors():
            return Region(
                self, self.verbs.MR(self.domain, length, access, address=address), address
            )

    def register_dmabuf(self, fd: int, offset: int, length: int) -> Region:
        """Let the NIC fill part of a dma-buf for us. pyverbs addresses it by its offsets."""
        access = self.verbs.IBV_ACCESS_LOCAL_WRITE
        with verbs_errors():
            return Region(
                self, self.verbs.DmaBufMR(self.domain, length, access, fd, offset), offset
            )

    def close(self) -> None:
        if self.windows:
            self.windows.close()
        self.arena.close()
        self.domain.close()
        self.context.close()
