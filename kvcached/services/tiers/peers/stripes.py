"""Cutting a long fetch into stripes, so that it uses several connections and several holders."""

from collections.abc import Iterator, Sequence

from kvcached.cluster.peers import Peer

MIN_STRIPE_BYTES = 2 << 20
"""A request costs the event loops of both nodes about as much time as this takes to arrive."""
MAX_STRIPE_BYTES = 32 << 20
# Below this rate the link is the limit and not a core. Stripes would only share it, and so make
# the first block, which a read needs first, come later.
_SLOW_BYTES_PER_SECOND = 150e6
_UNMEASURED_SECONDS_PER_BYTE = 1e-9


def plan(
    count: int, size: int, holders: Sequence[Peer], free_lanes: int, now: float
) -> Iterator[tuple[Peer, slice]]:
    """Share `count` blocks of `size` bytes among `holders`, each of which has them all.

    `free_lanes` is how many more fetches the transport could run at full speed. Each stripe goes
    to the holder that would have delivered it first.
    """
    costs = {peer: peer.meter.seconds_per_byte(now) for peer in holders}
    fastest = min(filter(None, costs.values()), default=_UNMEASURED_SECONDS_PER_BYTE)
    wanted = len(holders)
    if fastest * _SLOW_BYTES_PER_SECOND < 1:
        wanted = max(wanted, free_lanes, -(-count * size // MAX_STRIPE_BYTES))
    stripes = max(1, min(wanted, count, count * size // MIN_STRIPE_BYTES))
    queued = {peer: peer.meter.queued_bytes for peer in holders}
    for number in range(stripes):
        part = slice(count * number // stripes, count * (number + 1) // stripes)
        length = size * (part.stop - part.start)
        done_in = {peer: (queued[peer] + length) * (costs[peer] or fastest) for peer in holders}
        peer = min(holders, key=done_in.__getitem__)
        queued[peer] += length
        yield peer, part
