"""How many tokens of real KV one daemon's RAM takes, packed and plain."""

from collections.abc import Iterator

import torch

from bench.figures import GIB, MIB, Row
from bench.packing.samples import BLOCK_TOKENS, MODELS, paged, samples
from kvcached import Scope
from kvcached.connectors._shared import transfer
from kvcached.connectors._shared.link import Link
from tests.support import Daemon

RAM_BYTES = 256 * MIB
SCOPE = Scope(model="bench-packing", dtype="bfloat16", block_size=1)


def tokens_held() -> Iterator[Row]:
    with Daemon(ram_gib=RAM_BYTES / GIB, ssd_gib=0, ram_high_watermark=1.0) as daemon:
        link = Link(daemon.uds, 60)
        for model in MODELS:
            texts = [paged(sample.kv) for sample in samples(model)]
            layers = list(map(torch.cat, zip(*texts, strict=True)))
            plain, packed = (_fill(link, layers, pack) for pack in (False, True))
            figure = f"{packed} against {plain}, {packed / plain:.3f} times"
            what = f"Tokens of {model} in {RAM_BYTES // MIB} MiB"
            yield Row(what, figure, "1.28 times", packed >= 1.28 * plain)
        transfer.close(link)


def _fill(link: Link, layers: list[torch.Tensor], pack: bool) -> int:
    """One chain that is twice too long, of which a full cache keeps the head."""
    link.client.clear()
    memory = transfer.pages_of(layers, pack=pack)
    pages = [number % len(layers[0]) for number in range(2 * RAM_BYTES // memory.block_bytes)]
    digests = SCOPE.digests(range(len(pages)))
    held = transfer.save(
        link, memory, SCOPE, digests, pages, parent=None, layers=len(layers), fence=None
    )
    copies = [torch.zeros_like(layer) for layer in layers]
    count = transfer.load(link, transfer.pages_of(copies), digests, pages, fence=None)
    assert count == held < len(pages), "the cache is not full, or lost blocks"
    for layer, copy in zip(layers, copies, strict=True):
        assert torch.equal(layer.view(torch.int16), copy.view(torch.int16)), "the bytes differ"
    return held * BLOCK_TOKENS
