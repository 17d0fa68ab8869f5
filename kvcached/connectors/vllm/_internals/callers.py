"""Finds the objects that own the connector. vLLM does not hand them over, but they call it."""

import inspect
from collections.abc import Iterator
from typing import Any


def caller(kind: type) -> Any:
    def callers() -> Iterator[object]:
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            yield frame.f_locals.get("self")

    for each in callers():
        if isinstance(each, kind):
            return each
    raise AttributeError(f"no {kind.__name__} sets the connector up")
