"""Asks the daemon what it holds of a request, on threads, so that the scheduler never waits."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from kvcached import Client, Scope, Tier
from kvcached.connectors._shared.identity import fingerprint
from kvcached.connectors._shared.link import Link
from kvcached.connectors._shared.prefill import PrefillRate
from kvcached.connectors.vllm import _adapters
from kvcached.connectors.vllm._media import Media
from kvcached.connectors.vllm._messages import Adapter
from kvcached.connectors.vllm._residency import Residency
from kvcached.connectors.vllm._scope import Chains

logger = logging.getLogger(__name__)

_THREADS = 4


class Found(NamedTuple):
    """The result of a lookup."""

    chains: Chains | None = None
    """None if the request cannot be identified."""
    tiers: Sequence[Tier | None] = ()
    """One for each leading block that the daemon has for every rank."""
    adapter: Adapter | None = None


class Lookups:
    """The threads that hash requests and match them."""

    def __init__(self, link: Link, residency: Residency, rate: PrefillRate) -> None:
        self._link = link
        self._residency = residency
        self._rate = rate
        self._media = Media()
        # Its queue holds at most one lookup for each request that vLLM has accepted.
        self._threads = ThreadPoolExecutor(_THREADS, "kvcached-lookup")

    def start(
        self, request: Any, rank_fields: dict[int, dict[str, Any]], *, trusts_media: bool
    ) -> Future[Found]:
        # Tokens are only ever appended, and the count is taken on the scheduler's thread.
        tokens = request.num_tokens
        return self._threads.submit(self._find, request, tokens, rank_fields, trusts_media)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _find(
        self, request: Any, tokens: int, rank_fields: dict[int, dict[str, Any]], trusts_media: bool
    ) -> Found:
        try:
            own: dict[str, Any] = {}
            adapter = None
            if request.cache_salt:
                own["salt"] = fingerprint(request.cache_salt)
            if request.lora_request is not None:
                if (identity := _adapters.identify(request.lora_request)) is None:
                    return Found()
                adapter = Adapter(request.lora_request.lora_int_id, identity)
                # The name is all that a router knows of it.
                own |= {"adapter": identity, "adapter_name": request.lora_request.lora_name[:256]}
            scopes = {rank: Scope(**fields, **own) for rank, fields in rank_fields.items()}
            chains = Chains(scopes, self._media.items(request.mm_features, trusted=trusts_media))
            # The last token must be computed, to give the next one.
            chains.extend(request.all_token_ids, (tokens - 1) // scopes[0].block_size)
            tiers = self._link.call(lambda client: self._match(client, chains), None)
            return Found(chains, tiers or (), adapter)
        except Exception:
            logger.exception("kvcached leaves the request %r uncached", request.request_id)
            return Found()

    def _match(self, client: Client, chains: Chains) -> list[Tier | None]:
        # A token's KV is one block for each rank, and they all load from the same daemon.
        count, rate = chains.blocks, self._rate.tokens_per_sec
        rate = rate and rate * len(chains.digests)
        for chain in chains.digests.values():
            count = client.match(chain[:count], prefill_tokens_per_sec=rate)
        tiers = client.locate(chains.digests[0][:count])
        # vLLM will not load what its own cache still holds.
        own = self._residency.leading(chains.digests[0][:count])
        if own < count:
            for chain in chains.digests.values():
                client.prefetch(chain[own:count])
        return tiers
