"""One node prefills and the other decodes, behind vllm-router."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.connectors.models import tokens
from tests.router.fleet import BLOCK, await_peers, complete, new_tokens_of, running_router

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def proxy(nodes):
    await_peers(nodes)
    prefiller, decoder = (node.server.url for node in nodes)
    roles = ["--prefill", prefiller, "--decode", decoder]
    with running_router("--vllm-pd-disaggregation", "--policy=round_robin", *roles) as running:
        yield running


def alone(node, prompt):
    """The tokens from one engine that reuses nothing."""
    return new_tokens_of(complete(node.server, prompt, cache_salt=secrets.token_hex()))


def test_the_decoder_computes_at_most_the_last_block(nodes, proxy):
    prefiller, decoder = nodes
    lengths = [20, 33, 64, 65, 200, 256, 500]
    prompts = [tokens(length, seed=100 + length) for length in lengths]
    expected = [alone(decoder, prompt) for prompt in prompts]
    received = decoder.handoffs("received")
    for prompt, right in zip(prompts, expected, strict=True):
        before = decoder.prompt_tokens("local_compute")
        assert new_tokens_of(complete(proxy, prompt)) == right
        computed = decoder.prompt_tokens("local_compute") - before
        print(f"of {len(prompt)} tokens the decoder computed {computed:.0f}")
        assert 0 < computed <= BLOCK
    assert decoder.handoffs("received") - received == len(prompts) - 1

    # By now the prefiller's own cache has lost this prompt.
    before = prefiller.prompt_tokens("external_kv_transfer")
    complete(proxy, prompts[4] + expected[4] + tokens(50))
    assert prefiller.prompt_tokens("external_kv_transfer") - before == 200 // BLOCK * BLOCK


@pytest.mark.parametrize("victim", [0, 1], ids=["the prefiller's", "the decoder's"])
def test_killing_a_daemon_midway_fails_no_request(nodes, proxy, victim):
    prefiller, decoder = nodes
    prompts = [tokens(130, seed=1000 * victim + 1000 + n) for n in range(25)]
    expected = [alone(decoder, prompt) for prompt in prompts]
    received = decoder.handoffs("received")

    # This one is certain to be between the two engines, whatever the others are doing.
    reply = complete(prefiller.server, prompts[0], 1, kv_transfer_params={"do_remote_decode": True})
    with ThreadPoolExecutor(4) as threads:
        replies = [threads.submit(complete, proxy, prompt) for prompt in prompts[1:]]
        replies[7].result()
        nodes[victim].daemon.freeze()
        with ThreadPoolExecutor(1) as thread:
            parameters = reply["kv_transfer_params"]
            held_up = thread.submit(
                complete, decoder.server, prompts[0], kv_transfer_params=parameters
            )
            time.sleep(0.2)
            nodes[victim].daemon.kill()
    assert [new_tokens_of(each.result()) for each in (held_up, *replies)] == expected
    assert 0 < decoder.handoffs("received") - received < len(prompts)

    nodes[victim].await_gauge(0, "scheduler")
    nodes[victim].revive()
    await_peers(nodes)
    before = decoder.prompt_tokens("local_compute")
    complete(proxy, tokens(130, seed=5000 + victim))
    assert decoder.prompt_tokens("local_compute") - before == 130 % BLOCK
