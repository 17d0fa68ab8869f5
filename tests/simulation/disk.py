"""A disk beneath the system calls. Its files are real; what a power cut keeps is decided here."""

import errno
import math
import os
from pathlib import Path

import attrs
import trio

from kvcached.block import PAGE_BYTES
from kvcached.services.runtime.pulse import Pulse
from tests.simulation.world import Broken

_BLOCK_SUFFIX = ".kvb"


@attrs.define(eq=False)
class _File:
    synced: bytes = b""


def name_of(digest):
    """What the names of a digest's files start with."""
    return digest[:8].hex()


class Disk:
    """A file's content is durable once it is synced, and its name once its folder is."""

    def __init__(self, world, name, kv):
        self.ssd_dirs, self.index_dir = kv.ssd_dir, kv.index_dir
        self.prefix = f"{kv.index_dir.parent}/"
        self._folders = (*self.ssd_dirs, self.index_dir)
        # Of several drives, some may be spared the faults of system calls that the others have.
        self._spared = tuple(str(folder) for folder in self.ssd_dirs[1:] if world.chance(0.5))
        self.odds = {}
        """For each fault, the chance that it strikes a call, and until when."""
        self.stalled_until = -math.inf
        self.changed = Pulse()
        self.suspect = set()
        """Names of blocks with a copy that may be unsound, though nobody can know it."""
        self.on_damage = self.on_last_removed = lambda name: None
        self.on_namesake_removed = lambda digest: None
        """For a block's last file, while those of digests that start alike remain."""
        self.stranded = set()
        """Files that the disk refused to remove, or to show at start-up."""
        self._world = world
        self._name = name
        self._cap_bytes = kv.ssd_bytes
        self._latency_seconds = world.pick(0.0001, 0.002, 0.03)
        self._files = {}
        self._durable_names = {}

    def heal(self):
        self.odds.clear()
        self.stalled_until = -math.inf
        self.changed.fire()

    def strikes(self, fault, path=""):
        if path.startswith(self._spared):
            return False
        probability, until = self.odds.get(fault, (0, -math.inf))
        if trio.current_time() < until and self._world.chance(probability):
            self._world.struck(fault, self._name)
            return True
        return False

    async def take_time(self, process):
        """What one call takes. A kill ends the wait."""
        done_at = trio.current_time() + self._latency_seconds * self._world.dice.random()
        if self.stalled_until > done_at:
            self._world.struck("disk stall", self._name)
        while not process.is_dead and trio.current_time() < max(done_at, self.stalled_until):
            with trio.move_on_at(max(done_at, self.stalled_until)):
                await self.changed.wait()

    def block_files(self):
        paths = (path for folder in self.ssd_dirs for path in _files_in(folder))
        return [path for path in paths if path.endswith(_BLOCK_SUFFIX)]

    def has_synced(self, name):
        """Whether a file of this block would outlast a power cut."""
        prefix = tuple(f"{folder}/{name}" for folder in self.ssd_dirs)
        return any(f.synced for path, f in self._durable_names.items() if path.startswith(prefix))

    # System calls. `call` is the real one, with its arguments bound.

    def open(self, call, path, flags, process):
        if flags & os.O_CREAT:
            self._refuse_if("read-only file system", errno.EROFS, path)
        elif path.endswith(_BLOCK_SUFFIX):
            self._withhold_if("failed open", path, process)
        return call()

    def read(self, call, path, process):
        self._withhold_if("failed read", path, process)
        return call()

    def write(self, call, path, process):
        self._refuse_if("full disk", errno.ENOSPC, path)
        self._refuse_if("failed write", errno.EIO, path)
        written = call()
        if path.endswith(_BLOCK_SUFFIX):
            self.stranded.discard(path)
            if not process.has_missed_a_drive:
                self._check_cap()
            written = self._spoil_write(path, written, process)
            os.utime(path, ns=(process.machine.wall_ns(),) * 2)
        return written

    def fsync(self, path):
        self._refuse_if("failed sync", errno.EIO, path)
        if os.path.isdir(path):
            self._sync_names(path)
        elif os.path.exists(path):
            self._file(path).synced = _read(path)

    def sync_all(self, path):
        self._refuse_if("failed sync", errno.EIO, path)
        # The index shares the first drive's file system.
        for folder in (path, self.index_dir) if path == str(self.ssd_dirs[0]) else (path,):
            for name in _files_in(folder):
                self._file(name).synced = _read(name)
            self._sync_names(str(folder))

    def unlink(self, call, path):
        if self.strikes("failed unlink", path):
            self.stranded.add(path)
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        digest = _digest_in(path) if os.path.exists(path) else None
        call()
        self._files.pop(path, None)
        if path.endswith(_BLOCK_SUFFIX):
            name = Path(path).name[:16]
            if not (namesakes := [file for file in self.block_files() if name in file]):
                self.on_last_removed(name)
            elif digest not in map(_digest_in, namesakes):
                self.on_namesake_removed(digest)

    def replace(self, call, source, target):
        call()
        self._files[target] = self._file(source)
        del self._files[source]

    # What happens to files at rest.

    def rot(self, fault):
        paths = self.block_files()
        if not paths:
            return
        path, dice = self._world.dice.choice(paths), self._world.dice
        content = bytearray(_read(path))
        self._world.struck(fault, f"{self._name} {Path(path).name}")
        self._damage(path)
        if fault == "removed file":
            os.unlink(path)
            self._files.pop(path, None)
        elif fault == "misdirected write":
            other = _read(dice.choice(paths))[: len(content)]
            _rewrite(path, other + content[len(other) :])
        elif content:
            # Most of a small block's file is padding, so aim at the start of a page.
            at = dice.randrange(len(content)) // PAGE_BYTES * PAGE_BYTES + dice.randrange(64)
            content[min(at, len(content) - 1)] ^= 1 << dice.randrange(8)
            _rewrite(path, content)

    def wipe_index_dir(self):
        for path in _files_in(self.index_dir):
            os.unlink(path)
            self._files.pop(path, None)
        self._sync_names(str(self.index_dir))

    def cut_power(self):
        present = {p: self._file(p) for f in self._folders for p in _files_in(f)}
        self._files = {}
        for path in sorted({*present, *self._durable_names}):
            now, before = present.get(path), self._durable_names.get(path)
            if now is not before and self._world.chance(0.6):
                self._world.struck("unsynced name undone", f"{self._name} {Path(path).name}")
                now = before
                self._put_back(path, before)
            elif now and (content := _read(path)) != now.synced:
                self._lose_unsynced(path, content, now.synced)
            if now:
                self._files[path] = _File(_read(path))
        self._durable_names = dict(self._files)

    def _put_back(self, path, file):
        if file is None:
            os.unlink(path)
        else:
            _rewrite(path, file.synced)

    def _lose_unsynced(self, path, content, synced):
        kept = len(synced) if content.startswith(synced) else 0
        cut = self._world.dice.randint(kept, len(content))
        left = self._world.pick(
            content, synced, content[:cut], content[:cut].ljust(len(content), b"\0")
        )
        if left != content:
            self._world.struck("unsynced data lost", f"{self._name} {Path(path).name}")
            # This is no damage: whatever was promised must have been synced.
            self.suspect.add(Path(path).name[:16])
            _rewrite(path, left)
            # But of two drives' copies of one block, start-up cannot tell which is the torn one.
            name, folders = Path(path).name[:16], map(Path, self.block_files())
            if len({file.parent for file in folders if file.name.startswith(name)}) > 1:
                self.on_damage(name)

    def _spoil_write(self, path, written, process):
        """Returns the count of bytes that the caller hears of."""
        cut = self._world.dice.randrange(written)
        if process.is_dead or self.strikes("short write", path):
            os.truncate(path, cut)
            return cut
        if self.strikes("torn write", path):
            self._damage(path)
            os.truncate(path, cut)
            os.truncate(path, written)
        elif self.strikes("lost write", path):
            self._damage(path)
            os.truncate(path, 0)
        return written

    def _check_cap(self):
        used = sum(os.stat(p).st_size for p in self.block_files() if p not in self.stranded)
        if used > self._cap_bytes:
            self._world.fail(Broken.LEAK, f"{self._name} has {used} bytes of files, over its cap")

    def _refuse_if(self, fault, code, path):
        if self.strikes(fault, path):
            raise OSError(code, os.strerror(code))

    def _withhold_if(self, fault, path, process):
        if self.strikes(fault, path):
            self._damage(path)
            if not (process.is_ready and process.has_listed):
                self.stranded.add(path)
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def _damage(self, path):
        self.suspect.add(Path(path).name[:16])
        self.on_damage(Path(path).name[:16])

    def _file(self, path):
        return self._files.setdefault(path, _File())

    def _sync_names(self, folder):
        others = self._durable_names.items()
        self._durable_names = {p: file for p, file in others if os.path.dirname(p) != folder}
        self._durable_names |= {path: self._file(path) for path in _files_in(folder)}


def _files_in(folder):
    try:
        return [f"{folder}/{name}" for name in sorted(os.listdir(folder))]
    except FileNotFoundError:
        return []


def _read(path):
    with open(path, "rb", buffering=0) as file:
        return file.read()


def _digest_in(path):
    return _read(path)[24:56]


def _rewrite(path, content):
    """It keeps the file's time, which would otherwise come from the real clock."""
    mtime_ns = os.stat(path).st_mtime_ns if os.path.exists(path) else 0
    with open(path, "wb", buffering=0) as file:
        file.write(content)
    os.utime(path, ns=(mtime_ns, mtime_ns))
