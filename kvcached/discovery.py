"""Where the config file and the daemon's sockets are. The client uses this too: stdlib only."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kvcached.errors import Unavailable
from kvcached.text import NOT_TEXT, as_text, parse_toml

SYSTEM_CONFIG = Path("/etc/cognitora/cognitora.toml")
SYSTEM_UDS = Path("/run/cognitora/kv.sock")
MAX_CONFIG_CHARACTERS = 1 << 20
_MAX_PATH_BYTES = 4096


def state_dir() -> Path:
    """This user's folder for kvcached's files. It may not exist yet."""
    base = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/.local/state")
    return absolute(base) / "kvcached"


def trial_config() -> Path:
    """Where `make run` keeps its config."""
    return state_dir() / "trial.toml"


def default_uds() -> Path:
    """What stands in for an empty `kv.uds`: the block socket opens at this path plus `.shm`."""
    return SYSTEM_UDS if os.access(SYSTEM_UDS.parent, os.W_OK | os.X_OK) else _user_uds()


def uds_candidates() -> list[Path]:
    """The values of `kv.uds` that `Client()` tries, in order. A named daemon is the only one.

    Raises `Unavailable` if `$CGN_CONFIG` does not tell which daemon it names.
    """
    if named := os.environ.get("KVCACHED_UDS"):
        return [absolute(named)]
    config = find_config() if os.environ.get("CGN_CONFIG") else None
    uds = os.environ.get("KVCACHED_KV_UDS")
    if uds is None:
        try:
            uds = _uds_in(config or SYSTEM_CONFIG)
        except (OSError, ValueError) as error:
            # Nobody named the system's file, which may be absent or closed to an engine's user.
            if config:
                cause = getattr(error, "strerror", None) or error
                raise Unavailable(
                    f"cannot find the daemon of {config}, which $CGN_CONFIG names ({cause}): "
                    "mend the file, or set $KVCACHED_UDS to the daemon's kv.uds"
                ) from None
    return sockets_of(absolute(uds.strip()) if uds and uds.strip() else None, config)


def sockets_of(uds: Path | None, config: Path | None) -> list[Path]:
    """Where the daemon with this `kv.uds` and config file may be. Raises `Unavailable`.

    All configs with no `kv.uds` share the default sockets, so those of other configs are left out.
    """
    if uds:
        return [uds]
    # The daemon may have other rights than this process, and so the other default.
    defaults = [SYSTEM_UDS, _user_uds()]
    if config is None:
        return defaults
    # A daemon of the first release leaves no note, and stands only for the system's file.
    owners = {each: _config_at(each) for each in defaults}
    unnoted = _real_path(SYSTEM_CONFIG)
    if ours := [
        each
        for each, owner in owners.items()
        if _real_path(config) == (unnoted if owner is None else owner)
    ]:
        return ours
    raise Unavailable(
        f"no daemon at {' or '.join(map(str, defaults))} says that it was started with {config}. "
        "Start it, or name one of those sockets with $KVCACHED_UDS"
    )


@contextmanager
def config_noted(uds: Path, config: Path | None) -> Iterator[None]:
    """For the daemon that holds `uds`: if that is a default one, tell `sockets_of` whose it is."""
    if uds not in sockets_of(None, None):
        yield
        return
    note = _note(uds)
    try:
        with suppress(OSError):
            note.unlink(missing_ok=True)
            with open(note, "xb") as file:
                os.fchmod(file.fileno(), 0o640)
                file.write(_real_path(config) if config else b"")
        yield
    finally:
        with suppress(OSError):
            note.unlink()


def find_config() -> Path | None:
    """The config file to use when the command line names none; None means all defaults."""
    if named := os.environ.get("CGN_CONFIG"):
        return Path(named)
    try:
        SYSTEM_CONFIG.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError:
        pass  # It may be there, with `require_mtls` in it: let reading it report the cause.
    return SYSTEM_CONFIG


def read_toml(path: Path) -> dict[str, Any]:
    """Raises `OSError` or `ValueError`."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            text = as_text(file).read(MAX_CONFIG_CHARACTERS + 1)
    except UnicodeError:
        raise ValueError(NOT_TEXT) from None
    if len(text) > MAX_CONFIG_CHARACTERS:
        raise ValueError(f"it is larger than {MAX_CONFIG_CHARACTERS} characters: is it a config?")
    return parse_toml(text)


def is_url(path: str) -> bool:
    """As a path, `s3://bucket/kv` would be a folder called `s3:` in the working directory."""
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]*:/", path))


def absolute(path: str) -> Path:
    """`path` with `~` expanded, starting from the working directory if it is relative."""
    return Path(os.path.expanduser(path)).absolute()


def _user_uds() -> Path:
    return state_dir() / "kv.sock"


def _uds_in(config: Path) -> str:
    table = read_toml(config).get("kv", {})
    uds = table.get("uds", "") if isinstance(table, dict) else None
    if not isinstance(uds, str) or "\0" in uds:
        raise ValueError("its kv.uds is not a path")
    return uds


def _note(uds: Path) -> Path:
    return Path(f"{uds}.config")


def _config_at(uds: Path) -> bytes | None:
    try:
        with open(_note(uds), "rb") as file:
            return file.read(_MAX_PATH_BYTES)
    except OSError:
        return None


def _real_path(config: Path) -> bytes:
    return os.fsencode(os.path.realpath(os.path.expanduser(config)))
