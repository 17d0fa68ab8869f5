"""Hit ratios and cost of the eviction policies, in the simulator.

The folder holds mooncake_conversation.jsonl, mooncake_synthetic.jsonl and coding_agent.jsonl.gz:
docs/performance.md says where they come from. The exit status is 1 if a target is missed.
"""

import argparse
import gc
import sys
import time
from array import array
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs

from bench import workloads
from kvcached.abc import Policy, PolicySettings, Tier
from kvcached.core.eviction.spilling import BATCH_BLOCKS
from kvcached.policies.learned import LearnedPolicy
from kvcached.policies.lru import LruPolicy
from kvcached.simulator.replay import Cache, replay
from kvcached.simulator.sizing import Study
from kvcached.simulator.trace import Trace, read_trace

FILES = {
    "conversation": "mooncake_conversation.jsonl",
    "synthetic": "mooncake_synthetic.jsonl",
    "coding": "coding_agent.jsonl.gz",
}
# In percent: what `lru` must reproduce within half a point, and the least that `learned` must get.
_TARGETS = {
    "conversation": {3655: (7.93, 15.52), 9139: (19.58, 23.64), 18279: (27.89, 30.01)},
    "synthetic": {4392: (26.23, 28.17), 21962: (58.88, 60.96)},
    "coding": {1336: (37.57, 50.84), 3340: (67.28, 75.14), 6680: (88.42, 89.16)},
}
_SHAPE_REQUESTS, _SHAPE_BLOCKS = 6000, 1600
_POLICY_CALLS = ("offer", "withdraw", "choose", "streak", "used", "forget", "tick")
# The daemon evicts this many blocks at a time, where the simulator would take a whole streak.
_BATCHES = {Tier.RAM: BATCH_BLOCKS, Tier.SSD: 4 * BATCH_BLOCKS}

Row = tuple[str, bool]


def traces(folder: Path, names: list[str]) -> Iterator[Row]:
    for name in names:
        study = Study(read_trace(str(folder / FILES[name])))
        for blocks, (lru_target, least) in _TARGETS[name].items():
            lru, learned, bound = _percents(study, blocks, "lru", "learned", "belady")
            yield (
                f"{name}, {blocks} blocks: lru {lru:.2f} (target {lru_target}), learned "
                f"{learned:.2f} (at least {least}), belady {bound:.2f}; "
                f"{(learned - lru) / (bound - lru):.0%} of the gap closed",
                abs(lru - lru_target) <= 0.5 and round(learned, 2) >= least,
            )


def shapes(folder: Path, names: list[str]) -> Iterator[Row]:
    for name, shape in workloads.SHAPES.items():
        yield _against_lru(name, shape(_SHAPE_REQUESTS, _SHAPE_BLOCKS), _SHAPE_BLOCKS)


def drift(folder: Path, names: list[str]) -> Iterator[Row]:
    for first, second in zip(names, names[1:] + names[:1], strict=True):
        both = workloads.joined(*(read_trace(str(folder / FILES[n])) for n in (first, second)))
        yield _against_lru(f"{first}, then {second}", both, 6680)


def cost(folder: Path, names: list[str]) -> Iterator[Row]:
    began = time.perf_counter()
    trace = read_trace(str(folder / FILES["conversation"]))
    replay(trace, LearnedPolicy, Cache.of_blocks(9139))
    seconds = time.perf_counter() - began
    yield f"conversation, read and simulated with learned: {seconds:.1f} s (under 60)", seconds < 60
    for label, sample, cache in [
        ("512-token blocks", _split_blocks(trace, 1, 4000), Cache.of_blocks(2000, 7139)),
        ("16-token blocks", _split_blocks(trace, 32, 300), Cache.of_blocks(16_000, 48_000)),
    ]:
        for policy in (LruPolicy, LearnedPolicy):
            stopwatch = _Stopwatch(policy)
            # As the daemon does at start-up. Otherwise the collector walks the trace in some call.
            gc.collect()
            gc.freeze()
            replay(sample, stopwatch, cache)
            share = 100 * stopwatch.seconds / len(sample.requests)
            yield (
                f"{policy.__name__}, two tiers of {label}, at 100 requests a second: {share:.1%} "
                f"of a core (under 10%); longest call {1000 * stopwatch.longest:.1f} ms (under 10)",
                share < 0.1 and stopwatch.longest < 0.01,
            )


def _percents(study: Study, blocks: int, *policies: str) -> list[float]:
    return [100 * study.at_blocks(policy, blocks).hit_ratio for policy in policies]


def _against_lru(name: str, trace: Trace, blocks: int) -> Row:
    lru, learned = _percents(Study(trace), blocks, "lru", "learned")
    return f"{name}, {blocks} blocks: lru {lru:.2f}, learned {learned:.2f}", learned >= lru - 1


def _split_blocks(trace: Trace, parts: int, requests: int) -> Trace:
    split = [
        request._replace(
            blocks=array("i", (b * parts - p for b in request.blocks for p in range(parts))),
            block_tokens=512 // parts,
        )
        for request in trace.requests[:requests]
    ]
    unique = max(max(request.blocks) for request in split)
    total = sum(len(request.blocks) for request in split)
    return attrs.evolve(trace, requests=split, total_blocks=total, unique_blocks=unique)


class _Stopwatch:
    """A factory for a policy whose calls are timed. The timing's own cost is partly included."""

    def __init__(self, factory: Callable[[PolicySettings], Policy]) -> None:
        self._factory = factory
        self.seconds = self.longest = 0.0

    def __call__(self, settings: PolicySettings) -> Policy:
        policy = self._factory(settings)
        for name in _POLICY_CALLS:
            setattr(policy, name, self._timed(getattr(policy, name)))
        streak = policy.streak

        def short_streak(tier: Tier, block: int, limit: int) -> int:
            return min(streak(tier, block, min(limit, _BATCHES[tier])), _BATCHES[tier])

        policy.streak = short_streak  # type: ignore[method-assign]
        return policy

    def _timed(self, call: Callable[..., Any]) -> Callable[..., Any]:
        now = time.perf_counter

        def timed(*arguments: object) -> object:
            began = now()
            result = call(*arguments)
            seconds = now() - began
            self.seconds += seconds
            self.longest = max(self.longest, seconds)
            return result

        return timed


def main() -> int:
    parts = {part.__name__: part for part in (traces, shapes, drift, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--traces", nargs="+", choices=FILES, default=list(FILES))
    args = parser.parse_args()
    missed = 0
    for part in args.parts:
        for text, is_met in parts[part](args.folder, args.traces):
            print("ok    " if is_met else "MISSED", text, flush=True)
            missed += not is_met
    return min(missed, 1)


if __name__ == "__main__":
    sys.exit(main())
