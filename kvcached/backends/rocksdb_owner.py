"""Telling whose database lies in `index_dir`, before anything opens or removes it."""

import fcntl
import os
import re
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rocksdict import AccessType, Options, Rdict

from kvcached.abc import StartupError
from kvcached.address import ADDRESS_BYTES

VERSION_KEY = b"kvcached.format"
MARKER = "KVCACHED"
"""An empty file that is made before the database, so that even a wreck is known to be ours."""

_ROCKSDB_FILE = re.compile(
    r"\d{6,}\.(sst|log|blob|dbtmp)|CURRENT|IDENTITY|LOCK|LOG(\.old\.\d+)?|MANIFEST-\d+"
    r"|OPTIONS-\d+(\.dbtmp)?|rocksdict-config\.json"
)
_SEARCHED_BYTES = 1 << 20
# After the model's name: layer, size, time of creation, time of last use, tier.
_COGNITORAS_FIELDS = struct.Struct("<4s3QI")


def rocksdb_files(folder: Path) -> list[str]:
    return [name for name in os.listdir(folder) if _ROCKSDB_FILE.fullmatch(name)]


def has_database(folder: Path) -> bool:
    return bool(set(rocksdb_files(folder)) - {"LOCK", "LOG"})


def is_ours(folder: Path) -> bool:
    """Whether the database is an index of this daemon's, sound or not."""
    with suppress(Exception):  # rocksdict raises nothing narrower, and here it means damage.
        # A marker may have outlived its index, and a damaged manifest may list too few families.
        others = set(_families(folder)) - {"default"}
        if "kv" not in others and (others or any(k != VERSION_KEY for k, _ in _records(folder))):
            return False
    if (folder / MARKER).exists():
        return True
    # The first release made no marker, but its first key shows in the log or in the manifest.
    for name in rocksdb_files(folder):
        if name.startswith("MANIFEST") or name.endswith(".log"):
            with open(folder / name, "rb") as file:
                if VERSION_KEY in file.read(_SEARCHED_BYTES):
                    return True
    return False


def require_cognitoras(folder: Path) -> None:
    """Raise `StartupError` unless the database is an index of Cognitora's that is not in use."""
    try:
        doubt = _doubt(folder)
    except Exception as error:
        doubt = f"it cannot be read ({error})"
    if doubt:
        raise StartupError(
            f"{folder} holds a database that may be another program's, since {doubt}: "
            "choose another kv.index_dir, or empty this one if nothing needs it"
        )


@contextmanager
def linked_copy(folder: Path) -> Iterator[str]:
    """A folder to open read-only in its place: rocksdict writes its own settings even then."""
    with tempfile.TemporaryDirectory() as links:
        for name in rocksdb_files(folder):
            if not name.startswith(("rocksdict", "LO")):
                os.symlink(folder.absolute() / name, f"{links}/{name}")
        yield links


def _doubt(folder: Path) -> str | None:
    with suppress(FileNotFoundError), open(folder / "LOCK", "rb") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return "a running process has it open"
    if _families(folder) != ["default"]:
        return "its column families are neither kvcached's nor Cognitora's"
    if not all(_is_cognitoras_record(*record) for record in _records(folder)):
        return "its records are neither kvcached's nor Cognitora's"
    return None


def _families(folder: Path) -> list[str]:
    return Rdict.list_cf(str(folder), Options(raw_mode=True))


def _records(folder: Path) -> Iterator[tuple[bytes, bytes]]:
    """Those of the default column family."""
    with linked_copy(folder) as links:
        cursor = Rdict(links, Options(raw_mode=True), access_type=AccessType.read_only()).iter()
        cursor.seek_to_first()
        while cursor.valid():
            yield cursor.key(), cursor.value()
            cursor.next()
        cursor.status()


def _is_cognitoras_record(key: bytes, value: bytes) -> bool:
    """An address, and the bincode of a model's name and of fields that repeat its layer."""
    name_end = 8 + int.from_bytes(value[:8], "little")
    return (
        len(key) == ADDRESS_BYTES
        and len(value) == name_end + _COGNITORAS_FIELDS.size
        and _COGNITORAS_FIELDS.unpack_from(value, name_end)[0] == key[-4:]
    )
