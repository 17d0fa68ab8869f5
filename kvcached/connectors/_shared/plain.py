"""Plain torch copies: the way that works on any device, when the quicker ones do not."""

import math
from collections.abc import Sequence

import torch

# A step borrows one tensor's share of this on the device.
_STEP_BYTES = 16 << 20


def copy(
    tensors: Sequence[torch.Tensor],
    arena: memoryview,
    offsets: Sequence[int],
    pages: Sequence[int],
    to_pages: bool,
) -> None:
    """Copy the block at each offset to or from the page beside it, on the current stream."""
    widths = [math.prod(tensor.shape[1:]) for tensor in tensors]
    size, memory = sum(widths), torch.frombuffer(arena, dtype=torch.uint8)
    step = max(1, _STEP_BYTES // size)
    with torch.inference_mode():
        for first in range(0, len(pages), step):
            index = torch.tensor(pages[first : first + step], device="cpu")
            blocks = [memory[offset : offset + size] for offset in offsets[first : first + step]]
            # By way of other memory: CUDA refuses a range that is only partly registered.
            if to_pages:
                parts = torch.stack(blocks).split(widths, dim=1)
                for tensor, part in zip(tensors, parts, strict=True):
                    tensor[index] = part.reshape(len(index), *tensor.shape[1:]).to(tensor.device)
            else:
                staged = torch.cat([tensor[index].flatten(1).cpu() for tensor in tensors], dim=1)
                for block, row in zip(blocks, staged, strict=True):
                    block.copy_(row)
