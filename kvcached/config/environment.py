"""Settings from the environment: `KVCACHED_<TABLE>_<KEY>`, which wins over the file."""

import contextlib
import difflib
import logging
import os
from collections.abc import Iterator
from typing import Any

import attrs

from kvcached.config.schema import TABLES
from kvcached.errors import ConfigError
from kvcached.text import parse_toml

log = logging.getLogger(__name__)

_SHORT_NAMES = {"KVCACHED_LOG": "KVCACHED_KV_LOG_LEVEL"}
_FIELDS = {
    f"KVCACHED_{table}_{field.name}".upper(): (table, field)
    for table, kind in TABLES.items()
    for field in attrs.fields(kind)
}


def apply_environment(document: dict[str, Any]) -> list[str]:
    """Write the environment's settings into a parsed file. Returns the variables that were used."""
    used = []
    for variable, text in sorted(os.environ.items(), key=lambda item: item[0] not in _SHORT_NAMES):
        name = _SHORT_NAMES.get(variable, variable) if text.strip() else variable
        if name not in _FIELDS:
            _notice_unknown(variable)
            continue
        table_name, field = _FIELDS[name]
        value = _value(variable, text, field)
        table = document.setdefault(table_name, {})
        if isinstance(table, dict):
            table.pop(field.metadata["older"], None)
            table[field.name] = _merged(table.get(field.name), value)
            used.append(variable)
    return used


def _value(variable: str, text: str, field: "attrs.Attribute[Any]") -> object:
    """The environment has only text, so take the first reading of it that the key accepts."""
    expected = None
    for reading in _readings(text):
        try:
            field.metadata["parse"](reading)
        except ValueError as error:
            is_apt = isinstance(reading, list) == isinstance(field.default, tuple)
            expected = expected or (error if is_apt else None)
        else:
            return reading
    raise ConfigError(f"${variable}={text[:200]}: expected {expected}")


def _readings(text: str) -> Iterator[object]:
    yield text
    with contextlib.suppress(ValueError):
        spelled = text.lower() if text.lower() in ("true", "false") else text
        yield parse_toml(f"value = {spelled}")["value"]
    yield [item.strip() for item in text.split(",") if item.strip()]


def _merged(old: object, new: object) -> object:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def _notice_unknown(variable: str) -> None:
    if not variable.startswith("KVCACHED_"):
        return
    (near,) = difflib.get_close_matches(variable, _FIELDS, 1, cutoff=0)
    if "MTLS" in variable.upper():
        # To go on could serve in the clear somebody who asked for mutual TLS.
        raise ConfigError(f"${variable} would have no effect: use $KVCACHED_SECURITY_REQUIRE_MTLS")
    if variable.startswith(tuple(f"KVCACHED_{table.upper()}_" for table in TABLES)):
        log.warning("$%s is ignored: the nearest known name is $%s", variable, near)
