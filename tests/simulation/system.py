"""The operating system as a simulated daemon sees it: threads, files, clocks and randomness.

Each replacement acts only for the tasks of a daemon, and leaves the rest of the process alone.
"""

import contextvars
import errno
import itertools
import os
import random
import secrets
import socket
import time
from functools import partialmethod

import numpy.random  # Importing it draws random bits, which must not be a run's.
import outcome
import trio

from kvcached import credentials
from kvcached.libc import libc
from kvcached.services import checksums
from kvcached.services.tiers.objects import copying
from kvcached.services.warm import recovery
from tests.simulation.world import PROCESS

# Their threads do not touch the disk.
_COMPUTING_MODULES = {each.__name__ for each in (checksums, copying, credentials, numpy, recovery)}


def replacements(world):
    """Each is an owner, the name of its attribute, and what to put there."""
    calls = {
        "open": _open,
        "read": _read,
        "readv": _read,
        "write": _write,
        "writev": _write,
        "pwrite": _pwrite,
        "fsync": _fsync,
        "fdatasync": _fsync,
        "unlink": _unlink,
        "replace": _replace,
    }
    return [
        *((os, name, _system_call(getattr(os, name), call)) for name, call in calls.items()),
        (libc, "syncfs", _system_call(libc.syncfs, _syncfs)),
        (socket.socket, "getsockopt", partialmethod(_getsockopt, itertools.count(1))),
        (trio.to_thread, "run_sync", _run_sync),
        (time, "time_ns", _in_daemons(time.time_ns, wall_ns)),
        (time, "time", _in_daemons(time.time, lambda: wall_ns() / 1e9)),
        (time, "monotonic", world.clock.current_time),
        (secrets, "randbits", world.dice.getrandbits),
        (random, "randrange", world.dice.randrange),
    ]


def _getsockopt(self, pids, level, option, *size):
    """Each connection stands for a process of its own."""
    if (level, option, size) == (socket.SOL_SOCKET, socket.SO_PEERCRED, ()):
        return next(pids)
    return socket.SocketType.getsockopt(self, level, option, *size)


def wall_ns():
    return PROCESS.get().machine.wall_ns()


def _in_daemons(real, simulated):
    return lambda *args, **options: (simulated if PROCESS.get() else real)(*args, **options)


def _system_call(real, simulated):
    def call(*args, **options):
        process = PROCESS.get()
        if process is None:
            return real(*args, **options)
        if process.is_dead:
            raise OSError(errno.EIO, "the process has been killed")
        if "dir_fd" in options:
            path = os.path.join(_path_of(options["dir_fd"]), os.fsdecode(args[0]))
            return call(path, *args[1:])
        # The disk's own calls are not the daemon's.
        token = PROCESS.set(None)
        try:
            return simulated(process, lambda: real(*args, **options), *args)
        finally:
            PROCESS.reset(token)

    return call


def _path_of(fd):
    return os.readlink(f"/proc/self/fd/{fd}")


def _on_disk(process, path_or_fd):
    """The file's path, if it is on the faulty disk."""
    path = _path_of(path_or_fd) if isinstance(path_or_fd, int) else os.fsdecode(path_or_fd)
    return path if path.startswith(process.machine.disk.prefix) else None


def _may_die(process):
    process.burn_fuse(is_between_steps=False)
    if process.is_dead:
        raise OSError(errno.EIO, "the process has been killed")


def _open(process, call, name, flags, *_):
    if path := _on_disk(process, name):
        _may_die(process)
        return process.machine.disk.open(call, path, flags, process)
    return call()


def _read(process, call, fd, *_):
    path = _on_disk(process, fd)
    return process.machine.disk.read(call, path, process) if path else call()


def _write(process, call, fd, *_):
    if path := _on_disk(process, fd):
        process.burn_fuse(is_between_steps=False)  # A kill here leaves a part of the bytes.
        return process.machine.disk.write(call, path, process)
    return call()


def _pwrite(process, call, fd, data, offset):
    """The ledger of warm RAM is written so."""
    _may_die(process)
    disk = process.machine.disk
    if disk.odds and offset + len(data) > os.fstat(fd).st_size and disk.strikes("full tmpfs"):
        process.lacked_ledger = True
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return call()


def _fsync(process, call, fd):
    _may_die(process)
    if path := _on_disk(process, fd):
        process.machine.disk.fsync(path)


def _syncfs(process, call, fd):
    _may_die(process)
    process.machine.disk.sync_all(_path_of(fd))


def _unlink(process, call, name):
    if path := _on_disk(process, name):
        _may_die(process)
        return process.machine.disk.unlink(call, path)
    return call()


def _replace(process, call, source, target):
    _may_die(process)
    process.machine.disk.replace(call, os.fsdecode(source), os.fsdecode(target))


async def _run_sync(function, *args, abandon_on_cancel=False, limiter=None, thread_name=None):
    """`trio.to_thread.run_sync` with no thread: simulated time passes, then the call runs."""
    process, borrower = PROCESS.get(), object()
    await trio.lowlevel.checkpoint_if_cancelled()
    if limiter:
        await limiter.acquire_on_behalf_of(borrower)

    async def work():
        try:
            if getattr(function, "__module__", "") in _COMPUTING_MODULES:
                await trio.sleep(process.machine.world.pick(0, 0.001))
            else:
                await process.machine.disk.take_time(process)
            result = outcome.capture(function, *args)
            await trio.lowlevel.cancel_shielded_checkpoint()
            return result
        finally:
            if limiter:
                limiter.release_on_behalf_of(borrower)

    if not abandon_on_cancel:
        with trio.CancelScope(shield=True):
            return (await work()).unwrap()
    report, results = trio.open_memory_channel(1)

    async def thread():
        report.send_nowait(await work())

    trio.lowlevel.spawn_system_task(thread, context=contextvars.copy_context())
    return (await results.receive()).unwrap()
