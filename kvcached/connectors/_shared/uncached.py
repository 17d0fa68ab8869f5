"""The record of what a connector left uncached, and why."""

import logging
import threading
from collections import Counter

MAX_REASONS = 64
_OTHER = "other"


class Uncached:
    """Counts requests by the reason that they went uncached, and logs each reason once.

    Thread-safe. A reason is a short name, such as an argument's, that can label a metric. Those
    past the first `MAX_REASONS` count as "other".
    """

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()

    def note(self, reason: str, explanation: str) -> str:
        """Returns the name under which it was counted."""
        with self._lock:
            if reason not in self._counts and len(self._counts) >= MAX_REASONS:
                reason = _OTHER
            self._counts[reason] += 1
            is_first = self._counts[reason] == 1
        if is_first:
            self._logger.warning("kvcached leaves requests uncached (%r): %s", reason, explanation)
        return reason

    def counts(self) -> Counter[str]:
        with self._lock:
            return self._counts.copy()
