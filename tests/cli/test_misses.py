"""`requests`, and `lookup` with what a user has at hand."""

import json

import pytest

from kvcached.wire.selector import fingerprint_of
from tests.explain.conftest import Engine, prompt
from tests.support import Daemon


@pytest.fixture(scope="module")
def node():
    with Daemon() as daemon:
        yield daemon


def test_requests_lists_and_filters_and_its_text_stays_text(cli, node):
    assert "No engine has looked up" in cli(node, "requests").out
    engine = Engine(node, "pod-7", tenant="blue")
    engine.ask(prompt(1), saves=True)
    engine.ask(prompt(1, blocks=10), own=8, reason="not_cacheable", detail="\x1b[2J")
    _, newest, oldest = cli(node, "requests").out.splitlines()
    assert newest.split()[2:11] == ["id", "pod-7", "m", "(blue)", "40", "8", "24", "RAM", "24"]
    assert newest.endswith(r"not cacheable: \x1b[2J") and oldest.endswith("never seen")
    [row] = cli(node, "requests", "--cause=never_seen", "--tenant=blue", "--json").data["requests"]
    assert row["loaded_tokens"] == 0
    assert "No recent request fits" in cli(node, "requests", "--engine=pod-8").out
    assert "pod-7" in (screen := cli(node, "top", "-n", "0.01").out) and "never seen 1" in screen


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_lookup_takes_a_tokenize_reply_and_a_raw_salt(cli, node, tmp_path, encoding):
    tokens, file = prompt(2), tmp_path / "reply.json"
    reply = {"count": 32, "max_model_len": 4096, "tokens": tokens, "token_strs": None}
    file.write_text(json.dumps(reply, indent=2), encoding, newline="\r\n")
    Engine(node, salt=fingerprint_of("team-a")).save(tokens)
    Engine(node, salt="team-b").save(tokens[:16])

    def look_up(*options):
        return cli(node, "lookup", "--tokens-file", file, *options).out

    assert "32 of 32 tokens" in look_up("--field", "salt=team-a")
    assert "16 of 32 tokens" in look_up("--model=m", "--salt=team-b")
    whole = "--model=m", "--dtype=float16", "--block-size=4", "--field=rank=0"
    assert "32 of 32 tokens" in look_up(*whole, "--salt=team-a")
    unsalted = look_up("--model=m")
    assert "32 of 32" not in unsalted and "there, not set in yours" in unsalted


def test_lookup_tells_a_lost_prompt_from_a_new_one(cli, node):
    engine = Engine(node, model="gone", salt=fingerprint_of("team-c"))
    engine.save(prompt(3))
    engine.cache.clear("gone")

    def look_up(tokens):
        return cli(node, "lookup", "--model=gone", "--salt=team-c", f"--tokens={tokens}").out

    assert "That block was cleared" in look_up(prompt(3))
    assert "no record of losing" in look_up(prompt(4))
    screen = cli(node, "top", "-n", "0.01").out
    assert "Lost       cleared 32" in screen
    assert "cleared 32768 (32" in cli(node, "stats").out
    assert "It was cleared" in cli(node, "lookup", engine.chains(prompt(3))[0][1][2].hex()).out
