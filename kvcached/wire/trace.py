"""Request traces: JSON Lines, one request a line, as Mooncake publishes them.

`hash_ids` is the only field that a line must have. Ours add `version`, `block_size` (tokens),
`block_bytes` and `tenant`, which other readers ignore. AIPerf's add `session_id` and `delay`.
"""

import json
import math
import reprlib
from typing import Any, NamedTuple

from kvcached.block import MAX_BLOCK_BYTES
from kvcached.errors import FormatError, NewerFormat

VERSION = 1


class TraceRequest(NamedTuple):
    hash_ids: list[int | str]
    """One for each block of the prompt. An id stands for its block and all before it."""
    timestamp_ms: float | None = None
    input_length: int | None = None
    block_size: int | None = None
    block_bytes: int | None = None
    session_id: str | None = None
    delay_ms: float | None = None
    """Since the session's previous turn."""
    tenant: str | None = None


def format_request(request: TraceRequest) -> bytes:
    fields = {
        "timestamp": request.timestamp_ms,
        "input_length": request.input_length,
        "output_length": 0,
        "hash_ids": request.hash_ids,
        "block_size": request.block_size,
        "block_bytes": request.block_bytes,
        "session_id": request.session_id,
        "delay": request.delay_ms,
        "tenant": request.tenant,
        "version": VERSION,
    }
    present = {name: value for name, value in fields.items() if value is not None}
    return json.dumps(present, separators=(",", ":")).encode() + b"\n"


def parse_request(line: str) -> TraceRequest:
    """Read one line, or raise `FormatError`."""
    try:
        fields = json.loads(line)
    except json.JSONDecodeError as error:
        if line.startswith("\ufeff"):
            raise FormatError("a byte-order mark, as where files were joined: remove it") from None
        if line.startswith("["):
            raise FormatError(
                "a JSON list: put one object on each line, as `jq -c .[]` does"
            ) from None
        raise FormatError(
            f"not valid JSON at column {error.colno} ({error.msg}); a line is one whole object"
        ) from None
    except (ValueError, RecursionError):
        raise FormatError("not usable JSON: a number is too long or nesting too deep") from None
    if not isinstance(fields, dict):
        raise FormatError(f"expected one JSON object a line, not {reprlib.repr(fields)}")
    if (_count(fields, "version") or VERSION) > VERSION:
        raise NewerFormat(
            f"version {fields['version']} is from a later kvcached: upgrade to read it"
        )
    block_bytes = _count(fields, "block_bytes")
    if block_bytes is not None and block_bytes > MAX_BLOCK_BYTES:
        raise FormatError(f'"block_bytes" is {block_bytes}, and a block has at most 1 GiB')
    # Alibaba's Bailian traces, which this field marks, count in seconds.
    ms_per_unit = 1000 if "parent_chat_id" in fields else 1
    return TraceRequest(
        _hash_ids(fields),
        _number(fields, "timestamp", ms_per_unit),
        _count(fields, "input_length"),
        _count(fields, "block_size") or None,
        block_bytes or None,
        _name(fields, "session_id"),
        _number(fields, "delay"),
        _name(fields, "tenant"),
    )


def _name(fields: dict[str, Any], name: str) -> str | None:
    value = fields.get(name)
    if value is None:
        return None
    if not (_is_exact(value) or type(value) in (int, str)):
        raise FormatError(f'"{name}" is {reprlib.repr(value)}: use an integer or a string')
    return str(int(value) if type(value) is float else value) or None


def _is_exact(value: object) -> bool:
    """Tools that know only doubles write 7 as 7.0. Past 2**53, they have lost digits."""
    return type(value) is float and value.is_integer() and abs(value) < 2**53


def _hash_ids(fields: dict[str, Any]) -> list[int | str]:
    if "hash_ids" not in fields:
        raise FormatError(f'"hash_ids" is missing; the fields are {reprlib.repr(list(fields))}')
    ids = fields["hash_ids"]
    if not isinstance(ids, list):
        raise FormatError(f'"hash_ids" must be a list, not {reprlib.repr(ids)}')
    if set(map(type, ids)) <= {int, str}:
        return ids
    for value in ids:
        if not (_is_exact(value) or type(value) in (int, str)):
            raise FormatError(f'"hash_ids" holds {reprlib.repr(value)}: use integers or strings')
    return [int(value) if type(value) is float else value for value in ids]


def _number(fields: dict[str, Any], name: str, scale: int = 1) -> float | None:
    value = fields.get(name)
    if value is None:
        return None
    try:
        number = math.nan if isinstance(value, bool) else scale * float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < 2**63:
        raise FormatError(f'"{name}" must be a number from 0 up, not {reprlib.repr(value)}')
    return number


def _count(fields: dict[str, Any], name: str) -> int | None:
    number = _number(fields, name)
    if number is not None and not number.is_integer():
        raise FormatError(f'"{name}" must be a whole number, not {number}')
    return None if number is None else int(number)
