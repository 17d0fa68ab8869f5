"""Checks of the disk, the memory and the process."""

import errno
import mmap
import os
import platform
import resource
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvcached import accel
from kvcached.backends.ram import available_memory, hugetlbfs_page_bytes
from kvcached.backends.ssd.uring import try_ring
from kvcached.block import PAGE_BYTES
from kvcached.config import Config
from kvcached.config.machine import machine_warnings
from kvcached.libc import memory_file
from kvcached.services.api.local.server import MAX_CONNECTIONS
from kvcached.stats import SsdState
from kvcached.tools.doctor.finding import Finding
from kvcached.tools.units import duration, size

_WANTED_DESCRIPTORS = 2 * MAX_CONNECTIONS
_CAP_IPC_LOCK = 14
_MEMORY_FILE_SYSTEMS = ("tmpfs", "hugetlbfs", "ramfs")


def daemon(status: dict[str, Any] | str) -> Iterator[Finding]:
    if sys.version_info >= (3, 14):
        yield Finding("fail", "the daemon does not run on Python 3.14", "use 3.11 to 3.13")
    if isinstance(status, str):
        yield Finding("skip", status)
        return
    stats = status["stats"]
    yield Finding("ok", f"{status['version']}, up for {duration(status['uptime_seconds'])}")
    if stats["fallbacks"]:
        detail = f"it runs on fallbacks: {', '.join(stats['fallbacks'])}"
        yield Finding("warn", detail, "its log gives the cause of each at start-up")
    if stats["ssd_state"] == SsdState.OUT_OF_SERVICE:
        fix = "mend the disk or kv.ssd_dir; the daemon takes it back by itself within 30 s"
        yield Finding("fail", f"the SSD is out of service: {stats['ssd_trouble']}", fix)
    elif stats["ssd_state"] == SsdState.DEGRADED:
        fix = "mend it; it is back within 30 s, or at a restart if it was missing at the start"
        yield Finding("fail", f"a drive is out of service: {stats['ssd_trouble']}", fix)
    elif stats["ssd_state"] == SsdState.FULL:
        fix = "free some room on its file system, or lower kv.ssd_gib"
        yield Finding("warn", f"the SSD is full: {stats['ssd_trouble']}", fix)
    elif stats["ssd_outages"]:
        fix = "its log gives each cause; check the disk's health"
        yield Finding("warn", f"outages of the SSD so far: {stats['ssd_outages']}", fix)
    if stats["index_trouble"]:
        fix = "mend kv.index_dir or free room there; the daemon then rebuilds the index by itself"
        yield Finding("fail", f"the index has failed, so flush does: {stats['index_trouble']}", fix)
    if failures := stats["write_failures"] + stats["read_failures"]:
        fix = "see its log, check the disk's free space and health, and run `kvcached fsck`"
        yield Finding("warn", f"{failures} reads or writes of the SSD have failed", fix)
    if stats["silent_peers"]:
        fix = "`kvcached peers` names them; check that they run, and the firewall"
        yield Finding("warn", f"{stats['silent_peers']} of its peers do not answer", fix)


def settings(config: Config) -> Iterator[Finding]:
    # The daemon creates a folder that does not exist yet.
    warnings = [each for each in machine_warnings(config) if not each.endswith(" yet")]
    for warning in warnings:
        yield Finding("warn", warning, "correct that key, or provide what it names")
    if not warnings:
        yield Finding("ok", str(config.source or "the defaults, as there is no config file"))


def io_uring(config: Config) -> Iterator[Finding]:
    if unused := _unless_files_use(config, "io_uring"):
        yield unused
        return
    if not accel.ENABLED:
        detail = "it needs the accelerator, so the SSD tier uses threads"
        yield Finding("warn", detail, "install Rust and reinstall kvcached")
        return
    try:
        try_ring()
    except OSError as error:
        fix = (
            "run Linux 5.18 or later, `sysctl kernel.io_uring_disabled=0`, and allow "
            "io_uring_setup, io_uring_enter and io_uring_register in the seccomp profile"
        )
        yield Finding("warn", f"refused ({error.strerror}), so the SSD tier uses threads", fix)
    else:
        yield Finding("ok", f"works on Linux {platform.release()}")


def direct_io(config: Config) -> Iterator[Finding]:
    if unused := _unless_files_use(config, "direct_io"):
        yield unused
        return
    for folder in config.kv.ssd_dir:
        yield from _direct_io_in(_existing_part(folder))


def _direct_io_in(folder: Path) -> Iterator[Finding]:
    kind = _file_system(folder)
    fix = "put kv.ssd_dir on a local SSD with ext4 or XFS"
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".kvcached-doctor-") as probe:
            fd = os.open(probe.name, os.O_WRONLY | os.O_DIRECT)
            try:
                os.write(fd, mmap.mmap(-1, PAGE_BYTES))
            finally:
                os.close(fd)
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.EOPNOTSUPP):
            yield Finding("warn", f"{kind} at {folder} refuses it, so I/O is buffered", fix)
        else:
            fix = "set kv.ssd_dir to a folder with free space that the daemon's user can write to"
            yield Finding("fail", f"cannot write in {folder} ({error.strerror})", fix)
        return
    if kind in _MEMORY_FILE_SYSTEMS:
        yield Finding("warn", f"{folder} is on {kind}, so the SSD tier takes memory", fix)
    else:
        yield Finding("ok", f"works on {kind} at {folder}")


def shared_memory(config: Config, is_running: bool) -> Iterator[Finding]:
    kv, path = config.kv, config.kv.ram_path
    if kv.ram_backend != "shm":
        yield Finding("skip", f"the RAM tier is the plugin {kv.ram_backend}")
        return
    try:
        os.close(memory_file("kvcached-doctor"))
    except OSError as error:
        fix = "allow memfd_create in the seccomp profile"
        yield Finding("fail", f"memfd_create is refused ({error.strerror})", fix)
        return
    held = path.stat().st_blocks * 512 if path and path.exists() else 0
    needed, available = 0 if is_running else kv.ram_bytes - held, available_memory()
    folder = _existing_part(path.parent) if path else None
    fix = "lower kv.ram_gib, or raise the container's memory limit"
    if folder and (page := hugetlbfs_page_bytes(folder)):
        pool = Path(f"/sys/kernel/mm/hugepages/hugepages-{page // 1024}kB")
        free, spare = (
            int((pool / f"{n}_hugepages").read_text()) for n in ("free", "nr_overcommit")
        )
        available, fix = (free + spare) * page, "lower kv.ram_gib, or raise vm.nr_hugepages"
        needed += 0 if held or is_running else page  # For the ledger.
    space = os.statvfs(folder) if folder else None
    if needed > available:
        detail = f"kv.ram_gib needs {size(needed)} and {size(available)} is available"
        yield Finding("fail", detail, fix)
    elif space and space.f_blocks and needed > space.f_bavail * space.f_frsize:
        fix = "enlarge it (`mount -o remount,size=`, or Docker's --shm-size), or lower kv.ram_gib"
        yield Finding("fail", f"{folder} has no room for {size(needed)}", fix)
    elif folder and (kind := _file_system(folder)) not in _MEMORY_FILE_SYSTEMS:
        detail = f"kv.ram_path is on {kind}, so every put is also written to a disk"
        yield Finding("warn", detail, "move it to a tmpfs, such as /dev/shm")
    else:
        yield Finding("ok", f"a RAM tier of {size(kv.ram_bytes)}; {size(available)} is available")


def limits(config: Config) -> Iterator[Finding]:
    kv, problems = config.kv, []
    # The daemon raises its soft limit on descriptors by itself.
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= descriptors < _WANTED_DESCRIPTORS:
        fix = "set LimitNOFILE=65536 in the service unit, or `ulimit -Hn 65536`"
        problems.append(Finding("warn", f"only {descriptors} open files are allowed", fix))
    for limit, noun, key, flag in (
        (resource.RLIMIT_AS, "address space", "LimitAS", "-v"),
        (resource.RLIMIT_FSIZE, "a file's size", "LimitFSIZE", "-f"),
        (resource.RLIMIT_MEMLOCK, "locked memory", "LimitMEMLOCK", "-l"),
    ):
        if limit == resource.RLIMIT_MEMLOCK and (kv.transport != "rdma" or is_able(_CAP_IPC_LOCK)):
            continue
        if 0 <= (allowed := resource.getrlimit(limit)[0]) <= kv.ram_bytes:
            detail = f"{noun} is limited to {size(allowed)}, less than the RAM tier needs"
            fix = f"set {key}=infinity in the service unit, or `ulimit {flag} unlimited`"
            problems.append(Finding("fail", detail, fix))
    yield from problems or [Finding("ok", f"{descriptors} open files, and room for the RAM tier")]


def accelerator(config: Config) -> Iterator[Finding]:
    slower = "so copies, digests and QUIC run in Python"
    if accel.ENABLED:
        yield Finding("ok", "the Rust extension is loaded")
    elif os.environ.get("KVCACHED_NATIVE") == "0":
        yield Finding("warn", f"turned off, {slower}", "unset KVCACHED_NATIVE")
    else:
        fix = "install the wheel for this platform, or install again with Rust's cargo on the PATH"
        yield Finding("warn", f"not installed, {slower}", fix)


def is_able(capability: int) -> bool:
    for line in Path("/proc/self/status").read_text().splitlines():
        if line.startswith("CapEff:"):
            return bool(int(line.split()[1], 16) >> capability & 1)
    return False


def _unless_files_use(config: Config, option: str) -> Finding | None:
    kv = config.kv
    if not kv.ssd_bytes:
        return Finding("skip", "there is no SSD tier")
    if kv.ssd_backend != "files":
        return Finding("skip", f"the SSD tier is the plugin {kv.ssd_backend}")
    if kv.plugins.get("files", {}).get(option) is False:
        return Finding("warn", "turned off", f"remove {option} from [kv.plugins.files]")
    return None


def _existing_part(path: Path) -> Path:
    return next(part for part in (path, *path.parents) if os.path.exists(part))


def _file_system(path: Path) -> str:
    real, kind, longest = path.resolve(), "an unknown file system", -1
    for line in Path("/proc/self/mounts").read_text(errors="surrogateescape").splitlines():
        _, escaped, mounted, *_ = line.split(" ")
        point = escaped.replace("\\040", " ")
        if real.is_relative_to(point) and len(point) >= longest:
            kind, longest = mounted, len(point)
    return kind
