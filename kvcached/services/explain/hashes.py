"""Short hashes of digests, a run at a time."""

import numpy as np
from numpy.typing import NDArray

_FACTORS = np.array(
    [0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93], np.uint64
)
_HALF = np.uint64(32)


def hashes_of(digests: bytes) -> NDArray[np.uint64]:
    """One for each of the joined digests. Callers choose digests, so every byte is mixed in."""
    words = np.frombuffer(digests, np.uint64, len(digests) // 32 * 4).reshape(-1, 4)
    mixed: NDArray[np.uint64] = (words ^ words >> _HALF) @ _FACTORS
    mixed ^= mixed >> _HALF
    mixed *= _FACTORS[1]
    return mixed ^ mixed >> _HALF
