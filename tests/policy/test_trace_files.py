import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvcached.errors import FormatError, InvalidRequest, NewerFormat
from kvcached.simulator.trace import read_trace
from kvcached.wire.trace import TraceRequest, format_request, parse_request

LINES = [
    '{"timestamp": 1000, "input_length": 1100, "output_length": 9, "hash_ids": [0, 1, 2]}',
    '{"timestamp": 3500, "input_length": 1536, "output_length": 9, "hash_ids": [0, 1, 7]}',
]
TEXT = "\n".join(LINES) + "\n"


def read(tmp_path, content):
    path = tmp_path / "trace"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_trace(str(path))


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.strip(),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", " \n\n\t\n"),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        gzip.compress(("\ufeff" + TEXT).encode("utf-16-be")),
        gzip.compress(TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        b"".join(gzip.compress(f"{line}\n".encode()) for line in LINES),
        TEXT.replace("[0, 1", '["a", "b"'),
        TEXT.replace("0, 1, 7", "0.0, 1.0, 7.0"),
        TEXT + '{"timestamp": 4000, "hash_ids": []}',
    ],
    ids=range(13),
)
def test_every_spelling_reads_the_same(tmp_path, content):
    trace = read(tmp_path, content)
    requests = [(request.seconds, list(request.blocks)) for request in trace.requests]
    assert requests == [(0, [1, 2, 3]), (2.5, [1, 2, 4])]
    assert (trace.block_tokens, trace.best_hit_ratio) == (512, pytest.approx(1 / 3))


def test_an_id_counts_only_after_the_same_prefix(tmp_path):
    trace = read(tmp_path, '{"hash_ids": [5, 5]}\n{"hash_ids": [6, 5]}\n{"hash_ids": [5]}')
    assert [list(request.blocks) for request in trace.requests] == [[1, 2], [3, 4], [1]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"hash_ids": [1, 2', "not valid JSON"),
        ("[1, 2]", "one JSON object a line"),
        ('{"timestamp": 1}', '"hash_ids" is missing'),
        ('{"hash_ids": "12"}', "must be a list"),
        ('{"hash_ids": [1, null]}', "holds None"),
        ('{"hash_ids": [true]}', "holds True"),
        ('{"hash_ids": [1e30]}', "holds 1e"),
        ('{"hash_ids": [1], "timestamp": "noon"}', '"timestamp" must be a number'),
        ('{"hash_ids": [1], "timestamp": NaN}', '"timestamp" must be a number'),
        ('{"hash_ids": [1], "input_length": -4}', '"input_length" must be a number'),
        ("[", "a JSON list: put one object on each line"),
        ("[" * 100_000, "too deep"),
        ('{"hash_ids": [' + "1," * (3 << 20) + "1]}", "longer than 4 MiB"),
        ('\ufeff{"hash_ids": [1]}', "byte-order mark.*remove it"),
    ],
    ids=range(14),
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, cause):
    with pytest.raises(FormatError, match=f"trace: line 4: .*{cause}"):
        read(tmp_path, f"{TEXT}\n{line}\n{TEXT}")


def test_bad_files(tmp_path):
    with pytest.raises(FormatError, match="no request"):
        read(tmp_path, "\n")
    with pytest.raises(FormatError, match="gzip data is cut"):
        read(tmp_path, gzip.compress(TEXT.encode())[:-12])
    with pytest.raises(FormatError, match="save it as UTF-8"):
        read(tmp_path, '{"hash_ids": ["café"]}'.encode("latin-1"))
    with pytest.raises(NewerFormat, match="line 1: version 2"):
        read(tmp_path, '{"version": 2}')
    with pytest.raises(InvalidRequest, match="No such file"):
        read_trace(str(tmp_path / "absent"))


def test_what_is_written_is_read():
    request = TraceRequest([2**53 - 1, 0], 1234, 32, 16, 4096)
    assert parse_request(format_request(request).decode()) == request


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    st.lists,
    max_leaves=4,
)
FIELDS = st.sampled_from([*TraceRequest._fields, "timestamp", "version"])


@given(st.text() | st.dictionaries(FIELDS, VALUES).map(json.dumps))
def test_any_line_parses_or_raises_format_error(line):
    try:
        request = parse_request(line)
    except FormatError:
        return
    assert {type(hash_id) for hash_id in request.hash_ids} <= {int, str}
