"""Finds another scope that holds what a request missed."""

from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import chain, islice

import numpy as np

from kvcached.address import Scope, with_salt
from kvcached.core.scopes import ScopeTable, UnsaltedScopes
from kvcached.services.explain.totals import is_first_rank

MAX_COMPARED_SCOPES = 64
MAX_OPENINGS = 4096
_OPENING_BYTES = 4 * 256
_SCOPES_PER_OPENING = 2
_NEAREST_SCOPES = 4
_PARTS_OF_A_REQUEST = {"rank", "group", "kind", "needs"}


class OtherScopes:
    """Tries a few likely scopes, however many there are: those under which a prompt with the same
    opening was lately looked up, and the held ones that differ in the fewest fields."""

    def __init__(
        self,
        local: ScopeTable,
        on_peers: UnsaltedScopes,
        is_held: Callable[[bytes], bool],
    ) -> None:
        self._local = local
        self._on_peers = on_peers
        self._is_held = is_held
        self._by_opening: dict[int, tuple[bytes, ...]] = {}

    def remember(self, scope: Scope, opening: bytes) -> None:
        """`opening` is a prompt's packed tokens, or its key. Only a hash of it is kept."""
        key, packed = hash(opening[:_OPENING_BYTES]), scope.pack()
        others = [each for each in self._by_opening.pop(key, ()) if each != packed]
        self._by_opening[key] = (packed, *others[:_SCOPES_PER_OPENING])
        if len(self._by_opening) > MAX_OPENINGS:
            del self._by_opening[next(iter(self._by_opening))]

    def find(self, scope: Scope, token_ids: bytes, key: bytes, reached_tokens: int) -> Scope | None:
        """One that holds the block of `key`, or the prompt to beyond `reached_tokens`."""
        recent = self._by_opening.get(hash((key or token_ids)[:_OPENING_BYTES]), ())
        same_model = self._local.unsalted.of(scope.model) + self._on_peers.of(scope.model)
        held = chain(
            (
                with_salt(each, salt)
                for each in islice(filter(is_first_rank, same_model), MAX_COMPARED_SCOPES)
                for salt in dict.fromkeys((scope.fields.get("salt"), None))
            ),
            islice((each for each, _ in self._local), MAX_COMPARED_SCOPES),
        )
        # Each try hashes the part that matched, and after a match another scope is unlikely.
        nearest = _rivals(scope, held)[: 1 if reached_tokens and not key else _NEAREST_SCOPES]
        tokens = np.frombuffer(token_ids, "<u4", len(token_ids) // 4)
        for rival in _rivals(scope, [*map(Scope.unpack, recent), *nearest]):
            if key:
                if self._is_held(rival.key_digest(key)):
                    return rival
            elif self._holds_prompt(rival, tokens, reached_tokens // rival.block_size + 1):
                return rival
        return None

    def _holds_prompt(self, scope: Scope, tokens: np.ndarray, blocks: int) -> bool:
        size, done, parent = scope.block_size, 0, None
        if blocks * size > len(tokens):
            return False
        while done < blocks:  # In growing steps, since most scopes lack even the first block.
            end = min(blocks, 8 * done + 1)
            parent = scope.digests(tokens[done * size : end * size], parent=parent)[-1]
            if not self._is_held(parent):
                return False
            done = end
        return True


@lru_cache(maxsize=4096)
def differing_fields(ours: Scope, theirs: Scope) -> tuple[str, ...]:
    return tuple(sorted({name for name, _ in ours.fields.items() ^ theirs.fields.items()}))


def _rivals(scope: Scope, others: Iterable[Scope]) -> list[Scope]:
    """Nearest first, and without the request's own ranks and KV groups."""
    rivals = [
        other
        for other in dict.fromkeys(others)
        if is_first_rank(other)
        and "kind" not in other.fields
        and not _PARTS_OF_A_REQUEST.issuperset(differing_fields(scope, other))
    ]
    return sorted(rivals, key=lambda other: len(differing_fields(scope, other)))
