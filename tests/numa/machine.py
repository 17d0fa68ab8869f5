"""A daemon on two NUMA nodes, on plain memory and on hugetlbfs. `make test-numa` runs this.

It sets aside huge pages and mounts a file system, so it is only for the guest.
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from kvcached.abc import StorageSettings
from kvcached.backends.ram import SharedMemory
from kvcached.errors import StartupError
from kvcached.libc import address_of, libc
from kvcached.services.warm.shrink import release_pages
from tests.local.blocks import MIB, chain
from tests.support import Daemon, daemon

SIZE = 97 * MIB  # Not a whole number of huge pages.
_SYS_GET_MEMPOLICY, _NODE_OF_ADDRESS = 239, 3


def node_of(address):
    """Where the kernel says that the page is."""
    node, long = ctypes.c_int(-1), ctypes.c_long
    arguments = ctypes.byref(node), None, long(0), long(address), long(_NODE_OF_ADDRESS)
    assert libc.syscall(long(_SYS_GET_MEMPOLICY), *arguments) == 0
    return node.value


def check_spread(path):
    ram = SharedMemory(StorageSettings(SIZE, path))
    ram.prefault(lambda _: None)
    assert set(ram.numa_nodes) == {0, 1}
    for node, span in ram.numa_nodes.items():
        assert len(span) > SIZE // 3
        assert {node_of(address_of(ram.buffer) + at) for at in span[:: MIB // 4]} == {node}
    ram.close()


def check_puts_stay_on_their_node(cache):
    for node in (1, 0):  # The guest has one core on each, of the same number.
        os.sched_setaffinity(0, {node})
        scope, digests, blocks = chain(f"node{node}", 8, MIB)
        assert cache.put(scope, digests, blocks) == 8
        with cache.view(digests) as views:
            arena = cache._link.latest.mapping.arena
            assert views == blocks
            for block in blocks:
                (at,) = [at for at in range(0, SIZE, MIB) if arena[at : at + 32] == block[:32]]
                assert node_of(address_of(arena) + at) == node
    os.sched_setaffinity(0, {0, 1})


def main():
    assert os.environ.get("KVCACHED_TEST_RDMA") == "emulated", "run `make test-numa`"
    daemon.PATIENCE_SECONDS = 900
    daemon.wait_until.__defaults__ = "the condition", 900
    check_spread(None)
    print("ok: plain memory is spread over the nodes", flush=True)

    folder = Path(tempfile.mkdtemp())
    subprocess.run(["/busybox", "mount", "-t", "hugetlbfs", "none", folder], check=True)
    path = folder / "arena"
    try:
        SharedMemory(StorageSettings(SIZE, path))
        sys.exit("an arena was made with no huge pages")
    except StartupError as error:
        print("ok:", error, flush=True)
    Path("/proc/sys/vm/nr_hugepages").write_text("128")
    check_spread(path)
    release_pages(path, 33 * MIB, [])
    assert path.stat().st_blocks * 512 == 34 * MIB
    path.unlink()
    print("ok: hugetlbfs is spread over the nodes, and shrinks", flush=True)

    settings = {"ram_gib": SIZE / 2**30, "ram_path": path, "ssd_gib": 0, "index": "memory"}
    with Daemon(**settings) as served:
        with served.client(timeout=120) as cache:
            check_puts_stay_on_their_node(cache)
        print("ok: puts on hugetlbfs stay on their node", flush=True)
        _, digests, blocks = chain("node1", 8, MIB)
        assert served.restart(kill=True).client(timeout=120).get(digests) == blocks
        print("ok: they outlive a kill", flush=True)


if __name__ == "__main__":
    main()
