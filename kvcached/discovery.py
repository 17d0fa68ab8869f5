"""Where the config file and the daemon's sockets are. The client uses this too: stdlib only."""

import codecs
import os
import re
import tomllib
from pathlib import Path
from typing import Any

SYSTEM_CONFIG = Path("/etc/cognitora/cognitora.toml")
SYSTEM_UDS = Path("/run/cognitora/kv.sock")
MAX_CONFIG_BYTES = 1 << 20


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


def default_uds_candidates() -> list[Path]:
    """Where a daemon with an empty `kv.uds` may be, seen from a process with other rights."""
    return [SYSTEM_UDS, _user_uds()]


def uds_candidates() -> list[Path]:
    """The values of `kv.uds` that `Client()` tries, in order."""
    configured = os.environ.get("KVCACHED_KV_UDS") or _configured_uds()
    named = [os.environ.get("KVCACHED_UDS", ""), configured]
    return list(dict.fromkeys([*map(absolute, filter(None, named)), *default_uds_candidates()]))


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
    """Parse a TOML file as any editor saves it. Raises `OSError` or `ValueError`."""
    with open(os.path.expanduser(path), "rb") as file:
        raw = file.read(MAX_CONFIG_BYTES + 1)
    if len(raw) > MAX_CONFIG_BYTES:
        raise ValueError(f"it is larger than {MAX_CONFIG_BYTES} bytes")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8: save the file in that encoding") from None
    lines = re.split(r"\r\n?|\n", text)
    try:
        return tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+)", str(error))
        # Escaped, because the cause is often a character that looks like another.
        raise ValueError(f"{error}: {lines[int(at[1]) - 1 if at else -1][:80]!a}") from None
    except RecursionError:
        raise ValueError("its values are nested too deeply") from None


def is_url(path: str) -> bool:
    """As a path, `s3://bucket/kv` would be a folder called `s3:` in the working directory."""
    return bool(re.match(r"[A-Za-z][A-Za-z0-9+.-]*:/", path))


def absolute(path: str) -> Path:
    """`path` with `~` expanded, starting from the working directory if it is relative."""
    return Path(os.path.expanduser(path)).absolute()


def _user_uds() -> Path:
    return state_dir() / "kv.sock"


def _configured_uds() -> str:
    # An engine's user often may not read the daemon's config; the other candidates remain.
    path = find_config()
    try:
        uds = read_toml(path)["kv"]["uds"] if path else ""
    except (OSError, ValueError, KeyError, TypeError):
        return ""
    return uds.strip() if isinstance(uds, str) and "\0" not in uds else ""
