"""Telling the daemon about looked-up requests, for its figures and its records of misses."""

import operator
import sys
import time
from array import array
from collections.abc import Iterable, Sequence
from numbers import Real

from kvcached.address import DIGEST_BYTES, Scope
from kvcached.client.arguments import checked_digest, checked_digests
from kvcached.errors import InvalidRequest
from kvcached.wire import local

Chain = tuple[Scope, Sequence[bytes]]

_MAX_DECLINED = 1024
_MAX_COUNT = 2**32 - 1
# A program that reports no requests has its matches reported for it, within this allowance.
_MATCHES_PER_SECOND = 200
_BLOCKS_PER_MATCH = 256


class Reports:
    """Builds one client's reports. Thread-safe."""

    def __init__(self) -> None:
        self._declined: dict[bytes, None] = {}
        self._allowance_spent_until = 0.0
        self._last_match: tuple[bytes, int] | None = None

    def note_weighing(self, matched: Sequence[bytes], worth_loading: int) -> None:
        """Remember the first block that a match left out because it would come too slowly."""
        if worth_loading < len(matched):
            if len(self._declined) >= _MAX_DECLINED:
                self._declined = dict.fromkeys(list(self._declined)[_MAX_DECLINED // 2 :])
            self._declined[matched[worth_loading]] = None

    def of_match(
        self, digests: list[bytes], layer: int, held: int, worth_loading: int
    ) -> local.MatchReport | None:
        """None past the allowance, and for a caller that asks again about a prompt that waits."""
        now = time.monotonic()
        if layer or not digests or self._allowance_spent_until > now:
            return None
        earlier, self._last_match = self._last_match, (digests[-1], worth_loading)
        if earlier == self._last_match and worth_loading < len(digests):
            return None
        cost = (1 + len(digests) / _BLOCKS_PER_MATCH) / _MATCHES_PER_SECOND
        self._allowance_spent_until = max(self._allowance_spent_until, now - 1) + cost
        return local.MatchReport(
            looked_up_at=now,
            digests=b"".join(digests[: local.MAX_CHAIN_BLOCKS]),
            stops=digests[worth_loading : worth_loading + 1],
            blocks=len(digests),
            matched_blocks=worth_loading,
            is_too_slow=worth_loading < held,
        )

    def of_request(
        self,
        request_id: str,
        chains: Sequence[Chain],
        *,
        tokens: int,
        engine_tokens: int,
        matched_tokens: int,
        loaded_tokens: int,
        looked_up_at: float | None,
        rate: float,
        token_ids: Sequence[int] | None,
        keys: Sequence[bytes | str] | None,
        missing: Iterable[bytes],
        reason: str | None,
        detail: str,
    ) -> local.RequestReport:
        """See `Client.report_request`. Raises `InvalidRequest`."""
        if not chains or not all(
            isinstance(chain, tuple | list) and len(chain) == 2 and isinstance(chain[0], Scope)
            for chain in chains
        ):
            raise InvalidRequest("chains must be a list of one or more (scope, digests) pairs")
        if reason is not None and reason not in local.REASONS:
            raise InvalidRequest(f"reason must be one of {', '.join(local.REASONS)}: {reason!r}")
        if not isinstance(looked_up_at, Real | None):
            raise InvalidRequest(f"looked_up_at must be a time.monotonic(), not {looked_up_at!r}")
        tokens = _count("tokens", tokens)
        engine_tokens = min(_count("engine_tokens", engine_tokens), tokens)
        loaded_tokens = min(_count("loaded_tokens", loaded_tokens), tokens - engine_tokens)
        matched_tokens = min(_count("matched_tokens", matched_tokens), tokens)
        if loaded_tokens:
            matched_tokens = max(matched_tokens, engine_tokens + loaded_tokens)

        scope, digests = chains[0]
        reached = max(engine_tokens, matched_tokens)
        position = reached // scope.block_size
        stops = []
        if position < len(digests):
            stops = _blocks_at(chains, reached) + checked_digests(missing)
            if not reason and self._take_declined(stops + _blocks_at(chains, matched_tokens)):
                reason = "too_slow"
        key = keys[position] if stops and keys is not None and position < len(keys) else b""
        if not isinstance(key, bytes | str):
            raise InvalidRequest(f"keys must be bytes or text, not {type(key).__name__}")
        return local.RequestReport(
            looked_up_at=time.monotonic() if looked_up_at is None else float(looked_up_at),
            digests=_joined(digests[: local.MAX_CHAIN_BLOCKS]),
            stops=stops[: local.MAX_BATCH],
            id=_text(request_id),
            scope=scope.pack(),
            other_roots=[other.root for other, _ in chains[1 : local.MAX_BATCH]],
            tokens=tokens,
            engine_tokens=engine_tokens,
            matched_tokens=matched_tokens,
            loaded_tokens=loaded_tokens,
            tokens_per_second=rate,
            token_ids=_packed(token_ids) if stops and reached < local.MAX_PROBE_TOKENS else b"",
            key=(key.encode() if isinstance(key, str) else key)[: local.MAX_PROBE_KEY],
            reason=reason or "",
            detail=_text(detail),
        )

    def _take_declined(self, digests: Iterable[bytes]) -> bool:
        declined = self._declined
        found = [digest for digest in digests if digest in declined]
        for digest in found:
            declined.pop(digest, None)
        return bool(found)


def _blocks_at(chains: Sequence[Chain], token: int) -> list[bytes]:
    """Each chain's block that holds this token."""
    return [
        checked_digest(digests[token // scope.block_size])
        for scope, digests in chains
        if token // scope.block_size < len(digests)
    ]


def _joined(digests: Sequence[bytes]) -> bytes:
    # The usual case must not cost an engine's scheduler a Python step for each block.
    try:
        if len(joined := b"".join(digests)) == DIGEST_BYTES * len(digests):
            return joined
    except TypeError:
        pass
    return b"".join(checked_digests(digests))


def _packed(token_ids: Sequence[int] | None) -> bytes:
    if token_ids is None:
        return b""
    try:
        head = token_ids[: local.MAX_PROBE_TOKENS]
        words = array("I", head.tolist() if hasattr(head, "tolist") else head)
    except (OverflowError, TypeError) as error:
        raise InvalidRequest(f"token_ids must be a flat sequence of token ids ({error})") from None
    if sys.byteorder == "big":
        words.byteswap()
    return words.tobytes()


def _count(name: str, value: int) -> int:
    try:
        if 0 <= (number := operator.index(value)) <= _MAX_COUNT:
            return number
    except TypeError:
        pass
    raise InvalidRequest(f"{name} must be an integer from 0 to {_MAX_COUNT}, not {value!r}")


def _text(value: object) -> str:
    return str(value)[: local.MAX_REQUEST_ID].encode(errors="replace").decode()
