"""Prefill and decode apart: a prefiller hands a prompt's KV to a decoder, through the daemons.

The prefiller saves its blocks as it always does, and its reply says how many tokens they cover. The
reply may outrun them, so the decoder waits until its lookup finds that many, or until a deadline.
"""

import logging
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from kvcached.connectors._shared.identity import fingerprint
from kvcached.connectors._shared.link import Link
from kvcached.connectors.vllm import _internals
from kvcached.connectors.vllm._messages import Stream
from kvcached.connectors.vllm._request import Tracked
from kvcached.connectors.vllm._stats import Tally
from kvcached.connectors.vllm._streams import Streams

logger = logging.getLogger(__name__)

# Text, because some proxies turn numbers into floats: a version, the tokens, and the prompt's mark.
_KEY = "kvcached_handoff"
_TICKET = re.compile(r"1:([0-9]{1,10}):([0-9a-f]{32})")
_MIN_POLL_SECONDS = 0.01
_ADVICE = {
    "late": "its blocks did not come within `timeout`: the two nodes' daemons must be peers",
    "other_scope": "the two engines' scopes or prompts differ: compare the scopes in their logs",
}


@dataclass
class _Expected:
    tokens: int
    mark: str
    since: float | None = None
    """When vLLM first had room for the request."""
    failure: str = "not_loaded"
    """The outcome, should the tokens not be there when the request runs."""


class Handoffs:
    """Both sides of it, since any engine may be either. Only the scheduler's thread calls it."""

    def __init__(
        self,
        engine: _internals.Scheduler,
        link: Link,
        streams: Streams,
        tally: Tally,
        look_up: Callable[[Tracked], None],
    ) -> None:
        self._link = link
        self._streams = streams
        self._tally = tally
        self._look_up = look_up
        self._min_computed_tokens = engine.min_computed_tokens
        # Beside another connector the hand-off is that one's: vLLM stops if both answer.
        self._is_enabled = engine.has_only_our_connector
        self._expected: dict[str, _Expected] = {}
        self._advised: set[str] = set()

    # In the prefiller.

    def send(self, tracked: Tracked) -> dict[str, object] | None:
        """The `kv_transfer_params` for the reply to a request that has ended."""
        self._expected.pop(tracked.request.request_id, None)
        if not (self._is_enabled and _parameter(tracked.request, "do_remote_decode")):
            return None
        reusable = self._streams.reusable(tracked.request.num_prompt_tokens)
        tokens = min(tracked.run.resumable, reusable) if self._link.up else 0
        self._tally.note_handoff("sent" if tokens else "nothing_to_send")
        ticket = f"1:{tokens}:{self._mark(tracked, self._streams.own, tokens)}"
        return {"do_remote_prefill": True, "do_remote_decode": False, _KEY: ticket}

    # In the decoder.

    def admit(self, request: Any) -> None:
        ticket = _parameter(request, _KEY)
        found = self._is_enabled and isinstance(ticket, str) and _TICKET.fullmatch(ticket)
        if found and int(found[1]):
            self._expected[request.request_id] = _Expected(int(found[1]), found[2])

    def expects(self, request: Any) -> bool:
        return request.request_id in self._expected

    def waits(self, tracked: Tracked, at_hand: int) -> bool:
        """Whether to wait for more than `at_hand` tokens. Meanwhile it looks up again."""
        if (expected := self._expected.get(tracked.request.request_id)) is None:
            return False
        now = time.monotonic()
        if expected.since is None:
            readable = self._streams.own, *self._streams.others
            if expected.mark not in (self._mark(tracked, s, expected.tokens) for s in readable):
                expected.failure = "other_scope"
                return False
            most = tracked.request.num_tokens - self._min_computed_tokens
            expected.tokens = self._streams.aligned(
                min(expected.tokens, most, tracked.max_loaded_tokens)
            )
            expected.since = now
        if at_hand >= expected.tokens:
            return False
        if (waited := now - expected.since) >= self._link.timeout:
            expected.failure = "late"
            return False
        is_due = now - tracked.looked_up_at >= max(_MIN_POLL_SECONDS, waited / 8)
        if is_due and tracked.lookup is None:
            self._look_up(tracked)
        return True

    def settle(self, request: Any) -> None:
        """Count the outcome for a request that now starts to compute."""
        if (expected := self._expected.pop(request.request_id, None)) is None:
            return
        outcome = expected.failure
        if request.num_computed_tokens >= expected.tokens:
            outcome = "received"
        elif not self._link.up:
            outcome = "daemon_away"
        self._tally.note_handoff(outcome)
        if outcome in _ADVICE and outcome not in self._advised:
            self._advised.add(outcome)
            logger.warning(
                "kvcached computes a prompt that was handed off, as %s", _ADVICE[outcome]
            )

    def _mark(self, tracked: Tracked, streams: Sequence[Stream], tokens: int) -> str:
        """Names the request's first `tokens` in these streams, and is no key to their blocks."""
        chains = tracked.found and tracked.found.chains
        if not (chains and tokens <= chains.identified(tracked.request.num_tokens)):
            return fingerprint(None)
        last = range(tokens // self._streams.group(streams[0]).block_size)[-1:]
        return fingerprint([digest.hex() for digest in chains.digests(streams[0], last)])


def _parameter(request: Any, key: str) -> object:
    parameters = request.kv_transfer_params
    return parameters.get(key) if isinstance(parameters, dict) else None
