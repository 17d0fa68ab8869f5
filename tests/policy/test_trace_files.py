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


def jsonl(rows):
    return "\n".join(map(json.dumps, rows))


def conversations(*, whole):
    """30 sessions of 10 turns with 6 new ids each, after 3 shared ones, as AIPerf lists them."""
    for session in range(30):
        prompt = []
        for turn in range(10):
            new = [0, 1, 2] * (not turn) + [f"{session}.{turn}.{n}" for n in range(6)]
            prompt += new
            ids = list(prompt) if whole else new
            when = {"delay": 1000} if turn else {"timestamp": 10 * session}
            yield {"session_id": session, "input_length": 512 * len(ids), "hash_ids": ids, **when}


def test_a_sessions_turns_are_joined_and_interleaved_by_time(tmp_path, caplog):
    trace = read(tmp_path, jsonl(conversations(whole=False)))
    assert (round(trace.best_hit_ratio, 3), trace.block_tokens) == (0.833, 512)
    assert [(r.seconds, len(r.blocks)) for r in trace.requests[29:31]] == [(0.29, 9), (1, 15)]
    assert read(tmp_path, jsonl(conversations(whole=True))) == trace
    assert not caplog.text


def test_a_turn_without_blocks_still_takes_its_time(tmp_path):
    rows = [{"session_id": "s", "delay": 1000, "hash_ids": ids} for ids in ([1], [], [2])]
    requests = read(tmp_path, jsonl(rows)).requests
    assert [(r.seconds, list(r.blocks)) for r in requests] == [(0, [1]), (2, [1, 2])]


def test_a_mix_of_whole_and_partial_turns_is_read_aloud(tmp_path, caplog):
    prompts = [1], [1, 2], [7], [1, 2, 3]
    trace = read(tmp_path, jsonl({"session_id": "s", "hash_ids": ids} for ids in prompts))
    assert [len(request.blocks) for request in trace.requests] == [1, 2, 1, 3]
    assert "read as whole prompts" in caplog.text


def test_an_endless_session_is_refused(tmp_path):
    with pytest.raises(FormatError, match="past the limit"):
        read(tmp_path, jsonl({"session_id": 1, "hash_ids": [n]} for n in range(24_000)))


def test_bailians_times_are_seconds(tmp_path):
    rows = [{"parent_chat_id": -1, "timestamp": at, "hash_ids": [1]} for at in (60, 62.5)]
    assert read(tmp_path, jsonl(rows)).requests[1].seconds == 2.5


@pytest.mark.parametrize(
    ("shapes", "size", "warning"),
    [
        ([(1100, 3), (5000, 10)], 512, ""),
        ([(1100, 2), (5000, 9)], 512, ""),
        ([(1000, 2), (5000, 10)], 500, ""),
        ([(4790, 100), (9600, 200)], 48, ""),
        ([(1100, 3), (9000, 3)], None, "the size is unknown"),
        ([(1100, 3)] * 200 + [(9000, 3)], 512, "an input_length of 9000: that size is used"),
    ],
)
def test_a_block_size_that_lengths_contradict_is_never_used_silently(
    tmp_path, caplog, shapes, size, warning
):
    rows = ({"input_length": tokens, "hash_ids": [*range(ids)]} for tokens, ids in shapes)
    assert read(tmp_path, jsonl(rows)).block_tokens == size
    assert warning in caplog.text and bool(warning) == bool(caplog.text)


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
        ('{"hash_ids": [1], "session_id": [2]}', '"session_id" is'),
        ('{"hash_ids": [1], "delay": "soon"}', '"delay" must be a number'),
    ],
    ids=range(16),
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
FIELDS = st.sampled_from([*TraceRequest._fields, "timestamp", "delay", "version"])


@given(st.text() | st.dictionaries(FIELDS, VALUES).map(json.dumps))
def test_any_line_parses_or_raises_format_error(line):
    try:
        request = parse_request(line)
    except FormatError:
        return
    assert {type(hash_id) for hash_id in request.hash_ids} <= {int, str}
