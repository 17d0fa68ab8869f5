"""One seed, from start to verdict."""

import contextlib
import gc
import logging
import os
import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import trio
from trio.testing import wait_all_tasks_blocked

from tests.simulation import system, wiring
from tests.simulation.audit import Audit, open_descriptors
from tests.simulation.faults import Faults
from tests.simulation.machine import Machine
from tests.simulation.model import Model
from tests.simulation.network import Network
from tests.simulation.scenario import Workload, draw_configs
from tests.simulation.world import PROCESS, Broken, Violation, World

_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


class Result(NamedTuple):
    seed: int
    violation: Violation | None
    trace_digest: str
    tally: Counter


async def suffer_faults(world, model, machines, nursery):
    await Workload(world, model, machines, Faults(world, model, machines, nursery)).run()


def simulate(seed, *, story=suffer_faults, configure=draw_configs, is_verbose=False):
    """`story` runs between the start of the daemons and the audit."""
    world = World(seed, is_verbose=is_verbose)
    with contextlib.ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kvsim", dir=_MEMORY)))
        stack.enter_context(_counting_descriptors(world))
        stack.enter_context(_watching_logs(world))
        for replacement in (*_scheduling(seed), *system.replacements(world)):
            stack.enter_context(_replaced(*replacement))
        world.tuning = wiring.draw_tuning(world)
        configs = configure(world, root)
        trio.run(_live, world, configs, story, clock=world.clock, instruments=[world])
        world.on_violation = lambda: None
    return Result(seed, world.violation, world.trace.hexdigest(), world.tally)


async def _live(world, configs, story):
    network = Network(world)
    machines = [Machine(world, network, config) for config in configs]
    model = Model(world, machines)
    if world.is_verbose:
        print(*(machine.config.kv for machine in machines), sep="\n")
    async with trio.open_nursery() as nursery:

        def abandon():
            for machine in machines:
                machine.is_retired = True
                machine.process.kill()
            nursery.cancel_scope.cancel()

        world.on_violation = abandon
        for machine in machines:
            nursery.start_soon(machine.run)
        for machine in machines:
            await machine.serving()
        await wait_all_tasks_blocked()
        audit = Audit(world, model, machines)
        await story(world, model, machines, nursery)
        audit.heal()
        await audit.run()


def _scheduling(seed):
    """trio's own switch for repeatable scheduling, which pytest-trio uses for Hypothesis."""
    scheduler = trio._core._run
    return (scheduler, "_ALLOW_DETERMINISTIC_SCHEDULING", True), (
        scheduler,
        "_r",
        random.Random(seed),
    )


@contextlib.contextmanager
def _replaced(owner, name, replacement):
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def _counting_descriptors(world):
    """Mappings keep theirs until they are collected. Freezing makes that cost only this run."""
    gc.freeze()
    gc.disable()
    before = open_descriptors()
    try:
        yield
        gc.collect()
        if (leaked := open_descriptors() - before) > 0:
            world.fail(Broken.LEAK, f"{leaked} descriptors are still open")
    finally:
        gc.enable()
        gc.unfreeze()


class _LogWatcher(logging.Handler):
    def __init__(self, world):
        super().__init__()
        self._world = world

    def emit(self, record):
        process = PROCESS.get()
        if process is None or process.is_dead:
            return
        if record.exc_info:
            self._world.fail(Broken.ERROR, f"{process.machine.name} logged {self.format(record)}")
        elif self._world.is_verbose:
            print(f"{'':10} {process.machine.name} logs: {record.getMessage()}")


@contextlib.contextmanager
def _watching_logs(world):
    logger = logging.getLogger("kvcached")
    level = logger.level
    logger.setLevel(logging.INFO if world.is_verbose else logging.ERROR)
    try:
        with (
            _replaced(logger, "handlers", [_LogWatcher(world)]),
            _replaced(logger, "propagate", False),
        ):
            yield
    finally:
        logger.setLevel(level)
