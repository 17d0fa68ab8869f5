"""Parsers for single TOML values. Each raises `ValueError` saying what is allowed."""

import ipaddress
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from kvcached import plugins
from kvcached.discovery import absolute, is_url
from kvcached.endpoint import Endpoint, IpNetwork

T = TypeVar("T")
Parser = Callable[[object], T]

# Linux allows 107 bytes, and the block socket's path is 4 longer.
MAX_UDS_BYTES = 103
MAX_DRIVES = 64


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false, without quotes")
    return value


def number(low: float, high: float, allowed: str) -> Parser[float]:
    def parse(value: object) -> float:
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise ValueError(f"{allowed}, without quotes or a unit")
        if not low <= value <= high:
            raise ValueError(allowed)
        return value

    return parse


def whole(low: int, high: int) -> Parser[int]:
    allowed = f"a whole number from {low} to {high}"

    def parse(value: object) -> int:
        amount = number(low, high, allowed)(value)
        if amount % 1:
            raise ValueError(allowed)
        return int(amount)

    return parse


def text(value: object, allowed: str = "text") -> str:
    if not isinstance(value, str):
        raise ValueError(f"{allowed}, in quotes")
    if re.search(r"[\x00-\x1f]", value.strip()):
        raise ValueError(f"{allowed}, without control characters")
    return value.strip()


def label(*, may_be_empty: bool = False) -> Parser[str]:
    """A name that becomes one segment of an etcd key."""
    allowed = f"a name of {'at most' if may_be_empty else '1 to'} 128 bytes with no slash"

    def parse(value: object) -> str:
        name = text(value, allowed)
        if "/" in name or len(name.encode()) > 128 or not (name or may_be_empty):
            raise ValueError(allowed)
        return name

    return parse


def choice(*names: str) -> Parser[str]:
    def parse(value: object) -> str:
        name = text(value, _one_of(list(names))).lower()
        if name not in names:
            raise ValueError(_one_of(list(names)))
        return name

    return parse


def plugin(group: str) -> Parser[str]:
    def parse(value: object) -> str:
        name = plugins.installed_name(group, value.strip()) if isinstance(value, str) else None
        if name is None:
            raise ValueError(f"{_one_of(plugins.installed(group))} (the installed plugins)")
        return name

    return parse


def path(value: object) -> Path:
    if not (written := text(value, "a path")):
        raise ValueError("a path that is not empty")
    if is_url(written):
        raise ValueError("a path on this machine, not a URL")
    try:
        os.fsencode(written)
    except UnicodeEncodeError:
        raise ValueError("a path in this locale's characters, or a UTF-8 locale") from None
    if (parsed := absolute(written)).name != parsed.name.rstrip():
        raise ValueError("a path whose last name does not end in a space")
    return parsed


def folders(value: object) -> tuple[Path, ...]:
    """One path, or a list of them."""
    allowed = f'a path, or a list of 1 to {MAX_DRIVES} in brackets such as ["/a", "/b"]'
    items = value if isinstance(value, list) else [value]
    if not 0 < len(items) <= MAX_DRIVES:
        raise ValueError(allowed)
    if any(isinstance(item, str) and re.search(r"^\s*\[|,\s*/", item) for item in items):
        raise ValueError(allowed)  # A list in quotes would make one strange folder.
    paths = tuple(map(path, items))
    if len(set(paths)) < len(paths):
        raise ValueError("each folder only once")
    return paths


def object_url(value: object) -> str:
    allowed = 'a URL such as "s3://bucket/prefix", with no credentials in it'
    written = text(value, allowed).rstrip("/")
    if not re.fullmatch(r"s3://[a-zA-Z0-9._-]+(/[^/?#]+)*", written):
        raise ValueError(allowed)
    return written


def socket_path(value: object) -> Path:
    parsed = path(value)
    if len(os.fsencode(parsed)) > MAX_UDS_BYTES or text(value).endswith("/"):
        raise ValueError(f"a socket file's path of at most {MAX_UDS_BYTES} bytes")
    return parsed


def listen_address(value: object) -> Endpoint:
    return _endpoint(value, lowest_port=0)


def peer_address(value: object) -> Endpoint:
    return _endpoint(value, lowest_port=1)


def network(value: object) -> IpNetwork:
    allowed = 'an IP address, or a network with no host bits set such as "10.0.0.0/8"'
    try:
        parsed = ipaddress.ip_network(written := text(value))
    except ValueError:
        raise ValueError(allowed) from None
    if "%" in written or getattr(parsed.network_address, "ipv4_mapped", None):
        raise ValueError(f"{allowed}, with no zone and no ::ffff: before IPv4")
    return parsed


def etcd_address(value: object) -> str:
    """A URL, or a bare `host:port` whose scheme the reader fills in."""
    allowed = 'a URL such as "http://127.0.0.1:2379", or host:port'
    scheme, mark, rest = text(value, allowed).rpartition("://")
    rest = rest.removesuffix("/")
    if mark and not re.search(r":\d*$", rest):
        rest += ":443" if scheme.lower() == "https" else ":80"
    if (mark and scheme.lower() not in ("http", "https")) or "@" in rest:
        raise ValueError(allowed)
    try:
        return f"{scheme.lower()}{mark}{peer_address(rest)}"
    except ValueError:
        raise ValueError(allowed) from None


def plugin_tables(value: object) -> dict[str, dict[str, Any]]:
    if not (isinstance(value, dict) and all(isinstance(table, dict) for table in value.values())):
        raise ValueError("one table for each plugin, such as [kv.plugins.quic]")
    return value


def optional(parse_one: Parser[T]) -> Parser[T | None]:
    def parse(value: object) -> T | None:
        try:
            return None if isinstance(value, str) and not value.strip() else parse_one(value)
        except ValueError as error:
            raise ValueError(f'{error}, or ""') from None

    return parse


def list_of(
    parse_one: Parser[T], example: str = '["host:port", "other:port"]'
) -> Parser[tuple[T, ...]]:
    def parse(value: object) -> tuple[T, ...]:
        if not isinstance(value, list):
            raise ValueError(f"a list in brackets, such as {example}")
        try:
            return tuple(dict.fromkeys(map(parse_one, value)))
        except ValueError as error:
            raise ValueError(f"a list in which each item is {error}") from None

    return parse


def _endpoint(value: object, lowest_port: int) -> Endpoint:
    allowed = f'host:port such as "127.0.0.1:7090" or "[::1]:7090" (port {lowest_port} to 65535)'
    try:
        endpoint = Endpoint.parse(text(value))
        endpoint.host.encode("idna")
    except ValueError:
        raise ValueError(allowed) from None
    if endpoint.port < lowest_port:
        raise ValueError(allowed)
    return endpoint


def _one_of(names: list[str]) -> str:
    return "one of " + ", ".join(f'"{name}"' for name in names)
