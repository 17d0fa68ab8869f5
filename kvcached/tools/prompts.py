"""Reads a prompt's token ids in the forms that users have at hand."""

import io
import json
import sys
from contextlib import nullcontext

from kvcached.errors import InvalidRequest
from kvcached.text import NOT_TEXT, as_text
from kvcached.tools.units import size

MAX_FILE_BYTES = 64 << 20
# Of a reply from /tokenize (vLLM, SGLang), a completion's request or reply, and a tokenizer.
_TOKEN_KEYS = ("tokens", "prompt_token_ids", "input_ids", "prompt")
_FIX = "give the reply of the engine's /tokenize, or the tokenizer's numbers, such as 1,15,9"


def read_text(name: str) -> str:
    """The text of a file, where "-" is standard input."""
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise InvalidRequest(f"{name} is over {size(MAX_FILE_BYTES)}: give one prompt")
        return as_text(io.BufferedReader(io.BytesIO(raw))).read()
    except OSError as error:
        raise InvalidRequest(f"cannot read {name}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidRequest(f"cannot read {name}: {NOT_TEXT}") from None


def parse_tokens(text: str) -> list[int]:
    """From numbers between commas or spaces, a JSON list, or a JSON object that has such a list."""
    text = text.strip()
    if text.startswith("{"):
        text = json.dumps(_listed(text))
    words = text.lstrip("[").rstrip("]").replace(",", " ").split()
    for word in words:
        if not (word.isascii() and word.isdigit() and len(word) <= 10 and int(word) < 2**32):
            raise InvalidRequest(f"{word[:40]!r} is no token id: {_FIX}")
    if not words:
        raise InvalidRequest(f"there are no token ids: {_FIX}")
    return list(map(int, words))


def _listed(text: str) -> list[object]:
    try:
        reply = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"this is not one JSON object ({error!s:.100}): {_FIX}") from None
    for key in _TOKEN_KEYS:
        if isinstance(tokens := reply.get(key), list):
            if len(tokens) > 1 and isinstance(tokens[0], list):
                raise InvalidRequest(f"{key!r} has {len(tokens)} prompts: give one")
            return tokens
    if failure := reply.get("error") or reply.get("detail"):
        raise InvalidRequest(f"this reply is an error, and has no token ids: {failure!s:.200}")
    raise InvalidRequest(f"this JSON object has no list of token ids under 'tokens': {_FIX}")
