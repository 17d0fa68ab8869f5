"""The engine's prefill rate, which turns tokens into seconds saved."""

from types import SimpleNamespace

import pytest

from kvcached.connectors.vllm import _throughput


def test_prefills_that_overlap_add_up_and_idle_time_does_not_count(monkeypatch):
    rates = _throughput.Rates(enabled=False)

    def prefill(tokens, start, end):
        monkeypatch.setattr(_throughput, "time", SimpleNamespace(monotonic=lambda: end))
        rates.observe(tokens, end - start)

    prefill(10, 0, 0.5)
    assert rates.engine_tokens_per_sec is None
    for _ in range(4):
        prefill(1000, 1, 2)
    assert rates.engine_tokens_per_sec == pytest.approx(4000)
    prefill(1000, 50.25, 50.5)
    prefill(3000, 50, 51)
    assert rates.engine_tokens_per_sec == pytest.approx(4000, rel=0.01)
    assert rates.tokens_per_sec is None
