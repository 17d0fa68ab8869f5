"""Works out how many tokens a trace's blocks have."""

import logging
from collections import Counter

from kvcached.wire.trace import TraceRequest

log = logging.getLogger(__name__)

_TOLERATED_MISFITS = 0.01


class BlockSizeHints:
    """What the lines state, and what their lengths allow. A partial last block may have no id."""

    def __init__(self) -> None:
        self._stated: Counter[int] = Counter()
        self._shapes: Counter[tuple[int, int]] = Counter()

    def add(self, line: TraceRequest) -> None:
        if line.block_size:
            self._stated[line.block_size] += len(line.hash_ids)
        elif line.input_length:
            self._shapes[line.input_length, len(line.hash_ids)] += 1

    def block_tokens(self) -> int | None:
        """The usual size, or None. Logs a warning if any line's length contradicts the best one."""
        candidates = [size for size, _ in self._stated.most_common(1)] or self._guesses()
        if not candidates:
            return None
        size = min(candidates, key=self._misfits)
        if not (misfits := self._misfits(size)):
            return size
        is_used = bool(self._stated) or misfits <= _TOLERATED_MISFITS * self._shapes.total()
        tokens, ids = next(shape for shape in self._shapes if not _fits(size, *shape))
        log.warning(
            "%d of the trace's lines do not fit blocks of %d tokens, such as one with %d hash ids "
            "and an input_length of %d: %s unless --block-tokens gives it",
            misfits,
            size,
            ids,
            tokens,
            "that size is used" if is_used else "the size is unknown",
        )
        return size if is_used else None

    def _guesses(self) -> list[int]:
        """The likeliest first."""
        if not self._shapes:
            return []
        guesses = []
        # Whole blocks throughout, in prompts of several lengths.
        quotients = {divmod(tokens, ids) for tokens, ids in self._shapes}
        if len(self._shapes) > 1 and len(quotients) == 1 and not min(quotients)[1]:
            guesses.append(min(quotients)[0])
        powers: Counter[int] = Counter()
        for (tokens, ids), lines in self._shapes.items():
            powers[1 << ((tokens - 1) // ids).bit_length()] += ids * lines
        ((power, _),) = powers.most_common(1)
        guesses += [power, power // 2 or 1, 2 * power]
        # Any other size, if the lengths leave only one.
        least = max(-(-tokens // ids) for tokens, ids in self._shapes)
        if self._misfits(least + 1):
            guesses.append(least)
        return guesses

    def _misfits(self, size: int) -> int:
        return sum(lines for shape, lines in self._shapes.items() if not _fits(size, *shape))


def _fits(size: int, tokens: int, ids: int) -> bool:
    return (ids - 1) * size < tokens < (ids + 1) * size
