"""Asks for blocks that are no run of a chain, such as the states along a prompt. Not public."""

from kvcached.block import Tier
from kvcached.client.arguments import batches
from kvcached.client.client import Client
from kvcached.client.runs import session_of
from kvcached.wire import local


def find(client: Client, digests: list[bytes]) -> list[Tier | None]:
    """As `Client.locate`, with `Tier.REMOTE` for a block that only a peer holds."""
    session = session_of(client)
    if not session.mapping.has_peers():
        return client.locate(digests)
    return [
        Tier(tier) if tier else None
        for batch in batches(digests)
        for tier in session.call(local.Locate(batch, 0, with_peers=True), local.Numbers).values
    ]
