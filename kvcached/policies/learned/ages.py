"""The scale of ages that the model works on: bins of half an octave, in the clock's ticks."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating]
Ints = NDArray[np.intp]

BINS = 40
_EDGES = 2 ** (np.arange(BINS + 1) / 2) - 1
STARTS, WIDTHS = _EDGES[:-1], np.diff(_EDGES)


def positions(ages: Floats) -> Floats:
    """Each age's bin, with a fraction for how far into it the age is."""
    found: Floats = np.minimum(2 * np.log2(1 + ages), BINS - 1.001)
    return found
