"""What the scheduler's half and the workers' halves tell each other, through vLLM."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

AS_STARTED = ""
"""The version of the weights that the engine started with."""
IDLE_WAIT_SECONDS = 0.005
"""How long an engine with nothing to compute waits for our threads in a step. In the caller's own
process its loop never sleeps, and would keep the GIL from them."""


class Adapter(NamedTuple):
    """vLLM's id for a LoRA adapter, and the fingerprint of the files that it should hold."""

    id: int
    identity: str


class Stream(NamedTuple):
    """The blocks of one scope: a pipeline stage's layers of a group, and a shard of their heads."""

    group: int
    stage: int
    shards: int
    shard: int


@dataclass
class RankLayout(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """What only a worker knows about its bytes."""

    rank: int
    own: dict[Stream, dict[str, str]]
    """The streams that it computes, with their scopes' fields."""
    others: dict[int, dict[Stream, dict[str, str]]]
    """The streams that it would read of an engine with this tensor-parallel size."""
    block_bytes: dict[Stream, int]


@dataclass
class Refusal(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """In place of a layout, from a worker that runs uncached."""

    reason: str


class Part(NamedTuple):
    """Blocks of one stream, and the page of each."""

    stream: Stream
    pages: list[int]
    digests: list[bytes]


@dataclass
class Load:
    request_id: str
    parts: list[Part]
    """For all ranks. Each reads the streams that have some of its heads."""
    pages: list[int]
    """Those of all parts, each once."""
    adapter: Adapter | None


@dataclass
class Save:
    rank: int
    """The one that writes it, of those that hold these bytes."""
    stream: Stream
    pages: list[int]
    scope: bytes
    digests: list[bytes]
    parent: bytes | None
    adapter: Adapter | None
    since: int
    """The first step whose work these pages depend on."""


@dataclass
class Step(KVConnectorMetadata):  # type: ignore[misc]
    number: int = 0
    weights: dict[int, str | None] = field(default_factory=dict)
    """For each rank, the version of the weights that this step's digests stand for."""
    revocations: int = 0
    """How many reports the scheduler had seen when it planned this step."""
    checks_weights: bool = False
    computes: bool = False
    is_idle: bool = False
    """No request is running, so a worker that waits for a load holds nothing up."""
    adapters: set[Adapter] = field(default_factory=set)
    """Those of the requests that this step computes."""
    loads: list[Load] = field(default_factory=list)
    abandoned_loads: set[str] = field(default_factory=set)
    """Requests whose pages were taken away while they loaded."""
    saves_before: list[Save] = field(default_factory=list)
    """Earlier steps filled their pages, and this one may reuse them."""
    saves_after: list[Save] = field(default_factory=list)
    """Their pages are complete once this step has run."""
    written: set[int] = field(default_factory=set)
    """The pages that this step or its loads may write to."""


@dataclass
class Report(KVConnectorWorkerMetadata):  # type: ignore[misc]
    """News from workers, which revokes what the scheduler believed of some pages."""

    weights: dict[int, str | None] = field(default_factory=dict)
    """New versions, by rank. None if no version can describe the model."""
    since: int = 0
    """The first step that ran with those."""
    wrong_adapters: set[Adapter] = field(default_factory=set)
    """A step computed with other weights than these name."""

    def aggregate(self, other: Self) -> Self:
        earlier, later = sorted((self, other), key=lambda report: report.since)
        wrong = self.wrong_adapters | other.wrong_adapters
        return type(self)(earlier.weights | later.weights, later.since, wrong)
