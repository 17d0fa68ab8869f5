"""What the scheduler's half keeps about one request."""

import sys
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvcached.connectors._shared.prefill import PrefillRate
from kvcached.connectors.vllm._lookup import Found
from kvcached.connectors.vllm._provenance import Origin


class State(NamedTuple):
    """A page that may hold a group's recurrent state after so many of a request's tokens."""

    group: int
    page: int
    tokens: int
    origin: Origin | None
    """The page's, when it was noted. Once that changes, the page has been reused."""


@dataclass
class Run:
    """A request's hold on its pages, from their allocation until it ends or is preempted."""

    reused: int
    """Leading tokens that came from vLLM's own cache."""
    junctions: set[int] = field(default_factory=set)
    """The lengths at which it leaves the prefix of an earlier request, and a later one may too."""
    is_allocated: bool = False
    is_traced: bool = False
    """Whether `origin` has been worked out."""
    origin: Origin | None = None
    first_computed: int | None = None
    """The token at which computing began, once it has."""
    offered: int | None = None
    """Leading tokens of full attention that the daemon has, or has been offered."""
    saver: int = 0
    """Chooses among the ranks that hold the same bytes."""
    windows: dict[int, int] = field(default_factory=dict)
    """By group, the length at which the daemon last had, or was offered, a window."""
    windows_considered: int = 0
    """No window up to this length is still to be offered."""
    states: list[State] = field(default_factory=list)
    """Those that are yet to be offered."""
    states_offered: set[tuple[int, int]] = field(default_factory=set)
    """Their groups and lengths."""
    resumable: int = 0
    """The longest hit that these offers make possible."""
    reported: int = 0
    """Leading tokens that the daemon knows to be in vLLM's cache."""
    prefill: tuple[int, float] | None = None
    """How many tokens were left to compute, and when that began."""


class Tracked:
    """A request that vLLM has accepted."""

    def __init__(self, request: Any) -> None:
        self.request = request
        self.arrived_at = time.monotonic()
        self.is_reported = False
        """To the daemon, which a request is only once, however often it is preempted."""
        self.is_cacheable = True
        self.is_counted = False
        """As uncached, which a request is only once."""
        self.max_saved_tokens = _limit(request, "max_offload_tokens")
        self.max_loaded_tokens = _limit(request, "max_load_tokens")
        self.lookup: Future[Found] | None = None
        self.looked_up_at = 0.0
        self.found: Found | None = None
        self.run = Run(0)
        self.has_loaded = False
        self.is_loading = False

    def await_lookup(self, lookup: Future[Found]) -> None:
        self.lookup, self.looked_up_at = lookup, time.monotonic()

    def collect(self) -> None:
        """Take the lookup's result, if it is there."""
        if self.lookup is not None and self.lookup.done():
            found, self.lookup = self.lookup.result(), None
            # An earlier lookup has had its blocks brought into RAM. Count where they came from.
            earlier = self.found.tiers[: len(found.tiers)] if self.found else ()
            self.found = found._replace(tiers=[*earlier, *found.tiers[len(earlier) :]])

    def forget_lookup(self) -> None:
        if self.lookup is not None:
            self.lookup.cancel()
        self.lookup = self.found = self.run.offered = None
        self.run.reported = 0

    def time_prefill(self, rate: PrefillRate) -> None:
        request, run = self.request, self.run
        if not request.num_output_tokens:
            remaining = request.num_tokens - request.num_computed_tokens
            run.prefill = run.prefill or (remaining, time.monotonic())
        elif run.prefill is not None:
            (tokens, began), run.prefill = run.prefill, None
            rate.observe(tokens, time.monotonic() - began)


def _limit(request: Any, key: str) -> int:
    """A number of tokens in `kv_transfer_params`. A garbled wish for a limit counts as 0."""
    parameters = request.kv_transfer_params or {}
    limit = parameters.get(key) if isinstance(parameters, dict) else 0
    if limit is None:
        return sys.maxsize
    return limit if type(limit) is int and limit > 0 else 0
