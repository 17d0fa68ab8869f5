"""The scheduler's record of which weights made each of vLLM's pages.

vLLM's own prefix cache outlives a change of weights or of an adapter's files, and another connector
may fill pages too. Whatever is computed on top of such a page must not be saved.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvcached.connectors.vllm._messages import AS_STARTED, Adapter, Report

MAX_WRONG_ADAPTERS = 4096


@dataclass(eq=False)
class Origin:
    """Where the pages of one run of a request come from."""

    since: int
    """The first step whose work they depend on."""
    adapter: Adapter | None
    latest: int = 0
    """The last step that wrote to one of them."""


class WrongAdapters:
    """Adapters under whose name a step has computed with other weights. If too many, all."""

    def __init__(self) -> None:
        self._adapters: set[Adapter] = set()

    def update(self, adapters: Iterable[Adapter]) -> None:
        if len(self._adapters) < MAX_WRONG_ADAPTERS:
            self._adapters.update(adapters)

    def __contains__(self, adapter: Adapter | None) -> bool:
        is_full = len(self._adapters) >= MAX_WRONG_ADAPTERS
        return adapter is not None and (is_full or adapter in self._adapters)


class Provenance:
    """What the workers' reports say so far. They lag by up to `steps_in_flight` steps."""

    def __init__(self, steps_in_flight: int) -> None:
        self.weights: dict[int, str | None] = {}
        self.weights_since = 0
        self._wrong_adapters = WrongAdapters()
        self.revocations = 0
        self._steps_in_flight = steps_in_flight
        self._origins: dict[int, Origin | None] = {}

    @property
    def is_as_started(self) -> bool:
        return all(version == AS_STARTED for version in self.weights.values())

    def start(self, ranks: Iterable[int]) -> None:
        self.weights = dict.fromkeys(ranks, AS_STARTED)

    def learn(self, report: Report) -> None:
        self.weights = self.weights | report.weights
        self.weights_since = max(self.weights_since, report.since)
        self._wrong_adapters.update(report.wrong_adapters)
        self.revocations += 1

    def knows(self, adapter: Adapter | None) -> bool:
        """Whether a scope can name what the model, with this adapter, computes now."""
        return None not in self.weights.values() and adapter not in self._wrong_adapters

    def trusts(self, origin: Origin | None) -> bool:
        return bool(origin and origin.since >= self.weights_since and self.knows(origin.adapter))

    def doubtful(self, pages: Sequence[int], adapter: Adapter | None, step: int) -> list[int]:
        """Those of `pages` that may differ from what a request with `adapter` would compute."""
        origins = set(map(self._origins.get, pages))
        bad = {origin for origin in origins if not self._stands_for(origin, adapter, step)}
        return [page for page in pages if self._origins.get(page) in bad] if bad else []

    def begin(self, reused: Sequence[int], adapter: Adapter | None, step: int) -> Origin:
        """The origin of what a request adds to the `reused` pages, none of which is doubtful."""
        earlier = filter(None, set(map(self._origins.get, reused)))
        return Origin(min((origin.since for origin in earlier), default=step), adapter)

    def assign(self, pages: Iterable[int], origin: Origin | None, step: int) -> None:
        self._origins.update(dict.fromkeys(pages, origin))
        if origin:
            origin.latest = step

    def origin_of(self, page: int) -> Origin | None:
        return self._origins.get(page)

    def note_copy(self, source: int, target: int) -> None:
        self._origins[target] = self._origins.get(source)

    def _stands_for(self, origin: Origin | None, adapter: Adapter | None, step: int) -> bool:
        if origin is None or not self.trusts(origin):
            return False
        # The same files under another id count, once the workers have had time to object.
        return origin.adapter == adapter or (
            origin.adapter is not None
            and adapter is not None
            and origin.adapter.identity == adapter.identity
            and origin.latest + self._steps_in_flight <= step
        )
