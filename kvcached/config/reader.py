"""Turns a TOML file into a `Config`, and back."""

import difflib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import cattrs
import tomli_w
from cattrs.gen import make_dict_structure_fn, override

from kvcached.config.environment import apply_environment
from kvcached.config.platform import beside_platform
from kvcached.config.schema import TABLES, Config, SecurityConfig
from kvcached.config.tenants import Quota
from kvcached.discovery import find_config, read_toml
from kvcached.endpoint import Endpoint, IpNetwork
from kvcached.errors import ConfigError

log = logging.getLogger(__name__)

_MAX_SHOWN_CHARS = 200
# Every spelling of every key, with its table and its present name.
_KEYS = {
    spelling: (table, field.name)
    for table, kind in TABLES.items()
    for field in attrs.fields(kind)
    for spelling in (field.name, field.metadata["older"])
    if spelling
}


def load_config(path: str | os.PathLike[str] | None = None) -> Config:
    """Read `path`, else `$CGN_CONFIG`, else the system's file if there is one; then variables.

    Logs a warning for each doubtful key, and raises `ConfigError` for wrong ones.
    """
    source = find_config() if path is None else Path(path)
    try:
        document = read_toml(source) if source else {}
    except OSError as error:
        origin = " (named by $CGN_CONFIG)" if path is None and os.getenv("CGN_CONFIG") else ""
        raise ConfigError(f"{source}{origin}: cannot read it: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{source}: not valid TOML: {error}") from None

    variables = [f"${variable}" for variable in apply_environment(document)]
    origin = " with ".join(filter(None, [str(source or ""), ", ".join(variables)]))
    reader = _Reader(origin)
    reader.notice_strays(document)
    tables = {name: reader.read_table(name, document.get(name, {})) for name in TABLES}
    if not reader.problems:
        named = _named_certificates(document.get("security", {}), tables["security"])
        config = _with_etcd_schemes(Config(source=source, names_certificates=bool(named), **tables))
        reader.problems += _conflicts(config)
    if reader.problems:
        raise ConfigError(f"{origin}: {'; '.join(reader.problems)}")
    if config.cluster.state_backend == "gossip" and not config.cluster.peers:
        log.warning("%s: kvcached does not gossip: list the other nodes in cluster.peers", origin)
    if config.names_certificates and not config.security.require_mtls:
        log.warning(
            "%s: mTLS is off, so security.%s has no effect: set security.require_mtls = true, or "
            "remove the certificates",
            origin,
            named[0],
        )
    return beside_platform(config, document, origin)


def dump_config(config: Config) -> str:
    """The effective settings as TOML that reads back to the same effect."""
    kv = config.kv
    if kv.retain_gib is None:
        config = attrs.evolve(config, kv=attrs.evolve(kv, retain_gib=kv.ssd_gib / 4))
    tables = {name: attrs.asdict(getattr(config, name), recurse=False) for name in TABLES}
    return tomli_w.dumps(
        {
            name: {key: _plain(value) for key, value in table.items() if value != {}}
            for name, table in tables.items()
        }
    )


@attrs.define
class _Reader:
    origin: str
    problems: list[str] = attrs.field(factory=list)

    def notice_strays(self, document: dict[str, Any]) -> None:
        """Other programs' tables pass in silence, but not what was plainly meant for us."""
        for name, value in document.items():
            if name in TABLES:
                continue
            if not isinstance(value, dict):
                if name in _KEYS:
                    self._ignore(name, name, value, f"it belongs under [{_KEYS[name][0]}]")
            elif near := difflib.get_close_matches(name.lower(), TABLES, 1, cutoff=0.85):
                self._warn(f"the table [{name}] is ignored: did you mean [{near[0]}]?")
                if value.get("require_mtls"):
                    self._ignore(f"{name}.require_mtls", "require_mtls", True, "use [security]")

    def read_table(self, name: str, table: object) -> Any:
        if not isinstance(table, dict):
            self.problems.append(f"{name} = {_show(table)}: expected a table, written [{name}]")
            return None
        spellings = self._spellings(name, table)
        hooks: dict[str, Any] = {
            field.name: override(struct_hook=_hook(field.metadata["parse"]))
            for field in attrs.fields(TABLES[name])
        }
        structure = make_dict_structure_fn(TABLES[name], cattrs.Converter(), **hooks)
        try:
            return structure({key: table[spelled] for key, spelled in spellings.items()}, None)
        except cattrs.ClassValidationError as errors:
            for error, note in errors.group_exceptions()[0]:
                spelled = spellings[note.name]
                self.problems.append(
                    f"{name}.{spelled} = {_show(table[spelled])}: expected {error}"
                )
            return None

    def _spellings(self, name: str, table: dict[str, Any]) -> dict[str, str]:
        """For each key that is set, the name under which `table` has it."""
        found = {}
        for spelled, value in table.items():
            home, key = _KEYS.get(spelled, ("", ""))
            if home != name:
                self._ignore_unknown(name, spelled, value)
            elif spelled == key or key not in table:
                found[key] = spelled
            elif value != table[key]:
                self._warn(f"{name}.{spelled} is ignored: {name}.{key} replaces it")
        return found

    def _ignore_unknown(self, table: str, spelled: str, value: object) -> None:
        guess = spelled.lower().replace("-", "_")
        ours = [key for key, (home, _) in _KEYS.items() if home == table]
        near = difflib.get_close_matches(guess, _KEYS, 1, cutoff=0.85)
        home, key = _KEYS[(near or difflib.get_close_matches(guess, ours, 1, cutoff=0))[0]]
        meant = key if near else ""
        self._ignore(f"{table}.{spelled}", meant, value, f"the nearest known key is {home}.{key}")

    def _ignore(self, written: str, meant: str, value: object, advice: str) -> None:
        if meant == "require_mtls" and value:
            # To go on would serve in the clear somebody who asked for mutual TLS.
            self.problems.append(f"{written} = {_show(value)} would have no effect: {advice}")
        else:
            self._warn(f"unknown key {written} is ignored: {advice}")

    def _warn(self, message: str) -> None:
        log.warning("%s: %s", self.origin, message)


def _named_certificates(written: dict[str, Any], security: SecurityConfig) -> list[str]:
    """The keys that name a file. A default that is missing, as `check` prints it, names none."""
    named = []
    for spelled in written:
        table, key = _KEYS.get(spelled, ("", ""))
        if table != "security" or not isinstance(file := getattr(security, key), Path):
            continue
        if file != getattr(SecurityConfig(), key) or os.path.exists(file):
            named.append(spelled)
    return named


def _hook(parse: Any) -> Any:
    return lambda value, _: parse(value)


def _with_etcd_schemes(config: Config) -> Config:
    cluster = config.cluster
    scheme = "https" if cluster.etcd_ca_file or cluster.etcd_cert_file else "http"
    urls = (url if "://" in url else f"{scheme}://{url}" for url in cluster.etcd_endpoints)
    return attrs.evolve(config, cluster=attrs.evolve(cluster, etcd_endpoints=tuple(urls)))


def _conflicts(config: Config) -> Iterator[str]:
    kv, cluster = config.kv, config.cluster
    if kv.index_dir in kv.ssd_dir:
        yield f"kv.index_dir = {_show(kv.index_dir)}: expected a folder other than kv.ssd_dir"
    if kv.ssd_gib and not kv.ssd_bytes:
        yield f"kv.ssd_gib = {kv.ssd_gib}: expected at least 0.000004 (one page), or 0 for no SSD"
    if bool(cluster.etcd_cert_file) != bool(cluster.etcd_key_file):
        given, missing = ("cert", "key") if cluster.etcd_cert_file else ("key", "cert")
        shown = _show(cluster.etcd_cert_file or cluster.etcd_key_file)
        yield f"cluster.etcd_{given}_file = {shown}: expected cluster.etcd_{missing}_file with it"


def _plain(value: object) -> object:
    if isinstance(value, Endpoint | Path | IpNetwork):
        return str(value)
    if isinstance(value, dict) and all(isinstance(item, Quota) for item in value.values()):
        return {name: quota._asdict() for name, quota in value.items()}
    if isinstance(value, tuple) and len(value) == 1 and isinstance(value[0], Path):
        return str(value[0])
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return "" if value is None else value


def _show(value: object) -> str:
    if isinstance(value, float):
        return repr(value)
    try:
        shown = json.dumps(value, ensure_ascii=False, default=str)
    except ValueError:
        shown = "a number with thousands of digits"
    return shown if len(shown) <= _MAX_SHOWN_CHARS else f"{shown[:_MAX_SHOWN_CHARS]}..."
