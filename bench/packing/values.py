"""What real KV looks like, and how many of its values the format's windows leave out."""

from collections.abc import Iterator

import numpy
import torch

from bench.packing.samples import MODELS, paged, samples
from kvcached.connectors._shared.packing import reference
from kvcached.wire.packed import TILE_VALUES, VALUES_PER_EXCEPTION

_COLUMNS = (
    *("Model", "Text", "Keys", "Values", "Worst layer", "Worst block", "Plain blocks"),
    *("15 commonest exponents", "Entropy"),
)


def table() -> Iterator[str]:
    room = 100 / VALUES_PER_EXCEPTION
    yield f"Exceptions, in percent of the values. A block has room for {room:.2f}."
    yield f"| {' | '.join(_COLUMNS)} |"
    for sample in (each for model in MODELS for each in samples(model)):
        layers = paged(sample.kv)
        apart = numpy.array([[_outside(layer[:, part]) for part in (0, 1)] for layer in layers])
        blocks = numpy.array([_outside(block) for block in torch.stack(layers, dim=1)])
        exponents = numpy.bincount(_bits(sample.kv) >> 7 & 0xFF) / sample.kv.numel()
        shares = (*apart.mean(axis=0), apart.mean(axis=1).max(), blocks.max())
        cells = (
            *(sample.model, sample.text, *(f"{100 * share:.3f}" for share in shares)),
            f"{(blocks > 1 / VALUES_PER_EXCEPTION).sum()} of {len(blocks)}",
            f"{100 * numpy.sort(exponents)[:-15].sum():.3f}",
            f"{16 / (8 + _entropy(exponents)):.2f} times",
        )
        yield f"| {' | '.join(cells)} |"


def _bits(values: torch.Tensor) -> numpy.ndarray:
    return values.contiguous().view(torch.uint16).numpy().ravel()


def _outside(values: torch.Tensor) -> float:
    magnitudes = _bits(values) >> 8 & 0x7F
    tiles = numpy.split(magnitudes, range(TILE_VALUES, len(magnitudes), TILE_VALUES))
    return sum(len(reference.window(tile)[1]) for tile in tiles) / len(magnitudes)


def _entropy(shares: numpy.ndarray) -> float:
    shares = shares[shares > 0]
    return float(-(shares * numpy.log2(shares)).sum())
