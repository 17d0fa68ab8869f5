"""The config's `[kv.tenants]`: whatever is accepted can be kept, and is printed back as it was."""

import tomllib
from collections.abc import Iterator

import tomli_w

from kvcached.config.tenants import MAX_TENANTS, tenant_tables


def seeds() -> Iterator[bytes]:
    yield b"[a]\nreserved = 0.25\nlimit = 0.5\n[b]\nlimit = 1\n"
    yield '"größer {}" = { reserved = 1 }\nb = {}\n'.encode()
    yield b"a.reserved = nan\n"
    yield b"a.reserved = 0.6\nb.reserved = 0.5\n"
    yield b'a.limt = "0.5"\n'


def check(data: bytes) -> None:
    try:
        document = tomllib.loads(data.decode())
    except (ValueError, RecursionError):
        return
    try:
        quotas = tenant_tables(document)
    except ValueError as error:
        assert str(error).isprintable() and str(error), "an error that does not fit one line"
        return
    assert len(quotas) <= MAX_TENANTS
    assert all(0 <= quota.reserved <= quota.limit <= 1 for quota in quotas.values())
    assert sum(quota.reserved for quota in quotas.values()) < 1.000001
    written = tomli_w.dumps({name: quota._asdict() for name, quota in quotas.items()})
    assert tenant_tables(tomllib.loads(written)) == quotas
