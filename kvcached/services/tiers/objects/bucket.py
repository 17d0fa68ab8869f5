"""What the object tier needs of an object store."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

MAX_DELETIONS = 1000


class BucketError(OSError):
    """The store failed. The message is fit for logs: it holds no credential."""


class Missing(BucketError):
    """There is no such object."""


class Listed(NamedTuple):
    name: str
    size: int
    written_ns: int
    """Unix time by the store's clock, which is the same for all writers."""


class Page(NamedTuple):
    objects: list[Listed]
    is_last: bool


class Bucket(Protocol):
    """The objects under one prefix. A listing shows every write and deletion that has returned.

    Every call raises `BucketError`, and can be cancelled at once, but may take effect even so.
    """

    async def list(self, folder: str, after: str) -> Page:
        """The next objects in the order of their names."""

    async def read(self, name: str, start: int, end: int) -> memoryview:
        """The result is shorter if the object is."""

    async def write(self, name: str, data: memoryview) -> None:
        """The object appears whole or not at all."""

    async def delete(self, names: Sequence[str]) -> None:
        """Up to `MAX_DELETIONS`, whether or not they exist."""
