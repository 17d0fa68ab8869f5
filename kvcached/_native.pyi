from collections.abc import Sequence
from typing import Self, final

from _typeshed import ReadableBuffer, WriteableBuffer

def digest_chain(
    parent: bytes, block_size: int, token_ids: list[int], extras: dict[int, bytes]
) -> list[bytes]: ...
def copy_in(
    arena: WriteableBuffer, offsets: Sequence[int], blocks: Sequence[ReadableBuffer], skip: int
) -> list[int]: ...
def copy_out(
    arena: ReadableBuffer, offsets: Sequence[int], targets: Sequence[WriteableBuffer]
) -> None: ...
def copy_pages(
    arena: ReadableBuffer,
    offsets: Sequence[int],
    pages: Sequence[int],
    runs: ReadableBuffer,
    to_pages: bool,
) -> None:
    """`runs` holds bare addresses. The caller vouches for them and for the page numbers."""

def pack_pages(
    arena: WriteableBuffer,
    offsets: Sequence[int],
    pages: Sequence[int],
    runs: ReadableBuffer,
    size: int,
) -> list[int]:
    """As `copy_pages`, into packed blocks of `size` bytes. Returns the pages that did not fit."""

def unfit_pages(pages: Sequence[int], runs: ReadableBuffer) -> list[int]:
    """What `pack_pages` would return."""

def unpack_pages(
    arena: ReadableBuffer, offsets: Sequence[int], pages: Sequence[int], runs: ReadableBuffer
) -> list[int]:
    """As `copy_pages`, from packed blocks. Returns the pages of those that were malformed."""

def checksums(
    arena: ReadableBuffer, offsets: Sequence[int], sizes: Sequence[int], skip: int
) -> list[int]: ...

@final
class SharedTable:
    """`kvcached.client.table.TableReader`'s walks. `match` and `read` return a `Stop`'s index."""

    def __new__(
        cls,
        version: int,
        memory: ReadableBuffer,
        arena: ReadableBuffer,
        buckets: int,
        entries_offset: int,
        capacity: int,
    ) -> Self: ...
    def match(self, digests: Sequence[bytes], layer: int, run: list[int]) -> int: ...
    def read(
        self,
        digests: Sequence[bytes],
        start: int,
        layer: int,
        whole: bool,
        out: list[bytes | None] | Sequence[memoryview],
        run: list[int],
    ) -> int: ...
    def sized_places(
        self, digests: Sequence[bytes], least: int, most: int
    ) -> tuple[list[int], list[int], list[int], list[int]]:
        """Numbers, generations, offsets and sizes of the leading blocks of such a size in RAM."""
    def unchanged(self, numbers: Sequence[int], generations: Sequence[int]) -> int:
        """How many leading blocks are still what and where `sized_places` found them."""

@final
class Hits:
    def __new__(
        cls,
        table: SharedTable,
        touches: WriteableBuffer,
        epoch: int,
        clock_offset: float,
        silence_seconds: float,
    ) -> Self: ...
    def fill(
        self, digests: object, buffers: object, layer: object, first_layer: object
    ) -> tuple[int, list[int], int, int, float] | None:
        """`Client.get_into`, and the use to report. None unless it was a plain hit throughout."""

def file_lengths(folder: int, names: Sequence[bytes]) -> list[int]:
    """The length of each file, or 0 if it cannot be had."""

def list_folder(folder: int) -> list[bytes]:
    """The next names in an open folder, or none at its end."""

@final
class FileRing:
    """One folder's io_uring and the thread that drives it. Calls are named by tickets.

    A call's buffers stay in use until `collect` has returned its ticket, even after `cancel`.
    """

    def __new__(cls, folder: int, kept: int, depths: tuple[int, int, int]) -> Self:
        """`kept` stays open until the last operation has ended, even after the process has.

        `depths` bounds the reads, writes and unlinks in flight. Raises `OSError` if it is refused.
        """
    def fileno(self) -> int:
        """Readable when `collect` has news."""
    def transfer(
        self,
        names: Sequence[bytes],
        flags: int,
        metas: Sequence[bytes],
        pages: Sequence[memoryview],
    ) -> int:
        """Start to write the files if `flags` has O_WRONLY, or else to read them."""
    def unlink(self, names: Sequence[bytes]) -> int: ...
    def cancel(self, ticket: int) -> None:
        """Start no more of its files, and interrupt its reads."""
    def collect(self) -> list[tuple[int, list[int], list[int], list[bool]]]:
        """Finished tickets, with each file's errno, checksum and whether it was opened."""
    def close(self) -> None: ...

_Credentials = tuple[bytes, bytes, list[tuple[bytes, int, int]] | None]

@final
class Inflow:
    """Where a stream's next bytes go. It holds its buffers until `close`."""

    @staticmethod
    def filling(buffers: Sequence[WriteableBuffer], *, checksums: bool = False) -> Inflow:
        """Fills the buffers in order."""
    @staticmethod
    def landing(
        header_limits: Sequence[int],
        memory: ReadableBuffer,
        addresses: bytes,
        offsets: Sequence[int],
        sizes: Sequence[int],
    ) -> Inflow:
        """Reads `Blocks` frames into places in `memory`, one for each leading packed address.

        It stops after the header of the first frame that is of another kind, or has a block that
        is out of order or has no place of its size.
        """
    @property
    def has_begun(self) -> bool: ...
    def checksums(self) -> list[int]:
        """Of the buffers that are full."""
    def head(self) -> bytes:
        """The prefix and header at which a landing has stopped."""
    def take_landed(self) -> list[tuple[int, bytes, list[int]]]:
        """The new runs for `PreparedSink.commit_run`: first place, packed metadata, checksums."""
    def close(self) -> None:
        """After this no thread writes to its buffers."""

@final
class TlsContext:
    def __new__(cls, credentials: _Credentials, alpn: str, server_name: str) -> Self:
        """Raises `ValueError` unless a handshake with itself succeeds."""

@final
class TlsWorkers:
    """Up to `threads` threads, each started when the others are busy."""

    def __new__(cls, threads: int) -> Self: ...
    def fileno(self) -> int:
        """Readable when `collect` has news."""
    def collect(self) -> list[int]:
        """The tokens of the connections whose jobs have ended."""
    def close(self) -> None: ...

@final
class TlsConnection:
    """TLS on a duplicate of a non-blocking socket, with one job at a time.

    Start a job, then `step` it to its end or `hand_over`. Failures raise `OSError`.
    """

    def __new__(cls, descriptor: int, context: TlsContext, *, serving: bool) -> Self: ...
    def fileno(self) -> int: ...
    def has_alpn(self) -> bool: ...
    def valid_until(self) -> int: ...
    def start_handshake(self) -> None: ...
    def start_peek(self) -> None:
        """The job of waiting for a byte."""
    def start_send(self, buffers: Sequence[ReadableBuffer]) -> bool:
        """Returns whether the job is too long for the event loop."""
    def start_receive(self, inflow: Inflow) -> bool:
        """As `start_send`."""
    def step(self) -> int:
        """0 if the job is done, 1 if it needs input, 2 if it needs room, and 3 if it paused."""
    def hand_over(self, workers: TlsWorkers) -> int:
        """Returns the token that `workers.collect` will give. Then ask `finished`."""
    def finished(self) -> bool: ...
    def stalled_seconds(self) -> float: ...
    def close(self) -> None:
        """After this no thread touches the job's buffers."""

@final
class QuicEndpoint:
    """One UDP socket and the thread that drives it. Links and streams are named by tokens.

    No method waits for the network. Where one answers None or False, ask again once `collect` has
    returned the token. Failures raise `ConnectionError`, or `ConnectionResetError` if the same
    request should work on a new link.
    """

    def __new__(
        cls,
        descriptor: int,
        credentials: _Credentials,
        *,
        limits: object,
        alpns: Sequence[str],
        early_alpn: str,
        server_name: str,
        stall_seconds: float,
        reset_key: bytes,
        serving: bool,
        sibling: QuicEndpoint | None,
    ) -> Self:
        """`credentials` are a PEM chain and key, and each CA in DER with its two Unix dates.

        `sibling` listens on the same port. The two share their caps and the tickets they gave.
        """
    def fileno(self) -> int:
        """Readable when `collect` has news."""
    def collect(self) -> tuple[list[int], list[tuple[int, int, str, str, int, bool]], list[str]]:
        """Tokens to wake, new streams (link, stream, ALPN, host, port, early), and log lines."""
    def renew(self, credentials: _Credentials, sibling: QuicEndpoint | None) -> None: ...
    def admit(self, networks: Sequence[tuple[str, int]]) -> None:
        """Connections from outside these (address, prefix length) get few places, and briefly."""
    def close(self) -> None:
        """Tell the peers, end the thread and free the port."""
    def connect(self, host: str, port: int) -> int: ...
    def established(self, link: int) -> bool: ...
    def silent_seconds(self, link: int) -> float: ...
    def is_usable(self, link: int) -> bool:
        """Whether it may carry new streams. If not, it is retired."""
    def retire(self, link: int) -> None:
        """Close it as soon as nothing is under way."""
    def open(self, link: int, early: bool) -> tuple[int, str | None] | None:
        """A new stream and its ALPN, which is None for early data."""
    def send(self, link: int, stream: int, buffers: Sequence[ReadableBuffer], finish: bool) -> bool:
        """If False, the buffers stay in use until `finished` is true or raises, or until `end`."""
    def receive(self, link: int, stream: int, inflow: Inflow) -> bool:
        """As `send`."""
    def finished(self, link: int, stream: int) -> bool: ...
    def stalled_seconds(self, link: int, stream: int) -> float: ...
    def end(self, link: int, stream: int, abort: bool) -> None: ...
