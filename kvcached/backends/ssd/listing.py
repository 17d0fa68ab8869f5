"""Finding out which blocks a folder holds: by the index's word and a length, or by the header."""

import contextlib
import logging
import operator
import os
import stat
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress, islice
from typing import TypeVar

import numpy as np
import trio
from xxhash import xxh3_64_intdigest

from kvcached import accel
from kvcached.abc import FormatError, Listing, StartupError, StoredBlock
from kvcached.backends.ssd.folder import identify, is_block_name, name_of
from kvcached.backends.ssd.held import HeldFolder
from kvcached.backends.ssd.names import RetiredNames
from kvcached.errors import NewerFormat
from kvcached.wire import kvb

logger = logging.getLogger(__name__)

_NAMES_AT_ONCE = 4096
_HEADERS_AT_ONCE = 128

_Result = TypeVar("_Result")


class FolderListing(Listing):
    """It removes the block files that are of no use, once it has seen them all."""

    def __init__(self, held: HeldFolder, retired: RetiredNames) -> None:
        self._held = held
        self._retired = retired
        # Hashes of names, at 8 bytes a file where a set would take 70.
        self._confirmed = array("Q")
        self._others: Iterator[list[StoredBlock]] | None = None
        # An abandoned call keeps this, so that the next one cannot overlap it.
        self._thread = trio.CapacityLimiter(1)

    async def confirm(
        self, addresses: Sequence[tuple[bytes, int]], sizes: Sequence[int], locations: Sequence[int]
    ) -> list[bool]:
        names = list(map(name_of, addresses, locations))
        return self._judge(names, sizes, await self._in_thread(partial(self._lengths, names)))

    async def find_more(self) -> list[StoredBlock] | None:
        others, self._others = self._others or self._find_others(), None
        found = await self._in_thread(lambda: next(others, None))
        self._others = others
        return found

    def recover(self, known: Iterable[StoredBlock]) -> Iterator[StoredBlock]:
        """All of it at once, as `SsdStorage.recover`."""
        known = iter(known)
        while batch := list(islice(known, _HEADERS_AT_ONCE)):
            names = [name_of(block.meta.address, block.location) for block in batch]
            sizes = [block.meta.size for block in batch]
            yield from compress(batch, self._judge(names, sizes, self._lengths(names)))
        for found in self._find_others():
            yield from found

    async def _in_thread(self, call: Callable[[], _Result]) -> _Result:
        return await trio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=self._thread)

    def _judge(self, names: list[bytes], sizes: Sequence[int], lengths: list[int]) -> list[bool]:
        wanted = {size: kvb.file_bytes(size) for size in set(sizes)}
        is_whole = [wanted[size] == length for size, length in zip(sizes, lengths, strict=True)]
        self._confirmed.extend(map(xxh3_64_intdigest, compress(names, is_whole)))
        if not all(is_whole):
            self._retired.add(compress(names, map(operator.not_, is_whole)))
        return is_whole

    def _lengths(self, names: list[bytes]) -> list[int]:
        if accel.ENABLED:
            return accel.native.file_lengths(self._held.fd, names)
        return [status.st_size if status else 0 for status in map(self._status, names)]

    def _status(self, name: bytes) -> os.stat_result | None:
        try:
            return os.lstat(name, dir_fd=self._held.fd)
        except OSError:
            return None

    def _find_others(self) -> Iterator[list[StoredBlock]]:
        useless, unreadable = [], 0
        for unconfirmed in self._unconfirmed_names():
            yield []  # The caller may stop here.
            while names := list(islice(unconfirmed, _HEADERS_AT_ONCE)):
                blocks = []
                for name, found in zip(names, _identify_all(names, self._held.fd), strict=True):
                    if isinstance(found, StoredBlock):
                        blocks.append(found)
                    elif isinstance(found, NewerFormat):
                        raise StartupError(
                            f"{self._held.path / os.fsdecode(name)} is from a newer release "
                            f"({found}): upgrade kvcached, or choose another ssd_dir"
                        )
                    elif isinstance(found, FormatError):
                        useless.append(name)
                    else:
                        unreadable += 1
                yield blocks
        # Only now is it certain that no newer release owns this folder.
        self._discard(useless)
        if unreadable:
            path = self._held.path
            logger.warning("cannot read %d block files in %s; left alone", unreadable, path)

    def _unconfirmed_names(self) -> Iterator[Iterator[bytes]]:
        self._confirmed.append(2**64 - 1)  # So that no search ends past the last.
        confirmed = np.frombuffer(self._confirmed, np.uint64).copy()
        confirmed.sort()
        for names in _names_in(self._held.fd):
            hashes = np.fromiter(map(xxh3_64_intdigest, names), np.uint64, len(names))
            # In order, the searches share most of their way through memory.
            order, is_other = hashes.argsort(), np.empty(len(names), bool)
            is_other[order] = confirmed[confirmed.searchsorted(hashes[order])] != hashes[order]
            yield filter(self._is_block_file, sorted(compress(names, is_other.tolist())))

    def _is_block_file(self, name: bytes) -> bool:
        status = self._status(name) if is_block_name(name) else None
        return status is not None and stat.S_ISREG(status.st_mode)

    def _discard(self, names: list[bytes]) -> None:
        if names:
            logger.warning(
                "discarded %d of %d .kvb files in %s that have no header (Cognitora's), "
                "are damaged or were cut short",
                sum(map(self._held.remove, names)),
                len(names),
                self._held.path,
            )


def _names_in(folder_fd: int) -> Iterator[list[bytes]]:
    fd = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder_fd)
    try:
        if accel.ENABLED:
            yield from iter(partial(accel.native.list_folder, fd), [])
        else:
            with os.scandir(fd) as entries:
                names = (os.fsencode(entry.name) for entry in entries)
                yield from iter(lambda: list(islice(names, _NAMES_AT_ONCE)), [])
    finally:
        os.close(fd)


def _identify_all(names: list[bytes], folder_fd: int) -> list[StoredBlock | Exception]:
    """Headers are not in the page cache, so the disk is asked for all before one is awaited."""
    found: dict[bytes, StoredBlock | Exception] = {}
    with contextlib.ExitStack() as files:
        opened: dict[bytes, int] = {}
        for name in names:
            try:
                opened[name] = os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder_fd)
                files.callback(os.close, opened[name])
                os.posix_fadvise(opened[name], 0, kvb.HEADER_BYTES, os.POSIX_FADV_WILLNEED)
            except OSError as error:
                found[name] = error
        for name, fd in opened.items():
            try:
                found[name] = identify(name, fd)
            except (OSError, FormatError) as error:
                found[name] = error
    return [found[name] for name in names]
