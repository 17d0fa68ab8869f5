"""Hashing and matching a long prompt, beside a plain Python loop that only chains its digests."""

import random
import struct
from collections.abc import Iterator
from pathlib import Path
from statistics import median, quantiles
from time import perf_counter
from unittest.mock import patch

from blake3 import blake3

from bench.figures import Row
from kvcached import Client, Scope, accel
from tests.support import Daemon

SCOPE = Scope(model="bench", dtype="bfloat16", block_size=16)
TOKENS = 128_000
ROUNDS = 31


def plain_chain(tokens: list[int]) -> list[bytes]:
    digest, chain, pack = SCOPE.root, [], struct.Struct("<17I").pack
    for start in range(0, len(tokens), 16):
        digest = blake3(digest + pack(16, *tokens[start : start + 16])).digest()
        chain.append(digest)
    return chain


def one_round(cache: Client, tokens: list[int]) -> tuple[float, float]:
    began = perf_counter()
    chain = plain_chain(tokens)
    middle = perf_counter()
    count = cache.match(SCOPE.digests(tokens))
    ended = perf_counter()
    assert count == len(chain)
    cache.stats()  # The daemon finishes with the report before the next timing.
    return ended - middle, middle - began


def targets(folder: Path) -> Iterator[Row]:
    tokens = random.Random(0).choices(range(128_000), k=TOKENS)
    chain, figures, ratios = plain_chain(tokens), [], []
    with Daemon(parent_dir=folder, ssd_gib=0) as daemon:
        assert daemon.client().put(SCOPE, chain, [b"kv"] * len(chain)) == len(chain)
        for is_native in sorted({accel.ENABLED, False}, reverse=True):
            with patch.object(accel, "ENABLED", is_native):
                cache = daemon.client()  # A client takes its path when it connects.
                pairs = [one_round(cache, tokens) for _ in range(ROUNDS)]
            low, ratio, high = quantiles(ours / plain for ours, plain in pairs)
            ours, plain = (1e3 * median(column) for column in zip(*pairs, strict=True))
            ratios.append(ratio)
            figures.append(
                f"{ours:.1f} ms, {ratio:.2f} ({low:.2f}-{high:.2f}) of the loop's {plain:.1f}"
                if is_native
                else f"{ratio:.2f} without the extension"
            )
    what = f"Hashing and matching {TOKENS:,} tokens in blocks of 16"
    yield Row(what, "; ".join(figures), "under 0.5", ratios[0] < 0.5)
