"""A checksum of weights that is computed where they lie, to notice a change."""

import torch

_WORDS_PER_ROW = 1021  # A prime, so that rows do not line up with a weight's own.


def device_checksum(data: torch.Tensor) -> torch.Tensor:
    """One integer for a flat tensor of bytes. It copies none of them, and does not wait."""
    start = -data.storage_offset() % 8
    rows = max(0, len(data) - start) // (8 * _WORDS_PER_ROW)
    end = start + rows * 8 * _WORDS_PER_ROW
    parts = [data[:start].long(), data[end:].long()]
    if rows:
        words = data[start:end].view(torch.int64).view(rows, _WORDS_PER_ROW)
        parts += [words.sum(0), words.sum(1)]
    totals = torch.cat(parts)
    # Folding the high half down keeps changes to sign bits from overflowing out of the product.
    totals ^= totals >> 32
    return (totals * torch.arange(1, 2 * len(totals) + 1, 2, device=data.device)).sum()
