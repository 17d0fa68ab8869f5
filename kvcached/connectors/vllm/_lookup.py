"""Asks the daemon what it holds of a request, on threads, so that the scheduler never waits."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from kvcached import Client, Tier
from kvcached.connectors._shared.identity import fingerprint
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.prefill import PrefillRate
from kvcached.connectors.vllm import _adapters
from kvcached.connectors.vllm._chains import Chains
from kvcached.connectors.vllm._hits import Hit, Search
from kvcached.connectors.vllm._media import Media
from kvcached.connectors.vllm._messages import Adapter
from kvcached.connectors.vllm._residency import Residency
from kvcached.connectors.vllm._streams import Streams

logger = logging.getLogger(__name__)

_THREADS = 4


class Query(NamedTuple):
    """What the scheduler's thread knew when it asked."""

    request: Any
    tokens: int
    """How many the request had. Tokens are only ever appended."""
    longest_hit: int
    fields: dict[str, Any]
    """Those of the scope that are the engine's."""
    trusts_media: bool
    weighs: bool = True
    """Whether to leave out what would load more slowly than it computes."""


class Found(NamedTuple):
    """The result of a lookup."""

    chains: Chains | None = None
    """None if the request cannot be identified."""
    tiers: Sequence[Tier | None] = ()
    """Where `hit` is, for each aligned stretch of its tokens."""
    adapter: Adapter | None = None
    hit: Hit = Hit()
    own: Hit = Hit()
    """What this engine's own streams have. It is `hit`, unless other engines' have more."""


class Lookups:
    """The threads that hash requests and match them."""

    def __init__(
        self, link: Link, streams: Streams, residency: Residency, rate: PrefillRate
    ) -> None:
        self._link = link
        self._streams = streams
        self._residency = residency
        self._rate = rate
        self._media = Media()
        # Its queue holds at most one lookup for each request that vLLM has accepted.
        self._threads = ThreadPoolExecutor(_THREADS, "kvcached-lookup")

    def start(self, query: Query) -> Future[Found]:
        return self._threads.submit(self._find, query)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _find(self, query: Query) -> Found:
        request = query.request
        try:
            fields, adapter = dict(query.fields), None
            if request.cache_salt:
                fields["salt"] = fingerprint(request.cache_salt)
            if request.lora_request is not None:
                if (identity := _adapters.identify(request.lora_request)) is None:
                    return Found()
                adapter = Adapter(request.lora_request.lora_int_id, identity)
                # The name is all that a router knows of it.
                name = request.lora_request.lora_name[:256]
                fields |= {"adapter": identity, "adapter_name": name}
            media = self._media.items(request.mm_features, trusted=query.trusts_media)
            chains = Chains(self._streams, fields, request.all_token_ids, media)
            # Here, so that the saves need not hash the prompt on the scheduler's thread.
            known = chains.identified(query.tokens)
            for stream in self._streams.own:
                chains.digests(stream, self._streams.group(stream).needed(known)[-1:])
            found = Found(chains, (), adapter)
            return self._link.call(lambda client: self._match(client, query, found), found)
        except Exception:
            logger.exception("kvcached leaves the request %r uncached", request.request_id)
            return Found()

    def _match(self, client: Client, query: Query, found: Found) -> Found:
        streams, chains = self._streams, found.chains
        assert chains is not None
        search = Search(
            client, streams, chains, self._rate.tokens_per_sec if query.weighs else None
        )
        reusable = min(streams.reusable(query.tokens), chains.identified(query.tokens))
        hit = own = search.hit(streams.own, reusable, query.longest_hit)
        if own.tokens < streams.aligned(min(reusable, query.longest_hit)):
            for other in search.promising(own.tokens):
                if (longer := search.hit(other, reusable, query.longest_hit)).tokens > hit.tokens:
                    hit = longer
        tiers = search.tiers(hit)
        search.prefetch(hit, self._in_engine(chains, hit.tokens))
        return found._replace(tiers=tiers, hit=hit, own=own)

    def _in_engine(self, chains: Chains, tokens: int) -> int:
        """How many of the first `tokens` vLLM's own cache still holds, and will not load."""
        if self._streams.tails(self._streams.own):
            return 0  # Without the window or the state, it reuses none of them.
        stream = self._streams.own[0]
        group = self._streams.group(stream)
        blocks = self._residency.leading(chains.digests(stream, group.needed(tokens)))
        return blocks * group.block_size
