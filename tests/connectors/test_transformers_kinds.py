"""Models with sliding windows, chunked attention and recurrent states."""

import pytest
import torch
from transformers import DynamicCache

from kvcached import InvalidRequest
from kvcached.connectors._shared.windows import Window, longest_restorable
from kvcached.connectors.transformers import PrefixCache, _blocks
from tests.connectors.models import KINDS, MIXED_WINDOWS, model_of, tiny_model, tokens
from tests.connectors.support import GREEDY, PROMPT, restored, using
from tests.support.records import requests_of


def logits_of(generate, prompt=PROMPT):
    output = generate(prompt, output_logits=True, return_dict_in_generate=True, **GREEDY)
    return torch.stack(output.logits)


def two_step_logits(model):
    """What transformers computes with its own cache, if it runs the prompt's last block apart."""
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        model(PROMPT[:, :96], **using(cache))
    return logits_of(lambda *given, **options: model.generate(*given, **using(cache), **options))


@pytest.mark.parametrize("kind", KINDS)
def test_another_model_object_hits_and_so_does_the_next_turn(connect, kind):
    model = model_of(kind)
    turn = connect(model).generate(PROMPT, do_sample=False, max_new_tokens=20, min_new_tokens=20)
    prefixes = connect(model_of(kind))
    assert restored(prefixes) == 96
    torch.testing.assert_close(
        logits_of(prefixes.generate), two_step_logits(model), atol=1e-4, rtol=0
    )
    longer = torch.cat([turn, torch.tensor([tokens(5, seed=1)])], dim=1)
    assert restored(prefixes, longer) == 112
    assert torch.equal(prefixes.generate(longer, **GREEDY), model.generate(longer, **GREEDY))
    assert not prefixes.uncached


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_state_in_16_bits_comes_back_bit_for_bit(connect, mode):
    prefixes = connect(model_of("qwen3_5_text").to(torch.bfloat16))
    with mode():
        cold = logits_of(prefixes.generate)
        assert restored(prefixes) == 96
        assert torch.equal(logits_of(prefixes.generate), cold)


@pytest.mark.parametrize("kind", ["gemma3_text", "mistral", "qwen3_5_text"])
def test_the_third_question_after_a_system_prompt_hits(connect, kind):
    model, found = model_of(kind), []
    prefixes = connect(model)
    for seed in (1, 2, 3):
        prompt = torch.tensor([tokens(100) + tokens(100, seed)])
        found.append(restored(connect(model), prompt))
        assert torch.equal(prefixes.generate(prompt, **GREEDY), model.generate(prompt, **GREEDY))
    assert found == [0, 0, 96]


def test_a_hit_loads_and_a_cache_holds_only_the_window(connect, shared_daemon, monkeypatch):
    layers = ["sliding_attention"] * 5 + ["full_attention"]
    model = tiny_model("gemma3_text", **MIXED_WINDOWS, layer_types=layers, num_hidden_layers=6)
    prefixes, prompt = connect(model), torch.tensor([tokens(1025)])
    prefixes.generate(prompt, max_new_tokens=1)
    loaded, load = [], _blocks.transfer.load

    def count_bytes(link, memory, *arguments, **options):
        count = load(link, memory, *arguments, **options)
        loaded.append(count * memory.block_bytes)
        return count

    monkeypatch.setattr(_blocks.transfer, "load", count_bytes)
    cache = prefixes.restore(prompt)
    needed = (1024 + 5 * 47) * 2 * 2 * 32 * 4
    assert needed <= sum(loaded) <= 1.01 * needed
    assert shared_daemon.client().stats().warm_blocks == 64 + 3
    assert cache.layers[0].keys.shape[2] < 48 + 2 * 16


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text"])
def test_a_window_or_a_state_hangs_from_the_block_at_its_end(connect, monkeypatch, kind):
    puts, save = [], _blocks.transfer.save

    def spy(link, memory, scope, digests, *arguments, **options):
        puts.append((scope, digests, options["parent"]))
        return save(link, memory, scope, digests, *arguments, **options)

    monkeypatch.setattr(_blocks.transfer, "save", spy)
    connect(model_of(kind)).generate(PROMPT, **GREEDY)
    (_, full, _), (scope, digests, parent) = puts
    assert parent == full[5]
    assert digests == scope.digests(PROMPT[0])[:2:-1][: len(digests)]
    assert "needs" not in scope.fields
    assert connect(model_of("mistral")).scope.fields["needs"] == "none"


def test_a_damaged_state_falls_back_to_an_earlier_one(connect, make_daemon):
    daemon, model = make_daemon(), model_of("qwen3_5_text")
    prefixes = connect(model, daemon.uds)
    prefixes.generate(PROMPT[:, :40], max_new_tokens=1)
    expected = prefixes.generate(PROMPT, **GREEDY)
    daemon.client().flush()
    daemon.restart(kill=True)
    digest = prefixes._description.scopes[1].digests(PROMPT[0])[5]
    (file,) = daemon.ssd_dir.rglob(digest.hex()[:16] + "*")
    with file.open("r+b") as stream:
        stream.seek(5000)
        stream.write(b"damage")
    cache = connect(model, daemon.uds).restore(PROMPT)
    assert cache.get_seq_length() == 32
    assert torch.equal(model.generate(PROMPT, **using(cache), **GREEDY), expected)


def test_each_row_of_a_batch_keeps_its_own_state(connect):
    model, batch = model_of("granitemoehybrid"), torch.tensor([tokens(100), tokens(100, seed=1)])
    prefixes = connect(model)
    cache = prefixes.restore(batch, torch.ones_like(batch))
    with torch.no_grad():
        model(batch[:, :96], **using(cache))
    cache.batch_select_indices(torch.tensor([1, 0]))
    assert prefixes.save(cache) == 2 * 96
    for prompt in batch.split(1):
        assert restored(prefixes, prompt) == 96
        ours, theirs = (logits_of(each.generate, prompt) for each in (prefixes, model))
        torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=0)


def test_an_edited_state_is_not_saved(connect):
    model = model_of("mamba2")
    prefixes = connect(model)
    with torch.inference_mode():
        cache = prefixes.restore(PROMPT)
        model(PROMPT[:, :50], **using(cache))
        cache.layers[1].recurrent_states[0].zero_()
        model(PROMPT[:, 50:96], **using(cache))
    assert (prefixes.save(cache), prefixes.uncached) == (0, {"cache_edited": 1})


def test_a_step_that_is_taken_back_leaves_no_state_behind(connect):
    """On a GPU, `generate` runs one step too many and crops it."""
    model = model_of("qwen3_5_text")
    prefixes = connect(model)
    cache = prefixes.restore(PROMPT)
    with torch.no_grad():
        model(PROMPT[:, :80], **using(cache))
        model(PROMPT[:, 80:95], **using(cache))
        cache.activate_past_recording(recurrent_states_to_keep=1)
        model(PROMPT[:, :1], **using(cache))
        cache.crop(-1)
        model(PROMPT[:, 95:96], **using(cache))
    assert prefixes.save(cache) == 96
    torch.testing.assert_close(
        logits_of(prefixes.generate), two_step_logits(model), atol=2e-3, rtol=0
    )


def test_a_restored_window_cannot_be_cropped_away(connect):
    prefixes = connect(model_of("mistral"))
    prefixes.generate(PROMPT[:, :65], max_new_tokens=1)
    with pytest.raises(InvalidRequest, match="cropped"):
        prefixes.restore(PROMPT).crop(-20)


def test_each_request_is_reported_with_what_it_loaded_or_why_not(connect, daemon):
    prefixes = connect(model_of("gemma3_text"), daemon.uds, engine_name="reporter")
    for prompt in (PROMPT, PROMPT, PROMPT[:, :40]):
        prefixes.generate(prompt, max_new_tokens=1)
    prefixes.generate(PROMPT, max_new_tokens=1, is_causal=False)
    records = requests_of(daemon, "reporter", 4)
    assert [(r["tokens"], r["loaded_tokens"], r["cause"]) for r in records] == [
        (100, 0, "never_seen"),
        (100, 96, ""),
        (40, 0, "incomplete"),
        (100, 0, "not_cacheable"),
    ]
    assert daemon.client().stats().tokens_saved == 96


def test_the_self_test_covers_every_group(shared_daemon, monkeypatch):
    tested = []
    monkeypatch.setattr(_blocks.transfer, "self_test", lambda pages, _: tested.append(pages))
    with PrefixCache(model_of("qwen3_5_text"), shared_daemon.uds):
        assert [len(pages.tensors[0].shape) for pages in tested] == [4, 3]


@pytest.mark.parametrize("window", [1, 2, 5])
def test_the_longest_restorable_prefix_is_found_in_every_pattern(window):
    for pattern in range(1 << 8):
        held = [bool(pattern >> block & 1) for block in range(8)]

        def count(first, end, held=held):
            return [*held[first:end][::-1], False].index(False)

        whole = [end for end in range(9) if all(held[max(0, end - window) : end])]
        found = longest_restorable(8, [Window(lambda end: max(0, end - window), count)])
        assert found == max(whole)
