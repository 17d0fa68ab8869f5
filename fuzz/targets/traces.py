"""Request traces: one line, and a whole file, plain, gzipped or in UTF-16."""

import gzip
import math
import os
from collections.abc import Iterator

from fuzz.parts import Choices, parse, round_trip
from kvcached.simulator.trace import Trace, read_trace
from kvcached.wire.trace import TraceRequest, format_request, parse_request

_LINE, _FILE, _FILE_BOTH_WAYS = range(3)


def seeds() -> Iterator[bytes]:
    requests = [
        TraceRequest([1, 2, 3], 0.0, 40, 16, 4096),
        TraceRequest([1, "b"], 12.5, 1000),
        TraceRequest([], 1e18),
        TraceRequest([2**64]),
        TraceRequest([1, 2], 3.0, session_id="s"),
        TraceRequest([4], session_id="s", delay_ms=2.5),
        TraceRequest([1, 2], 4.0, tenant="a"),
    ]
    lines = [*map(format_request, requests), b'{"hash_ids":[7.0,-1e3],"timestamp":"5"}\r\n']
    yield from (bytes([_LINE]) + line for line in lines)
    text = b"".join(lines)
    yield bytes([_FILE_BOTH_WAYS]) + text
    for raw in (gzip.compress(text, mtime=0), text.decode().encode("utf-16")):
        yield bytes([_FILE]) + raw


def check(data: bytes) -> None:
    choices = Choices(data)
    kind, raw = choices.among(range(3)), choices.rest()
    if kind == _LINE:
        round_trip(lambda line: parse_request(line.decode("latin-1")), format_request, raw)
        return
    trace = parse(_read, raw)
    if kind == _FILE_BOTH_WAYS and not raw.startswith(b"\x1f\x8b"):
        assert parse(_read, gzip.compress(raw, 1)) == trace, "gzip made a difference"
    if trace:
        _check_trace(trace)


def _read(raw: bytes) -> Trace:
    with open(os.memfd_create("trace"), "wb", buffering=0) as file:
        file.write(raw)
        return read_trace(f"/proc/self/fd/{file.fileno()}")


def _check_trace(trace: Trace) -> None:
    times = [request.seconds for request in trace.requests]
    assert times == sorted(times) and times[0] >= 0 and math.isfinite(times[-1])
    blocks = [block for request in trace.requests for block in request.blocks]
    assert len(blocks) == trace.total_blocks
    assert set(blocks) == set(range(1, trace.unique_blocks + 1))
    assert all(len(set(request.blocks)) == len(request.blocks) for request in trace.requests)
    assert 0 <= trace.best_hit_ratio < 1
    assert trace.block_tokens is None or trace.block_tokens > 0
