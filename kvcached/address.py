"""Scopes, digest chains and the 36-byte address."""

import operator
import struct
import sys
from array import array
from collections.abc import Iterable, Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import NamedTuple, Self

from blake3 import blake3

from kvcached import accel
from kvcached.errors import FormatError, InvalidRequest

DIGEST_BYTES = 32
ADDRESS_BYTES = 36
MAX_LAYER = 2**32 - 1
# A scope must fit in a block file's one-page header.
MAX_SCOPE_BYTES = 3584

_U32 = struct.Struct("<I")
_ROOT_DOMAIN = b"kvcached.scope.v1\0"


class Address(NamedTuple):
    """One layer of one block of tokens."""

    digest: bytes
    layer: int = 0

    def pack(self) -> bytes:
        return self.digest + _U32.pack(self.layer)

    @classmethod
    def unpack(cls, raw: bytes) -> Self:
        """Read a 36-byte address, or a 32-byte digest, which means layer 0."""
        if len(raw) not in (DIGEST_BYTES, ADDRESS_BYTES):
            raise InvalidRequest(f"an address has 32 or 36 bytes, not {len(raw)}")
        return cls(bytes(raw[:DIGEST_BYTES]), int.from_bytes(raw[DIGEST_BYTES:], "little"))

    def __str__(self) -> str:
        return f"{self.digest.hex()}:{self.layer}"


class Scope:
    """Everything that makes KV bytes interchangeable. Values count as their `str`."""

    __slots__ = ("_block_size", "_fields", "_packed", "_root")

    def __init__(self, /, *, model: object, dtype: object, block_size: int, **more: object) -> None:
        size = str(block_size)
        if not (size.isascii() and size.isdigit() and len(size) < 10 and int(size) > 0):
            raise InvalidRequest(f"block_size must be a positive integer, not {block_size!r}")
        named = {"model": model, "dtype": dtype, "block_size": int(size), **more}
        self._fields = {name: str(named[name]) for name in sorted(named)}
        self._block_size = int(size)
        self._packed = b"".join(_field(text) for pair in self._fields.items() for text in pair)
        if len(self._packed) > MAX_SCOPE_BYTES:
            raise InvalidRequest(
                f"the scope's fields take {len(self._packed)} bytes and the limit is "
                f"{MAX_SCOPE_BYTES}: pass a hash of the long values"
            )
        self._root = blake3(_ROOT_DOMAIN + self._packed).digest()

    @property
    def model(self) -> str:
        return self._fields["model"]

    @property
    def dtype(self) -> str:
        return self._fields["dtype"]

    @property
    def block_size(self) -> int:
        return self._block_size

    @property
    def fields(self) -> Mapping[str, str]:
        """Every field as text, sorted by name."""
        return MappingProxyType(self._fields)

    @property
    def root(self) -> bytes:
        """The digest that a chain's first block continues."""
        return self._root

    def digests(
        self,
        token_ids: Iterable[int],
        extras: Mapping[int, bytes] | None = None,
        *,
        parent: bytes | None = None,
    ) -> list[bytes]:
        """One chained digest for each full block of `token_ids`.

        `extras` maps a block's position to content that its tokens do not identify, such as an
        image's hash. With `parent`, the tokens continue the chain that ends in that digest.
        """
        if parent is not None and len(parent) != DIGEST_BYTES:
            raise InvalidRequest(f"parent must be a 32-byte digest, not {len(parent)} bytes")
        start = self._root if parent is None else bytes(parent)
        content = _checked_extras(extras or {})
        chain = accel.native.digest_chain if accel.ENABLED else _digest_chain
        # Tensors convert far faster in one call than element by element.
        listed = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
        try:
            tokens = listed if isinstance(listed, list) else list(listed)
            return chain(start, self._block_size, tokens, content)
        except (OverflowError, TypeError) as error:
            raise InvalidRequest(
                f"token ids must be a flat sequence of integers from 0 to 2**32 - 1 ({error})"
            ) from None

    def key_digest(self, key: bytes | str) -> bytes:
        """The digest for an engine that hands over its own keys instead of tokens."""
        raw = key.encode() if isinstance(key, str) else key
        return blake3(self._root + _U32.pack(0) + raw).digest()

    def pack(self) -> bytes:
        """The fields as they are hashed, sent and stored."""
        return self._packed

    @staticmethod
    def unpack(raw: bytes) -> "Scope":
        """The inverse of `pack`; raises `FormatError` for anything else."""
        if len(raw) > MAX_SCOPE_BYTES:
            raise FormatError(f"a scope of {len(raw)} bytes exceeds {MAX_SCOPE_BYTES}")
        return _unpack_scope(bytes(raw))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scope) and self._root == other._root

    def __hash__(self) -> int:
        return hash(self._root)

    def __repr__(self) -> str:
        return f"Scope({', '.join(f'{name}={text!r}' for name, text in self._fields.items())})"


def with_salt(scope: Scope, salt: str | None) -> Scope:
    """The same scope with another salt, or with none."""
    if scope.fields.get("salt") == salt:
        return scope
    fields = {name: text for name, text in scope.fields.items() if name != "salt"}
    del fields["block_size"]
    return Scope(block_size=scope.block_size, **fields, **({} if salt is None else {"salt": salt}))


def _field(text: str) -> bytes:
    try:
        raw = text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"the scope field {text!r} is not valid Unicode") from None
    return _U32.pack(len(raw)) + raw


def _checked_extras(extras: Mapping[int, bytes]) -> dict[int, bytes]:
    # An extra that was silently ignored would give two images one digest.
    try:
        checked = {operator.index(at): bytes(memoryview(extra)) for at, extra in extras.items()}
    except TypeError as error:
        raise InvalidRequest(f"extras must map block positions to bytes ({error})") from None
    if not all(0 <= position < 2**32 for position in checked):
        raise InvalidRequest("the positions in extras count blocks, from 0 to 2**32 - 1")
    return checked


def _digest_chain(
    parent: bytes, block_size: int, token_ids: list[int], extras: dict[int, bytes]
) -> list[bytes]:
    words = array("I", token_ids)
    if sys.byteorder == "big":
        words.byteswap()
    tokens, count, step = words.tobytes(), _U32.pack(block_size), 4 * block_size
    digest, chain = parent, []
    for position in range(len(tokens) // step):
        message = digest + count + tokens[position * step : (position + 1) * step]
        if extras:
            message += extras.get(position, b"")
        digest = blake3(message).digest()
        chain.append(digest)
    return chain


@lru_cache(maxsize=1024)
def _unpack_scope(raw: bytes) -> Scope:
    texts, position = [], 0
    try:
        while position < len(raw):
            (length,) = _U32.unpack_from(raw, position)
            position += _U32.size + length
            texts.append(raw[position - length : position].decode())
        fields = dict(zip(texts[::2], texts[1::2], strict=True))
        scope = Scope(block_size=int(fields.pop("block_size")), **fields)
    except (struct.error, KeyError, TypeError, ValueError) as error:
        raise FormatError(f"malformed scope: {error}") from None
    if scope.pack() != raw:
        raise FormatError("malformed scope: its fields are cut, repeated or out of order")
    return scope
