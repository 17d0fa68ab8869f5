"""The counters of the last few minutes, so that the status page opens with its charts drawn."""

import json
from collections import deque

import trio

from kvcached.services.api.status import Status

STEP_SECONDS = 5
KEPT_SECONDS = 900
_STARTING_SECONDS = 0.5

# What the page's charts use.
_STATS = (
    *("hit_tokens", "miss_tokens", "tokens_saved"),
    *("ram_used_bytes", "ram_cap_bytes", "ssd_used_bytes", "ssd_cap_bytes"),
    *("ram_hits", "ssd_hits", "remote_hits", "peer_hits", "puts", "spills"),
    *("held_bytes", "usable_bytes", "bytes_put", "bytes_written", "lost_bytes"),
)


class History:
    """Samples are kept as JSON, so that a page's request costs only a join."""

    def __init__(self, status: Status) -> None:
        self._status = status
        self._samples: deque[str] = deque(maxlen=KEPT_SECONDS // STEP_SECONDS + 1)

    async def run(self) -> None:
        while True:
            if not self._status.is_ready:  # The tiers are still being listed, or have stopped.
                await trio.sleep(_STARTING_SECONDS)
                continue
            sample = self._status.counters()
            sample["stats"] = {name: sample["stats"][name] for name in _STATS}
            self._samples.append(json.dumps(sample))
            await trio.sleep(STEP_SECONDS)

    def as_json(self) -> bytes:
        """A list of samples, oldest first, each in the form of `/status.json`."""
        return f"[{','.join(self._samples)}]".encode()
