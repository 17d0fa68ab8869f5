"""Load or recompute."""

import sys
from pathlib import Path

import pytest

from kvcached import InvalidRequest
from kvcached.core.delivery import Meter, Source, savings
from tests.cluster.helpers import PATIENT_MS, chain, join

MIB = 1 << 20
SLOW = [sys.executable, str(Path(__file__).with_name("slow_daemon.py")), "serve"]
# A block has 4 tokens and takes 1/16 s to load: the two are level at 64 tokens a second.
SIZE, QUICK_PREFILL, SLOW_PREFILL = 64 << 10, 100_000, 0.01


def deliver(meter, size, start, seconds):
    meter.begin(size, start)
    meter.end(size, start + seconds)


def test_a_meter_follows_a_change_of_speed_and_ignores_idle_time():
    meter = Meter()
    assert meter.seconds_per_byte(5.0) == 0
    for step in range(1000):
        deliver(meter, MIB, 10 + step * 0.002, 0.001)
    assert meter.bytes_per_second(12.0) == pytest.approx(1000 * MIB, rel=0.05)
    deliver(meter, MIB, 12.0, 1.0)
    assert meter.bytes_per_second(13.0) == pytest.approx(MIB, rel=0.2)


def test_reads_that_overlap_share_their_time():
    meter = Meter()
    for _ in range(4):
        meter.begin(MIB, 0.0)
    for _ in range(4):
        meter.end(MIB, 1.0)
    assert meter.bytes_per_second(1.0) == 4 * MIB


def test_a_stall_shows_before_it_ends_and_is_forgiven_later():
    meter = Meter()
    deliver(meter, MIB, 0.0, 0.001)
    meter.begin(MIB, 1.0)
    [saved] = savings([Source(meter, MIB, 1000)], 1000, now=3.0)
    assert saved == pytest.approx(1 - 4)
    meter.end(MIB, 3.0, delivered=0)
    assert meter.bytes_per_second(3.0) < MIB
    assert meter.bytes_per_second(200.0) > 1000 * MIB


def test_a_queue_is_waited_for_once():
    meter = Meter()
    deliver(meter, MIB, 0.0, 1.0)
    meter.begin(3 * MIB, 1.0)
    sources = [Source(None, MIB, 2), Source(meter, MIB, 2), Source(meter, MIB, 2)]
    assert list(savings(sources, 1, now=1.0)) == pytest.approx([2, -2, 1])


@pytest.fixture
def slow(make_daemon):
    """A stopped daemon with two chains on a throttled disk."""
    daemon = make_daemon(command=SLOW, peer_timeout_ms=PATIENT_MS)
    cache = daemon.client(timeout=60)
    chains = [chain(name, 4, SIZE).put(cache) for name in ("probe", "wanted")]
    cache.flush()
    daemon.stop()
    return daemon, *chains


def check_the_choice(cache, probe, wanted):
    def match(rate):
        return cache.match(wanted.digests, prefill_tokens_per_sec=rate)

    assert match(QUICK_PREFILL) == 4, "a source that has not been measured gets its turn"
    assert cache.get(probe.digests) == probe.blocks
    assert (match(QUICK_PREFILL), match(SLOW_PREFILL), match(None)) == (0, 4, 4)
    assert cache.get(wanted.digests[:2]) == wanted.blocks[:2]
    assert (match(QUICK_PREFILL), match(SLOW_PREFILL), match(None)) == (2, 4, 4)


def test_a_throttled_disk(slow):
    daemon, probe, wanted = slow
    cache = daemon.start().client(timeout=60)
    check_the_choice(cache, probe, wanted)
    assert 0 < cache.stats().ssd_read_bytes_per_sec < 16 * MIB
    for rate in (0, -1, float("nan"), "fast"):
        with pytest.raises(InvalidRequest, match="prefill_tokens_per_sec"):
            cache.match(wanted.digests, prefill_tokens_per_sec=rate)


def test_a_slow_peer(slow, make_daemon):
    holder, probe, wanted = slow
    _, cache = join([holder, make_daemon(start=False, peer_timeout_ms=PATIENT_MS)])
    probe.seen_by(cache)
    wanted.seen_by(cache)
    check_the_choice(cache, probe, wanted)
