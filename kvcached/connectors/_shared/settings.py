"""The keys that a user gives a connector through an engine's configuration."""

import socket
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from kvcached import InvalidRequest
from kvcached.connectors._shared.link import DEFAULT_TIMEOUT_SECONDS
from kvcached.wire.local import MAX_NAME

_MAX_PREFILL_RATE = 10**15


@dataclass(frozen=True)
class Settings:
    # The link checks these two.
    uds: str | None = None
    timeout: float = DEFAULT_TIMEOUT_SECONDS
    model: str | None = None
    revision: str | None = None
    tenant: str | None = None
    engine_name: str | None = None
    pack: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any], where: str, others: Collection[str] = ()) -> Self:
        """`others` are keys that may stand beside these and are read elsewhere."""
        names = [field.name for field in fields(cls)]
        if unknown := sorted(given.keys() - {*names, *others}):
            raise InvalidRequest(
                f"{where} has the unknown key {unknown[0]!r}: "
                f"the keys are {', '.join((*names, *others))}"
            )
        return cls(**{name: given[name] for name in names if name in given})

    def __post_init__(self) -> None:
        for name in ("model", "revision", "tenant", "engine_name"):
            if not isinstance(value := getattr(self, name), str | None) or value == "":
                raise InvalidRequest(f"{name} must be text, not {value!r}")
        if not isinstance(self.pack, bool):
            raise InvalidRequest(f"pack must be true or false, not {self.pack!r}")

    @property
    def engine(self) -> str:
        """The engine's name in the daemon's figures. A pod's host name is the pod's own."""
        return self.engine_name or socket.gethostname()[:MAX_NAME] or "engine"


@dataclass(frozen=True)
class SchedulerSettings(Settings):
    """For a connector that sees the engine's steps, and so measures the prefill rate itself."""

    skip_slow_loads: bool = True
    on_unsupported: str = "refuse"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.skip_slow_loads, bool):
            raise InvalidRequest(
                f"skip_slow_loads must be true or false, not {self.skip_slow_loads!r}"
            )
        if self.on_unsupported not in ("refuse", "run_uncached"):
            raise InvalidRequest(
                f'on_unsupported must be "refuse" or "run_uncached", not {self.on_unsupported!r}'
            )


@dataclass(frozen=True)
class StorageSettings(Settings):
    """For a storage plug-in, which sees only keys and must be told the prefill rate."""

    prefill_tokens_per_sec: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        rate = self.prefill_tokens_per_sec
        if rate is not None and not (type(rate) in (int, float) and 0 < rate <= _MAX_PREFILL_RATE):
            raise InvalidRequest(f"prefill_tokens_per_sec must be a positive number, not {rate!r}")
