"""An engine in a process of its own, since vLLM keeps its connector in a global."""

import contextlib
import multiprocessing
import operator
import os
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import pytest

from tests.engines.vllm_support import ENVIRONMENT

os.environ.update(ENVIRONMENT)

from vllm.lora.request import LoRARequest

from kvcached.connectors.vllm import _guard, _internals, _provenance, _weights, _worker
from tests.engines import vllm_changes as changes
from tests.engines.vllm_engine import allow_async_scheduling, running_engine

# Each undoes one of the fixes.
BUGS = {
    "saves stale pages": [(_provenance.Provenance, "_stands_for", lambda *_: True)],
    "misses new weights": [(_weights.Weights, "check", lambda *_: False)],
    "trusts an adapter's files": [
        (_guard.Guard, "after_step", lambda *_: None),
        (_guard.Guard, "permit_load", lambda *_: lambda: True),
    ],
    "loads where vLLM would not": [(_internals, "model_forbids_prefixes", lambda _: False)],
}

_load = _worker.WorkerHalf._load
# For models with windows or states.
GROUP_BUGS = {
    "loads the first group alone": [
        (_worker.WorkerHalf, "_load", lambda half, parts, *more: _load(half, parts[:1], *more))
    ]
}


class Speculation(NamedTuple):
    tokens: list
    cached: int
    loaded: int
    drafted: int
    accepted: int


class Host:
    """What runs in that process."""

    def __init__(self):
        self._stack = contextlib.ExitStack()

    def start(self, model, uds, bug, options):
        self.stop()
        patch = self._stack.enter_context(pytest.MonkeyPatch.context())
        for change in (BUGS | GROUP_BUGS).get(bug, ()):
            patch.setattr(*change)
        if options.get("async_scheduling"):
            allow_async_scheduling(patch)
        daemon, extra = uds and SimpleNamespace(uds=uds), {"on_unsupported": "run_uncached"}
        self.engine = self._stack.enter_context(running_engine(model, daemon, extra, **options))

    def stop(self):
        self._stack.close()

    def run(self, prompts, new_tokens, adapter=None, **options):
        """Returns the replies, and how many of the requests loaded blocks."""
        loads = set()
        with pytest.MonkeyPatch.context() as patch:
            if half := self.engine.half:
                hear = half.hear
                patch.setattr(half, "hear", lambda ids, news: loads.update(ids) or hear(ids, news))
            lora = adapter and LoRARequest(*adapter)
            replies = self.engine.run_all(prompts, new_tokens, lora, **options)
        return replies, 0 if self.engine.failed else len(loads)

    def speculate(self, prompt, new_tokens):
        engine, names = self.engine, ("draft_tokens", "accepted_tokens")
        before = [engine.counter(f"spec_decode_num_{name}") for name in names]
        reply = engine.run(prompt, new_tokens)
        after = [engine.counter(f"spec_decode_num_{name}") for name in names]
        counts = map(operator.sub, after, before)
        return Speculation(reply.tokens, *engine.cached, engine.loaded, *counts)

    def forget(self):
        self.engine.forget()

    def wait_for_hits(self, prompt):
        self.engine.wait_for_hits(prompt)

    def add_adapter(self, adapter):
        self.engine.llm.llm_engine.add_lora(LoRARequest(*adapter))

    def remove_adapter(self, number):
        self.engine.llm.llm_engine.remove_lora(number)

    def change_weights(self, way, folder, running=None):
        """With `running`, in the middle of a request for that prompt."""
        if running:
            self.engine.add(running, new_tokens=70)
            self.engine.step_until(lambda: self.engine.scheduler.running)
        changes.WAYS[way](self.engine, folder)
        self.engine.drain()
        self.engine.settle()

    def run_steered(self, prompt):
        with changes.steer(self.engine):
            self.engine.run(prompt)

    def reset(self, connector=False):
        assert self.engine.llm.reset_prefix_cache(reset_connector=connector)

    def pause(self):
        self.engine.core.pause_scheduler()
        self.engine.core.resume_scheduler()


_host = Host()


def _call(name, arguments, options):
    return getattr(_host, name)(*arguments, **options)


class Remote(contextlib.AbstractContextManager):
    """Has `Host`'s methods."""

    def __init__(self, environment=None):
        context = multiprocessing.get_context("spawn" if environment else "forkserver")
        context.set_forkserver_preload([__name__])
        self._pool = ProcessPoolExecutor(1, context)
        if environment:
            with mock.patch.dict(os.environ, environment):
                self._pool.submit(int).result()

    def __getattr__(self, name):
        return lambda *given, **named: self._pool.submit(_call, name, given, named).result(300)

    def __exit__(self, *_):
        self.stop()
        self._pool.shutdown()
