"""Users' files as text. The client uses this too: stdlib only."""

import io
import json
import re
import tomllib
from typing import Any

NOT_TEXT = "it is neither UTF-8 nor UTF-16 with a byte-order mark: save it as UTF-8"
MAX_KEY_PARTS = 16

_KEY_PART = r"""[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(rf"(?:^|[\[{{,])(?:{_KEY_PART}\.){{{MAX_KEY_PARTS}}}", re.MULTILINE)


def as_text(raw: io.BufferedReader) -> io.TextIOWrapper:
    """Decoded as `json.loads` decodes bytes, with any line ends. Reads raise `UnicodeError`."""
    return io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)))


def parse_toml(text: str) -> dict[str, Any]:
    """Raises `ValueError`, with a cause that fits on one line."""
    # tomllib's memory grows with the square of a key's parts.
    if found := _LONG_KEY.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise ValueError(f"line {line} has a key of over {MAX_KEY_PARTS} dotted parts: shorten it")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+)", str(error))
        shown = text.split("\n")[int(at[1]) - 1 if at else -1][:80]
        # Escaped, because the cause is often a character that looks like another.
        raise ValueError(f"{str(error)[:200]}: {shown!a}") from None
    except RecursionError:
        raise ValueError("its values are nested too deeply") from None
