"""vLLM with `pack`, and without it on the same daemon."""

import pytest

from tests.connectors.models import tokens
from tests.engines.vllm_engine import running_engine

pytestmark = pytest.mark.timeout(900)


def test_packed_blocks_give_what_plain_ones_give(model_folder, daemon):
    model, prompt = model_folder(num_hidden_layers=4), tokens(100)

    def ratio(engine):
        return engine.counter("kvcached_saved_kv_bytes") / engine.counter(
            "kvcached_saved_stored_bytes"
        )

    with running_engine(model, daemon, {"pack": True}, dtype="bfloat16") as engine:
        engine.run(prompt)
        hits = [engine.run(prompt)]
        assert engine.loaded
        assert ratio(engine) > 1.28
    with running_engine(model, daemon, dtype="bfloat16") as engine:
        hits.append(engine.run(prompt))
        assert engine.loaded
        daemon.client().clear()
        engine.run(prompt)
        assert hits == [engine.run(prompt)] * 2
        assert engine.loaded
