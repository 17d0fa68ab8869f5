"""vllm-router sends a later turn to the node whose daemon holds the earlier ones."""

import random
import time

import pytest

from tests.connectors.models import tokens
from tests.router.fleet import BLOCK, GPU_TOKENS, MODEL, complete, new_tokens_of, running_router

pytestmark = pytest.mark.timeout(900)
CHATS = 20
# Events are one-way: nothing says when the router has them. The connector sends ten times a second.
DELIVERY_SECONDS = 1.5


@pytest.fixture
def router(nodes):
    urls = [node.server.url for node in nodes]
    sources = [f"--kv-event-source={node.server.url}={node.event_source}" for node in nodes]
    events = [f"--kv-event-model={MODEL}", f"--kv-event-block-size={BLOCK}", *sources]
    with running_router("--policy=kv_aware", *events, "--worker-urls", *urls) as running:
        time.sleep(DELIVERY_SECONDS)
        yield running


def fill_own_caches(nodes, rng):
    for node in nodes * 2:
        complete(node.server, tokens(GPU_TOKENS - 1, rng.random()), 1)
    time.sleep(DELIVERY_SECONDS)


def route(router, nodes, prompt):
    """The reply, and the number of the node that gave it."""
    before = nodes[1].server.metric("vllm:prompt_tokens_total")
    reply = complete(router, prompt)
    return reply, int(nodes[1].server.metric("vllm:prompt_tokens_total") > before)


def test_later_turns_reach_the_node_whose_daemon_holds_them(nodes, router):
    rng = random.Random(0)
    homes = rng.sample([0, 1] * (CHATS // 2), CHATS)
    chats = [tokens(200, rng.random()) for _ in homes]
    for chat, home in zip(chats, homes, strict=True):
        chat += new_tokens_of(complete(nodes[home].server, chat))

    for tier in ("host", "disk"):
        if tier == "disk":
            for node in nodes:
                node.daemon.client(timeout=60).flush()
                node.daemon.restart(kill=True)
            time.sleep(DELIVERY_SECONDS)
        fill_own_caches(nodes, rng)
        right = held_blocks = 0
        own_hits = [node.prompt_tokens("local_cache_hit") for node in nodes]
        for chat, home in zip(chats, homes, strict=True):
            held_blocks += (len(chat) - 1) // BLOCK
            chat += tokens(40, rng.random())
            reply, chosen = route(router, nodes, chat)
            chat += new_tokens_of(reply)
            right += chosen == home
        print(f"from {tier}: {right} of {CHATS} later turns reached the right node")
        assert right >= 0.95 * CHATS
        assert [node.prompt_tokens("local_cache_hit") for node in nodes] == own_hits
        name = "vllm:prompt_tokens_cached_by_source_total"
        assert sum(node.server.metric(name, tier) for node in nodes) >= 0.95 * held_blocks * BLOCK


def test_the_router_hears_what_an_idle_engine_s_daemon_drops(nodes, router):
    rng = random.Random(1)
    prompts = [tokens(400, rng.random()) for _ in range(8)]
    for prompt in prompts:
        complete(nodes[1].server, prompt[:100])
        complete(nodes[0].server, prompt)
    fill_own_caches(nodes, rng)
    assert [route(router, nodes, prompt)[1] for prompt in prompts[:4]] == [0] * 4

    nodes[0].daemon.client(timeout=60).clear()
    time.sleep(DELIVERY_SECONDS)
    assert [route(router, nodes, prompt)[1] for prompt in prompts[4:]] == [1] * 4
