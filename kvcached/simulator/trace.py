"""Reads a trace file into memory."""

import gzip
import io
import sys
import zlib
from array import array
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import NamedTuple, cast

import attrs

from kvcached.errors import FormatError, InvalidRequest
from kvcached.simulator.block_size import BlockSizeHints
from kvcached.simulator.sessions import in_order_of_arrival
from kvcached.text import NOT_TEXT, as_text
from kvcached.wire.trace import TraceRequest, parse_request

MAX_LINE_CHARACTERS = 4 << 20
MAX_TRACE_CHARACTERS = 4 << 30
_GZIP_MAGIC = b"\x1f\x8b"


class Request(NamedTuple):
    seconds: float
    """Since the first request. It never goes back."""
    blocks: "array[int]"
    """Distinct numbers from 1 to the trace's `unique_blocks`."""
    block_tokens: int | None
    block_bytes: int | None
    tenant: str | None = None


@attrs.frozen
class Trace:
    requests: list[Request]
    total_blocks: int
    unique_blocks: int
    block_tokens: int | None
    """The usual block size, stated or worked out from `input_length`; None if it is unclear."""

    @property
    def best_hit_ratio(self) -> float:
        """What a cache without limit gets: a block misses only the first time."""
        return 1 - self.unique_blocks / self.total_blocks


def build_trace(lines: Iterable[TraceRequest]) -> Trace:
    """An id after two different prefixes, or of two tenants, counts as two blocks."""
    numbers: dict[tuple[int, int | str], int] = {}
    requests: list[Request] = []
    hints = BlockSizeHints()
    latest_prompts: dict[str | None, array[int]] = {}
    roots: dict[str | None, int] = {}
    first_ms, seconds = None, 0.0
    for line, is_continuation in in_order_of_arrival(lines):
        if line.timestamp_ms is not None:
            first_ms = line.timestamp_ms if first_ms is None else first_ms
            seconds = max(seconds, (line.timestamp_ms - first_ms) / 1000)
        blocks = latest_prompts[line.session_id][:] if is_continuation else array("i")
        block = blocks[-1] if blocks else roots.setdefault(line.tenant, -len(roots))
        for hash_id in line.hash_ids:
            block = numbers.setdefault((block, hash_id), len(numbers) + 1)
            blocks.append(block)
        requests.append(Request(seconds, blocks, line.block_size, line.block_bytes, line.tenant))
        latest_prompts[line.session_id] = blocks
        hints.add(line)
    if not requests:
        raise FormatError("the trace has no request with any hash_ids")
    total = sum(len(request.blocks) for request in requests)
    return Trace(requests, total, len(numbers), hints.block_tokens())


def read_trace(path: str) -> Trace:
    """Read plain or gzipped JSON Lines; "-" is standard input."""
    try:
        with ExitStack() as files:
            raw = sys.stdin.buffer if path == "-" else files.enter_context(open(path, "rb"))
            # Held here, so that after a MemoryError it is closed only once the trace is freed.
            requests = _requests(as_text(_unzipped(cast(io.BufferedReader, raw))))
            return build_trace(requests)
    except UnicodeError:
        raise FormatError(f"{path}: {NOT_TEXT}") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise FormatError(f"{path}: the gzip data is cut or damaged ({error})") from None
    except FormatError as error:
        raise type(error)(f"{path}: {error}") from None
    except OSError as error:
        raise InvalidRequest(f"cannot read the trace {path}: {error.strerror or error}") from None


def _unzipped(raw: io.BufferedReader) -> io.BufferedReader:
    is_gzipped = raw.peek(2).startswith(_GZIP_MAGIC)
    return io.BufferedReader(gzip.GzipFile(fileobj=raw)) if is_gzipped else raw


def _requests(text: io.TextIOWrapper) -> Iterator[TraceRequest]:
    number, characters = 1, 0
    try:
        while line := text.readline(MAX_LINE_CHARACTERS + 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise FormatError(
                    f"longer than {MAX_LINE_CHARACTERS >> 20} MiB: put one request on each line"
                )
            if (characters := characters + len(line)) > MAX_TRACE_CHARACTERS:
                raise FormatError(
                    f"past the limit of {MAX_TRACE_CHARACTERS >> 30} GiB: use a part of the trace"
                )
            if content := line.strip():
                yield parse_request(content)
            number += 1
    except FormatError as error:
        raise type(error)(f"line {number}: {error}") from None
