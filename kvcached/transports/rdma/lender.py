"""The side of a transfer that has the blocks. It only grants; the other side's NIC moves them."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvcached.abc import Address, BlockHost, Lease
from kvcached.errors import FormatError
from kvcached.transports.rdma.pair import Pair
from kvcached.wire import frame, rdma

_END = rdma.encode(frame.End())


class _Offer(NamedTuple):
    """A `Blocks` frame that awaits its `Taken`."""

    leases: Sequence[Lease]
    size: int
    keys: int


async def serve_fetch(
    pair: Pair, addresses: Sequence[Address], host: BlockHost, traffic: Counter[str]
) -> None:
    if not addresses:
        await pair.send(_END)
    sent: set[Address] = set()
    done = 0
    while done < len(addresses):
        async with host.lend(addresses[done:]) as lent:
            if not lent:
                raise RuntimeError("BlockHost.lend returned no entry")
            done += len(lent)
            # Several addresses may be layers of one block.
            fresh = {each.meta.address: each for each in lent if each is not None}
            leases = [lease for address, lease in fresh.items() if address not in sent]
            sent.update(fresh)
            await lend(pair, leases, traffic, lambda _: None, end=done >= len(addresses))


async def lend(
    pair: Pair,
    leases: Sequence[Lease],
    traffic: Counter[str],
    report: Callable[[Sequence[bool]], None],
    *,
    end: bool,
) -> None:
    """Let the peer read `leases`, and `report` which it kept. No grant outlives this call."""
    parts = deque(rdma.batches([lease.meta for lease in leases]))
    offers: deque[_Offer] = deque()
    signs_of_life = 0
    try:
        while parts or offers or end:
            if parts and rdma.window_is_open(len(offers), sum(offer.size for offer in offers)):
                part = leases[parts.popleft()]
                grants, keys = await _grant(pair, part)
                offers.append(_Offer(part, sum(lease.meta.size for lease in part), keys))
                signs_of_life += len(part) + offers[-1].size // rdma.READ_BYTES
                await pair.send(rdma.encode(frame.Blocks(lease.meta for lease in part), grants))
            elif end and not parts:
                end = False
                await pair.send(_END)
            else:
                reply, _ = rdma.decode(await pair.receive())
                if not isinstance(reply, frame.Taken):
                    raise FormatError(f"answered blocks with {type(reply).__name__}")
                if not reply.flags and signs_of_life:
                    signs_of_life -= 1
                    continue
                if len(reply.flags) != len(offers[0].leases):
                    raise FormatError("did not say which of the blocks it took")
                offer = offers.popleft()
                traffic["bytes_sent"] += offer.size
                report(reply.flags)
                await pair.revoke(offer.keys)
        await pair.await_revocations()
    except BaseException:
        pair.close()
        raise


async def _grant(pair: Pair, leases: Sequence[Lease]) -> tuple[list[rdma.Grant], int]:
    """Lend exactly the blocks' bytes, and count the keys. Blocks that touch share one."""
    addresses = [pair.device.locate(lease) for lease in leases]
    grants: list[rdma.Grant] = []
    keys = 0
    for index, lease in enumerate(leases):
        end = addresses[index] + lease.meta.size
        if index + 1 == len(leases) or addresses[index + 1] != end:
            run = addresses[len(grants) : index + 1]
            key = await pair.lend(run[0], end - run[0])
            grants += [rdma.Grant(address, key) for address in run]
            keys += 1
    return grants, keys
