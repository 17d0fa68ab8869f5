"""Real faults for files that a test made."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

_FREEZE, _THAW, _SHUT_DOWN = 0xC0045877, 0xC0045878, 0x8004587D


def flip_bit(path, offset):
    with open(path, "r+b") as file:
        byte = os.pread(file.fileno(), 1, offset)[0]
        os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)


@contextlib.contextmanager
def stalled(path):
    """Hold up every `open` of `path`, for 45 s at most. Yields a test of whether one is waiting."""
    fd = os.open(path, os.O_RDONLY)
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # ignored, where SIGIO would kill us
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield lambda: fcntl.fcntl(fd, fcntl.F_GETLEASE) != fcntl.F_WRLCK
    finally:
        os.close(fd)


@contextlib.contextmanager
def mounted(folder, kind, options="rw"):
    """A new file system in a mount namespace of its own, which ends with the test."""
    script = 'mount -t "$0" -o "$1" none "$2" && echo ready && exec cat'
    with _held(["--map-root-user", "sh", "-c", script, kind, options, folder], folder) as path:
        yield path


def beside(path, *command):
    """Run a command in the namespace of a path from `mounted`, with the mount point last."""
    _, _, pid, _, *rest = path.parts
    enter = ["nsenter", "--target", pid, "--user", "--mount", "--preserve-credentials"]
    subprocess.run([*enter, *command, Path("/", *rest)], check=True)


@contextlib.contextmanager
def ext4(folder):
    """As `mounted`, but on a loop device, which takes root. It can be frozen and shut down."""
    image = folder / "image"
    image.touch()
    os.truncate(image, 128 << 20)
    if os.geteuid() or not shutil.which("mkfs.ext4"):
        pytest.skip("a loop device needs root and mkfs.ext4")
    subprocess.run(["mkfs.ext4", "-q", "-b", "4096", image], check=True)
    # It thaws the file system even if the test is killed.
    script = 'mount -o loop "$0" "$1" && echo ready && cat; fsfreeze --unfreeze "$1" 2>/dev/null'
    with _held(["sh", "-c", script, image, folder], folder) as path:
        yield path


@contextlib.contextmanager
def frozen(path):
    """Every write to this `ext4` hangs in the kernel."""
    _control(path, _FREEZE)
    try:
        yield
    finally:
        _control(path, _THAW)


def shut_down(path):
    """From now on this `ext4` answers everything with EIO, as when its device has died."""
    _control(path, _SHUT_DOWN)


def _control(path, request):
    fd = os.open(path, os.O_RDONLY)
    try:
        assert os.fstat(fd).st_dev != os.stat(tempfile.gettempdir()).st_dev, "not the test's own"
        fcntl.ioctl(fd, request, bytes(4))
    finally:
        os.close(fd)


@contextlib.contextmanager
def _held(command, folder):
    with subprocess.Popen(
        ["unshare", "--mount", *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        if holder.stdout.readline() != b"ready\n":
            pytest.skip("this machine does not allow that mount")
        yield Path(f"/proc/{holder.pid}/root{folder}")
