"""Builds any message of the block socket from its type, so that a new field is fuzzed at once.

Values come from small pools, so that messages often name the same block, scope or ticket.
"""

import math
from functools import cache
from typing import Any

from msgspec import inspect

from fuzz.parts import LONG_SCOPE, SCOPE, Choices, digest
from kvcached.address import DIGEST_BYTES, Scope
from kvcached.wire import local

_BENCH_SCOPE = Scope(model=local.BENCH_MODEL, dtype="int8", block_size=999_999_999)
_SCOPES = SCOPE, LONG_SCOPE, _BENCH_SCOPE
_INTEGERS = (
    *(0, 1, 2, 3, 4, 5, 6, 7, 8, 96, 4096, 4097, 8192, 12288, 40000, 65536, 1 << 20, 1 << 30),
    *(2**31, 2**32 - 2, 2**32 - 1, 2**32, 2**63 - 1, 2**63, 2**64 - 1, -1, -(2**63)),
)
_FLOATS = 0.0, 5e-324, 0.001, 1.0, 100.0, 1e9, 1e308, math.inf, math.nan, -1.0
_TEXTS = "", "model", "rank", "\0\n", "0" * 32, *(scope.model for scope in _SCOPES)
_DIGESTS = 24
_LONGEST_LIST = 8

_type_info = cache(inspect.type_info)


def build(kind: type[local.Message], choices: Choices) -> Any:
    """A message that is within the bounds of its type."""
    return _value(_type_info(kind), choices, choices.among(range(_LONGEST_LIST)))


def _value(kind: inspect.Type, choices: Choices, usual_length: int) -> object:
    match kind:
        case inspect.StructType():
            return kind.cls(*[_value(field.type, choices, usual_length) for field in kind.fields])
        case inspect.IntType() | inspect.FloatType():
            pool = _INTEGERS if isinstance(kind, inspect.IntType) else _FLOATS
            return choices.among(_within(pool, kind.ge, kind.gt, kind.le))
        case inspect.BytesType() if kind.min_length == DIGEST_BYTES:
            return digest(choices.among(range(1, _DIGESTS)))
        case inspect.BytesType():
            return choices.among([b"", *(scope.pack() for scope in _SCOPES)])
        case inspect.ListType():
            return [
                _value(kind.item_type, choices, usual_length)
                for _ in range(_length(choices, usual_length))
            ]
        case inspect.DictType():
            keys = [choices.among(_TEXTS) for _ in range(_length(choices, usual_length))]
            return {key: _value(kind.value_type, choices, usual_length) for key in keys}
        case inspect.TupleType():
            return tuple(_value(item, choices, usual_length) for item in kind.item_types)
        case inspect.UnionType():
            return _value(choices.among(kind.types), choices, usual_length)
        case inspect.LiteralType():
            return choices.among(kind.values)
        case inspect.EnumType():
            return choices.among(list(kind.cls))
        case inspect.StrType() | inspect.AnyType():
            return choices.among(_TEXTS)
        case inspect.BoolType():
            return choices.among([False, True])
        case inspect.NoneType():
            return None
    raise NotImplementedError(f"no values for {kind}: add some")


def _length(choices: Choices, usual: int) -> int:
    """Mostly the same throughout a message, whose lists must often match."""
    return choices.among([*[usual] * 3 * _LONGEST_LIST, *range(_LONGEST_LIST)])


@cache
def _within(
    pool: tuple[float, ...], least: float | None, above: float | None, most: float | None
) -> list[float]:
    return [
        number
        for number in pool
        if (least is None or number >= least)
        and (above is None or number > above)
        and (most is None or number <= most)
    ]
