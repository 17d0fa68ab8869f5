"""Which blocks a clear is about, as marks store it and messages carry it."""

import json
from collections.abc import Container, Iterator
from typing import NamedTuple, Self

from blake3 import blake3

from kvcached.address import Scope
from kvcached.errors import InvalidRequest

MAX_FIELD_NAME = 64
FINGERPRINT_CHARS = 32
# Their own keys cover a request's salt, so a scope of theirs need not show it.
ENGINES_WITH_OWN_KEYS = ("sglang ", "lmcache ")


class Selector(NamedTuple):
    """The blocks of a model, or of every model; with `field`, only where it has a given value."""

    model: str | None = None
    field: str = ""
    fingerprint: str = ""
    """Stands for the field's value, which may be a secret. A scope may hold either of the two."""

    @classmethod
    def of(cls, model: str | None, field: str, value: object) -> Self:
        """From what a user gave. Raises `InvalidRequest`."""
        if not (isinstance(value, str) and value):
            raise InvalidRequest(f"nothing was cleared: the {field} must be text, and not empty")
        return cls(model, field, fingerprint_of(value))

    @property
    def is_well_formed(self) -> bool:
        if not self.field:
            return not self.fingerprint
        return len(self.field) <= MAX_FIELD_NAME and len(self.fingerprint) == FINGERPRINT_CHARS

    def is_blind_to(self, scope: Scope) -> bool:
        """Whether blocks of this scope may have the value without showing it."""
        return (
            self.field == "salt"
            and self.model in (None, scope.model)
            and "salt" not in scope.fields
            and scope.fields.get("engine", "").startswith(ENGINES_WITH_OWN_KEYS)
        )

    def __str__(self) -> str:
        models = "every model" if self.model is None else f"model {self.model!r}"
        return f"{self.field} #{self.fingerprint[:8]} of {models}" if self.field else models


EVERYTHING = Selector()


def selectors_of(scope: Scope, fields: Container[str]) -> Iterator[Selector]:
    """Every selector that covers a scope, of those that name one of `fields` or none."""
    yield EVERYTHING
    yield Selector(scope.model)
    for name, value in scope.fields.items():
        if name in fields:
            for fingerprint in (value, fingerprint_of(value)):
                yield Selector(None, name, fingerprint)
                yield Selector(scope.model, name, fingerprint)


def fingerprint_of(value: str) -> str:
    """What the connectors store in place of a salt."""
    return blake3(json.dumps(value).encode()).hexdigest(FINGERPRINT_CHARS // 2)
