"""A worker's last word on each load and save: do its digests name the weights that are in use?

The scheduler plans ahead of what it has heard, so only the worker can tell.
"""

from collections.abc import Callable
from typing import Any

import torch

from kvcached.connectors.vllm import _adapters, _internals
from kvcached.connectors.vllm._messages import Adapter, Load, Report, Save, Step
from kvcached.connectors.vllm._provenance import WrongAdapters
from kvcached.connectors.vllm._weights import Weights

Permit = Callable[[], bool]
"""Any thread may ask it. Its answer is final once the copy that it was given for has ended."""


class Guard:
    """Watches one rank's weights and adapters, and reports changes to the scheduler."""

    def __init__(
        self, config: Any, worker: _internals.Worker, rank: int, device: torch.device
    ) -> None:
        self._config = config
        self._worker = worker
        self._rank = rank
        self._device = device
        self._report: Report | None = None
        self._wrong_adapters = WrongAdapters()
        self._right_adapters: set[Adapter] = set()
        self._latest_step = 0
        self._pages_since = 0
        # Each rank's KV depends on the weights of all. After a check, saves wait until the other
        # ranks' reports must have reached the scheduler.
        several = config.parallel_config.world_size > 1
        self._steps_to_hear = config.max_concurrent_batches if several else 0
        self._heard_by_step = 0
        self._held: list[tuple[Save, Permit, int]] = []

    def start(self) -> None:
        experts_move = self._config.parallel_config.enable_eplb
        self._weights = Weights(self._worker.model, self._device, experts_move=experts_move)
        self._worker.on_use(self._weights.note_use)
        if self._config.lora_config:
            self._worker.tag_adapters(self._reading_adapter)

    def before_step(self, step: Step) -> None:
        self._latest_step, weights = step.number, self._weights
        if step.checks_weights:
            weights.doubt()
        # Other steps may run while the engine sleeps, with its weights unmapped.
        if step.computes or step.loads:
            before = weights.version, weights.since
            if weights.check(step.number):
                self._heard_by_step = step.number + self._steps_to_hear
            if (weights.version, weights.since) != before:
                self._tell(Report({self._rank: weights.version}, weights.since))

    def after_step(self, step: Step) -> None:
        """vLLM loads an adapter during the first step that needs it."""
        if not step.adapters:
            return
        held = self._worker.adapters([adapter.id for adapter in step.adapters])
        for adapter in step.adapters:
            if held.get(adapter.id) != adapter.identity:
                if adapter not in self._wrong_adapters:
                    self._wrong_adapters.update([adapter])
                    self._tell(Report(wrong_adapters={adapter}))
            elif adapter not in self._right_adapters:
                self._right_adapters.add(adapter)
                self._heard_by_step = step.number + self._steps_to_hear

    def permit_load(self, step: Step, load: Load) -> Permit:
        if adapter := load.adapter:
            held = self._worker.adapters([adapter.id])
            if held.get(adapter.id, adapter.identity) != adapter.identity:
                return lambda: False
        return self._permit(step)

    def permit_saves(
        self, step: Step, saves: list[Save]
    ) -> tuple[list[tuple[Save, Permit]], list[Save]]:
        """The saves that may start now, earlier ones included, and those that never may."""
        permitted, refused = [], []
        for save in saves:
            since = max(self._weights.since, self._pages_since)
            if save.since < since or save.adapter in self._wrong_adapters:
                refused.append(save)
            else:
                self._held.append((save, self._permit(step), step.revocations))
        held, self._held = self._held, []
        for save, permit, revocations in held:
            if revocations != step.revocations or save.since < self._pages_since:
                refused.append(save)
            elif step.number >= self._heard_by_step:
                permitted.append((save, permit))
            else:
                self._held.append((save, permit, revocations))
        return permitted, refused

    def give_up(self, pages: set[int]) -> list[Save]:
        """Take out the held saves that would read these pages."""
        lost = [save for save, *_ in self._held if not pages.isdisjoint(save.pages)]
        self._held = [each for each in self._held if pages.isdisjoint(each[0].pages)]
        return lost

    def note_pages_discarded(self) -> None:
        self._pages_since = self._latest_step + 1

    def take_report(self) -> Report | None:
        report, self._report = self._report, None
        return report

    def _permit(self, step: Step) -> Permit:
        version, sample = self._weights.version, self._weights.sample
        is_named = version is not None and version == step.weights[self._rank]
        return lambda: is_named and not sample.differs

    def _reading_adapter(self, request: Any) -> Callable[[], str | None]:
        self._right_adapters.clear()
        return _adapters.reading(request)

    def _tell(self, report: Report) -> None:
        self._report = self._report.aggregate(report) if self._report else report
