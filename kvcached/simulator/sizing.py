"""Questions put to a trace: the hit ratio at a size, and the size for a hit ratio."""

import math
from collections.abc import Callable, Mapping
from functools import partial

import attrs

from kvcached import plugins
from kvcached.block import MAX_BLOCK_BYTES, PAGE_BYTES, padded
from kvcached.core.tenancy.accounts import Quotas
from kvcached.errors import ConfigError, InvalidRequest
from kvcached.simulator.belady import Belady
from kvcached.simulator.replay import Cache, Hits, PolicyFactory, replay
from kvcached.simulator.trace import Request, Trace
from kvcached.wire.packed import format_of

BOUND = "belady"
_SEARCH_PRECISION = 1.02


@attrs.frozen
class Result:
    policy: str
    hit_ratio: float
    capacity_blocks: int
    """For sizes in bytes, how many blocks of the mean size they hold."""
    ram_bytes: int | None = None
    """As in the config, so with the room above the watermark. None if block sizes are unknown."""
    ssd_bytes: int = 0
    ssd_hit_ratio: float = 0.0
    dropped_share: float = 0.0
    """Of the bytes put, those that left RAM before the SSD had written them."""
    written_per_byte_put: float = 0.0
    tenant_hit_ratios: Mapping[str, float] = attrs.field(factory=dict)
    """If the trace names tenants. "" stands for the requests with none."""


def policy_factory(name: str, trace: Trace) -> PolicyFactory:
    if name.casefold() == BOUND:
        return partial(Belady, trace)
    try:
        return plugins.load_plugin(plugins.POLICY, name)
    except ConfigError as error:
        raise InvalidRequest(f"{error}; the simulator also has {BOUND}") from None


class Study:
    """One trace, with what is known of its blocks' sizes."""

    def __init__(
        self,
        trace: Trace,
        *,
        bytes_per_token: int | None = None,
        is_packed: bool = False,
        block_tokens: int | None = None,
        watermark: float = 1.0,
        ssd_bytes_per_second: float = math.inf,
        options: Mapping[str, object] | None = None,
        tenants: Quotas | None = None,
        progress: Callable[[str, float], None] = lambda label, share: None,
    ) -> None:
        self.trace = attrs.evolve(trace, block_tokens=block_tokens or trace.block_tokens)
        self._bytes_per_token = bytes_per_token
        self._is_packed = is_packed
        self._watermark = watermark
        self._ssd_bytes_per_second = ssd_bytes_per_second
        self._options = options
        self._tenants = tenants or {}
        named = {request.tenant for request in trace.requests}
        if absent := sorted(self._tenants.keys() - named):
            raise InvalidRequest(f'no line of the trace has the "tenant" {absent[0]!r}')
        self._progress = progress
        self._unique_bytes: int | None = None
        if bytes_per_token or all(request.block_bytes for request in trace.requests):
            self._unique_bytes = numbered = 0
            for request in trace.requests:
                # Blocks are numbered as they first appear, and new ones end a request.
                new = max(0, request.blocks[-1] - numbered)
                self._unique_bytes += new * padded(self._block_bytes(request))
                numbered += new

    def at_blocks(self, policy: str, blocks: int) -> Result:
        """One tier that holds exactly this many blocks."""
        hits = self._replay(policy, Cache.of_blocks(blocks), blocks)
        return Result(
            policy, hits.ratio, blocks, self._ram_for(blocks), tenant_hit_ratios=hits.by_tenant
        )

    def at_bytes(self, policy: str, ram_bytes: int, ssd_bytes: int) -> Result:
        if self._unique_bytes is None:
            raise InvalidRequest(
                "the trace does not say how large its blocks are: add --bytes-per-token, which is "
                "2 x layers x KV heads x head size x bytes a value"
            )
        below, rate = int(ram_bytes * self._watermark), self._ssd_bytes_per_second
        headroom = None if rate == math.inf else ram_bytes - below
        cache = Cache(
            below, ssd_bytes, self._block_bytes, headroom, rate, watermark=self._watermark
        )
        blocks = (cache.ram_bytes + ssd_bytes) * self.trace.unique_blocks // self._unique_bytes
        hits = self._replay(policy, cache, blocks)
        return Result(
            policy,
            hits.ratio,
            blocks,
            ram_bytes,
            ssd_bytes,
            hits.ssd,
            hits.dropped,
            hits.written,
            hits.by_tenant,
        )

    def size_for(self, policy: str, hit_ratio: float) -> Result | None:
        """A single tier that reaches `hit_ratio`, within 2% of the least. None if none does."""
        trace = self.trace
        wanted = hit_ratio - 0.5 / trace.total_blocks
        if self._tenants:
            raise InvalidRequest("--target-hit-ratio takes no --tenant: give sizes to try")
        if wanted > trace.best_hit_ratio:
            return None
        too_few, enough = 0, trace.unique_blocks
        best = Result(policy, trace.best_hit_ratio, enough, self._ram_for(enough))
        while enough > max(too_few + 1, too_few * _SEARCH_PRECISION):
            blocks = round(math.sqrt(max(too_few, enough / 64) * enough))
            blocks = min(max(blocks, too_few + 1), enough - 1)
            ram_bytes = self._ram_for(blocks)
            tried = (
                self.at_bytes(policy, ram_bytes, 0) if ram_bytes else self.at_blocks(policy, blocks)
            )
            if tried.hit_ratio >= wanted:
                enough, best = blocks, tried
            else:
                too_few = blocks
        return best

    def _replay(self, policy: str, cache: Cache, blocks: int) -> Hits:
        progress = partial(self._progress, f"{policy}, {blocks:,} blocks")
        factory = policy_factory(policy, self.trace)
        cache = attrs.evolve(cache, tenants=self._tenants)
        return replay(self.trace, factory, cache, options=self._options, progress=progress)

    def _ram_for(self, blocks: int) -> int | None:
        if self._unique_bytes is None:
            return None
        held_bytes = blocks * self._unique_bytes / self.trace.unique_blocks
        return int(held_bytes / self._watermark) + PAGE_BYTES

    def _block_bytes(self, request: Request) -> int:
        if not self._bytes_per_token:
            return request.block_bytes or PAGE_BYTES
        tokens = request.block_tokens or self.trace.block_tokens
        if not tokens:
            raise InvalidRequest(
                "the trace does not say how long its blocks are: add --block-tokens"
            )
        if tokens * self._bytes_per_token > MAX_BLOCK_BYTES:
            raise InvalidRequest(
                f"{tokens} tokens of {self._bytes_per_token} bytes make a block of over 1 GiB, "
                "which is the limit: --bytes-per-token is the size of one token's keys and values"
            )
        size = tokens * self._bytes_per_token
        form = format_of(size) if self._is_packed else None
        return (form and form.stored_bytes(layers=1)) or size
