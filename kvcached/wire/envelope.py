"""A message between nodes: four magic bytes, a version (u8), then MessagePack."""

from typing import Any, TypeVar

import attrs
import msgspec

from kvcached.errors import FormatError, NewerFormat

Kind = TypeVar("Kind")


@attrs.frozen
class Envelope:
    """One family of messages. `noun` names them in errors."""

    magic: bytes
    version: int
    noun: str
    decoder: "msgspec.msgpack.Decoder[Any]"

    def pack(self, message: msgspec.Struct) -> bytes:
        return self._head + msgspec.msgpack.encode(message)

    def unpack(self, raw: bytes, kind: type[Kind]) -> Kind:
        """Raises `FormatError`."""
        head = bytes(raw[: len(self._head)])
        if head.startswith(self.magic) and head > self._head:
            raise NewerFormat(f"a {self.noun} of version {head[-1]}; this node has {self.version}")
        if head != self._head:
            raise FormatError(f"not a {self.noun}")
        try:
            message = self.decoder.decode(raw[len(head) :])
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise FormatError(f"malformed {self.noun}: {error}") from None
        if not isinstance(message, kind):
            raise FormatError(f"{type(message).__name__} is out of place here")
        return message

    @property
    def _head(self) -> bytes:
        return self.magic + bytes([self.version])
