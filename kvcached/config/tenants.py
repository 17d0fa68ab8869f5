"""The parser of `[kv.tenants.NAME]`. It raises `ValueError` saying what is allowed."""

import math
from typing import NamedTuple

from kvcached.config.values import number

MAX_TENANTS = 64
MAX_NAME_BYTES = 128
_ROUNDING = 1e-9
_fraction = number(0, 1, "a fraction from 0 to 1, such as 0.25")


class Quota(NamedTuple):
    """Fractions of each tier."""

    reserved: float = 0.0
    limit: float = 1.0


def tenant_tables(value: object) -> dict[str, Quota]:
    if not (isinstance(value, dict) and all(isinstance(table, dict) for table in value.values())):
        raise ValueError("one table for each tenant, such as [kv.tenants.search]")
    if len(value) > MAX_TENANTS:
        raise ValueError(f"at most {MAX_TENANTS} tenants")
    quotas = {_name(name): _quota(name, table) for name, table in value.items()}
    if (total := math.fsum(quota.reserved for quota in quotas.values())) > 1 + _ROUNDING:
        raise ValueError(f"values of reserved that add up to at most 1, not {total:.10g}")
    return quotas


def _name(name: str) -> str:
    if not (name.isprintable() and 0 < len(name.encode()) <= MAX_NAME_BYTES):
        raise ValueError(
            f"a tenant's name of 1 to {MAX_NAME_BYTES} printable bytes, not {name!r:.200}"
        )
    return name


def _quota(name: str, table: dict[str, object]) -> Quota:
    fractions = {}
    for key, value in table.items():
        # A misspelt key would silently leave a tenant with no protection, or no limit.
        if key not in Quota._fields:
            raise ValueError(f"only reserved and limit for tenant {name!r}, not {key!r:.200}")
        try:
            fractions[key] = float(_fraction(value))
        except ValueError as error:
            raise ValueError(f"{key} of tenant {name!r} to be {error}") from None
    quota = Quota(**fractions)
    if quota.reserved > quota.limit:
        raise ValueError(f"reserved of tenant {name!r} to be at most its limit, {quota.limit:g}")
    return quota
