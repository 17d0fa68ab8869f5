"""The question "do you call your peers from any of these addresses?", and its reply.

Both are `KVSA`, the version (u8) and addresses of 16 bytes each, with IPv4 mapped into IPv6. The
question's first address is the one at which the member is listed. The reply repeats those of the
others for which the answer is yes.
"""

from collections.abc import Iterable
from ipaddress import IPv6Address

from kvcached.endpoint import IpAddress
from kvcached.errors import FormatError

MAGIC = b"KVSA"
VERSION = 1
MAX_ADDRESSES = 64

_HEAD = MAGIC + bytes([VERSION])
_MAPPED = bytes(10) + b"\xff\xff"


def pack_addresses(addresses: Iterable[IpAddress]) -> bytes:
    return _HEAD + b"".join((_MAPPED + address.packed)[-16:] for address in addresses)


def unpack_addresses(raw: bytes) -> list[IpAddress]:
    body = bytes(raw[len(_HEAD) :])
    if raw[: len(_HEAD)] != _HEAD or len(body) % 16 or len(body) > 16 * MAX_ADDRESSES:
        raise FormatError(f"not a list of at most {MAX_ADDRESSES} addresses, version {VERSION}")
    found = (IPv6Address(body[start : start + 16]) for start in range(0, len(body), 16))
    return [address.ipv4_mapped or address for address in found]
