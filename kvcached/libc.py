"""C library calls that Python makes with the GIL held, or that builds such as conda's lack."""

import ctypes
import errno
import fcntl
import mmap
import os

libc = ctypes.CDLL(None, use_errno=True)
_mmap = ctypes.CFUNCTYPE(
    ctypes.c_ssize_t, *[ctypes.c_size_t] * 2, *[ctypes.c_int] * 3, ctypes.c_long, use_errno=True
)(("mmap", libc))

HUGE_PAGE_BYTES = 2 << 20
MAP_NORESERVE = 0x4000
_MAP_FIXED = 0x10
_MADV_POPULATE_READ = 22
_MADV_POPULATE_WRITE = 23
_MADV_COLLAPSE = 25
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK, _F_SEAL_GROW = 1033, 2, 4
_SYS_PIDFD_OPEN = 434
_HUGETLBFS_MAGIC = 0x958458F6


def address_of(buffer: mmap.mmap | memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


def populate(buffer: mmap.mmap | memoryview, start: int, length: int, *, write: bool) -> int:
    """Fault pages in ahead of use. Returns 0 or an errno: EINVAL before Linux 5.14."""
    return _advise(buffer, start, length, _MADV_POPULATE_WRITE if write else _MADV_POPULATE_READ)


def hugetlb_page_bytes(fd: int) -> int:
    """The size of a page if `fd` is on hugetlbfs, whose files are made of whole ones; or 0."""
    status = (ctypes.c_ulong * 32)()  # Room for `struct statfs`, which starts with these two.
    _checked(libc.fstatfs(fd, status))
    kind, page_bytes = status[:2]
    return int(page_bytes) if kind == _HUGETLBFS_MAGIC else 0


def map_for_huge_pages(fd: int, size: int) -> memoryview:
    """Map a file at an address where its huge pages, if it has any, can be mapped whole."""
    if os.fstat(fd).st_size < size:
        raise OSError(errno.EINVAL, f"the file is shorter than {size} bytes")
    if page := hugetlb_page_bytes(fd):
        # The kernel aligns this by itself. It fails if the pool is short, which below would leave
        # a hole in `room` for other mappings to fall into.
        return memoryview(mmap.mmap(fd, size + -size % page))[:size]
    try:
        # The file is mapped over part of this, and goes when it does.
        room = mmap.mmap(-1, size + HUGE_PAGE_BYTES, mmap.MAP_PRIVATE | MAP_NORESERVE)
    except OSError:
        return memoryview(mmap.mmap(fd, size))  # Strict overcommit counts even unused room.
    start = -address_of(room) % HUGE_PAGE_BYTES
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    _checked(_mmap(address_of(room) + start, size, access, flags, fd, 0))
    return memoryview(room)[start : start + size]


def ask_for_huge_pages(buffer: memoryview) -> None:
    _advise(buffer, 0, len(buffer), mmap.MADV_HUGEPAGE)


def fill_with_huge_pages(buffer: memoryview) -> None:
    """Back an empty shared mapping with huge pages, as far as the kernel has them at hand.

    Most systems give shared memory none unless asked in this way, which needs Linux 6.1.
    """
    length = len(buffer) - len(buffer) % HUGE_PAGE_BYTES
    # The kernel collapses only a range that has a page, and on that page's NUMA node.
    for start in range(0, length, HUGE_PAGE_BYTES):
        if populate(buffer, start, mmap.PAGESIZE, write=False):
            return
    # In one call, since each interrupts every core.
    _advise(buffer, 0, length, _MADV_COLLAPSE)


def current_numa_node() -> int:
    """That of the core on which this thread runs."""
    node = ctypes.c_uint()
    if getcpu := getattr(libc, "getcpu", None):  # glibc 2.29
        getcpu(None, ctypes.byref(node))
    return node.value


def memory_file(name: str, size: int | None = None) -> int:
    """A nameless file in memory. A `size` is fixed, so nobody can shrink it under a mapping."""
    fd = _checked(libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))
    if size is not None:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW)
    return fd


def own_process_fd() -> int:
    """A descriptor that becomes readable when this process has ended."""
    return _checked(libc.syscall(ctypes.c_long(_SYS_PIDFD_OPEN), os.getpid(), 0))


def _advise(buffer: mmap.mmap | memoryview, start: int, length: int, advice: int) -> int:
    address = ctypes.c_void_p(address_of(buffer) + start)
    return ctypes.get_errno() if libc.madvise(address, ctypes.c_size_t(length), advice) else 0


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
