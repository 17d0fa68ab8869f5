import logging
import os
import subprocess
import sys
import time

import pytest
import torch
import transformers
from peft import PromptTuningConfig, get_peft_model

from kvcached import Client, InvalidRequest
from kvcached.connectors import Unsupported
from kvcached.connectors.transformers import PrefixCache
from tests.connectors.models import LATENT_ATTENTION, tiny_model, tokens
from tests.connectors.support import CACHE_KEYWORD, GREEDY, PROMPT, restored, using, with_lora
from tests.support import wait_until

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "dtype", "changes"),
    [
        ("llama", torch.float32, {}),
        ("llama", torch.bfloat16, {}),
        ("gpt2", torch.float32, {}),
        ("qwen3", torch.float16, {}),
        ("deepseek_v3", torch.float32, LATENT_ATTENTION),
    ],
)
def test_the_restored_cache_is_the_saved_one_bit_for_bit(connect, kind, dtype, changes, device):
    model, prompt = tiny_model(kind, **changes).to(device, dtype), PROMPT.to(device)
    first = connect(model)
    live = first.restore(prompt)
    cold = model.generate(prompt, **using(live), **GREEDY)
    assert first.save(live, cold) == 96

    cache = connect(tiny_model(kind, **changes).to(device, dtype)).restore(prompt)
    assert isinstance(cache, transformers.DynamicCache)
    for ours, theirs in zip(cache.layers, live.layers, strict=True):
        assert torch.equal(ours.keys, theirs.keys[:, :, :96])
        assert torch.equal(ours.values, theirs.values[:, :, :96])
    if dtype is torch.float32:  # Coarser types round differently when a prompt is run in parts.
        plain = model.generate(prompt, **GREEDY)
        assert torch.equal(cold, plain)
        assert torch.equal(model.generate(prompt, **using(cache), **GREEDY), plain)


def test_packing_changes_no_logit(connect, shared_daemon):
    model, logits, sizes = tiny_model(num_hidden_layers=8).bfloat16(), [], []
    for pack in (False, True):
        shared_daemon.client().clear()
        (writer := connect(model, pack=pack)).generate(PROMPT, max_new_tokens=1)
        cache = connect(model, pack=not pack).restore(PROMPT)
        assert cache.get_seq_length() == 96
        logits.append(model(PROMPT[:, 96:], **using(cache)).logits)
        sizes.append(
            writer.saved_bytes["saved_stored_bytes"] / writer.saved_bytes["saved_kv_bytes"]
        )
    assert torch.equal(*logits)
    assert sizes == [1, pytest.approx(0.77, abs=0.005)]


def test_a_layer_can_be_read_by_its_own_address(connect, shared_daemon):
    model = tiny_model()
    prefixes = connect(model)
    cache = prefixes.restore(PROMPT)
    model(PROMPT, **using(cache))
    prefixes.save(cache)
    block = shared_daemon.client().get(prefixes.scope.digests(PROMPT[0]), layer=1)[2]
    layer = torch.stack([cache.layers[1].keys, cache.layers[1].values])
    assert block == layer[:, 0, :, 32:48].detach().numpy().tobytes()


def test_the_next_turn_reuses_the_answer(connect):
    model = tiny_model()
    prefixes = connect(model)
    turn = prefixes.generate(PROMPT, do_sample=False, max_new_tokens=40, min_new_tokens=40)
    longer = torch.cat([turn, torch.tensor([tokens(30, seed=1)])], dim=1)
    assert restored(prefixes, longer) == 128
    assert torch.equal(prefixes.generate(longer, **GREEDY), model.generate(longer, **GREEDY))
    assert restored(prefixes, longer) == 160


@pytest.mark.parametrize(("length", "expected"), [(1, 0), (16, 0), (17, 16), (96, 80)])
def test_the_last_token_is_left_to_compute(connect, length, expected):
    model, prompt = tiny_model(), PROMPT[:, :length]
    prefixes = connect(model)
    prefixes.generate(PROMPT, **GREEDY)
    assert restored(prefixes, prompt) == expected
    assert torch.equal(prefixes.generate(prompt, **GREEDY), model.generate(prompt, **GREEDY))


def test_a_batch_gets_the_prefix_that_every_row_has(connect):
    model = tiny_model()
    prefixes = connect(model)
    prefixes.generate(PROMPT, **GREEDY)
    batch = torch.tensor([tokens(100), tokens(40) + tokens(60, seed=1)])
    inputs = {"input_ids": batch, "attention_mask": torch.ones_like(batch), **GREEDY}
    assert restored(prefixes, batch) == 32
    for _ in range(2):
        assert torch.equal(prefixes.generate(**inputs), model.generate(**inputs))
        assert restored(prefixes, batch) == 96


@pytest.mark.parametrize(
    "search",
    [
        {"num_beams": 3, "num_return_sequences": 3},
        {"num_beams": 2},
        {"do_sample": True, "num_return_sequences": 2},
    ],
)
def test_other_searches_give_the_same_answers_and_save_true_blocks(connect, search):
    model = tiny_model()
    prefixes = connect(model)
    options = {"max_new_tokens": 30, "min_new_tokens": 30, **search}
    for _ in range(2):
        torch.manual_seed(0)
        ours = prefixes.generate(PROMPT, **options)
        torch.manual_seed(0)
        assert torch.equal(ours, model.generate(PROMPT, **options))
    for row in ours:
        cache = prefixes.restore(row[None])
        length = cache.get_seq_length()
        assert length >= 96
        true = model(row[None, :length])[CACHE_KEYWORD]
        torch.testing.assert_close(cache.layers[1].keys, true.layers[1].keys, atol=1e-3, rtol=0)


@pytest.mark.parametrize("give_mask", [True, False])
@pytest.mark.parametrize("padding", [0, 2])
def test_padded_input_is_not_cached(connect, shared_daemon, give_mask, padding):
    model = tiny_model()
    prefixes = connect(model)
    prompt = torch.tensor([[padding] * 5 + tokens(95)])
    mask = (prompt != padding).long()
    cache = prefixes.restore(prompt, mask if give_mask else None)
    output = model.generate(prompt, attention_mask=mask, **using(cache), **GREEDY)
    assert torch.equal(output, model.generate(prompt, attention_mask=mask, **GREEDY))
    assert prefixes.save(cache, output) == 0
    assert shared_daemon.client().stats().warm_blocks == 0


@pytest.mark.parametrize("mode", [{"prompt_lookup_num_tokens": 4}, {"prefill_chunk_size": 40}])
def test_modes_that_run_the_whole_prompt_stay_right(connect, mode):
    prefixes = connect(tiny_model())
    expected = prefixes.generate(PROMPT, **GREEDY)
    assert torch.equal(prefixes.generate(PROMPT, **GREEDY, **mode), expected)


def test_own_positions_and_dropout_are_not_cached(connect, shared_daemon):
    connect(tiny_model()).generate(PROMPT, position_ids=torch.arange(7, 107)[None], **GREEDY)
    connect(tiny_model("gpt2").train()).generate(PROMPT, **GREEDY)
    assert shared_daemon.client().stats().warm_blocks == 0


@pytest.mark.parametrize(
    "other",
    [
        lambda connect: connect(tiny_model(seed=1)),
        lambda connect: connect(tiny_model().to(torch.bfloat16)),
        lambda connect: connect(tiny_model(rms_norm_eps=0.1)),
        lambda connect: connect(with_lora(tiny_model())),
        lambda connect: connect(tiny_model(), salt="tenant"),
        lambda connect: connect(tiny_model(), block_size=32),
    ],
    ids=["weights", "dtype", "config", "adapter", "salt", "block_size"],
)
def test_what_changes_the_bytes_misses(connect, other):
    connect(tiny_model()).generate(PROMPT, **GREEDY)
    assert restored(connect(tiny_model())) == 96
    assert restored(other(connect)) == 0


def test_a_tenant_has_its_own_blocks(connect, shared_daemon):
    connect(tiny_model(), tenant="a").generate(PROMPT, **GREEDY)
    assert [restored(connect(tiny_model(), tenant=name)) for name in ("a", "b")] == [96, 0]
    assert shared_daemon.client().clear(tenant="a")
    assert restored(connect(tiny_model(), tenant="a")) == 0


def test_changes_to_a_live_model_miss(connect):
    model = with_lora(tiny_model())
    prefixes = connect(model)
    prefixes.generate(PROMPT, **GREEDY)
    assert restored(connect(with_lora(tiny_model(), seed=2))) == 0
    with model.disable_adapter():
        assert restored(prefixes) == 0
    with torch.autocast("cpu"):
        assert restored(prefixes) == 0
    assert restored(prefixes) == 96
    next(model.parameters()).data.mul_(1.5).add_(1)
    assert restored(prefixes) == 0


def test_a_model_changed_after_restore_saves_nothing(connect):
    model = tiny_model()
    prefixes = connect(model)
    cache = prefixes.restore(PROMPT)
    model.load_state_dict(tiny_model(seed=1).state_dict())
    assert prefixes.save(cache, model.generate(PROMPT, **using(cache), **GREEDY)) == 0


def test_another_process_hits(connect, shared_daemon, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    program = f"""
import torch, transformers
from kvcached.connectors.transformers import PrefixCache
model = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
PrefixCache(model, timeout=30).generate(torch.tensor({PROMPT.tolist()}), max_new_tokens=1)
"""
    variables = {"PYTHONHASHSEED": "7", "KVCACHED_UDS": str(shared_daemon.uds)}
    subprocess.run([sys.executable, "-c", program], env=os.environ | variables, check=True)
    assert restored(connect(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))) == 96


@pytest.mark.parametrize(
    ("build", "name"),
    [
        # transformers' scan for the first Mamba starts every step of several tokens from zero.
        (lambda: tiny_model("mamba"), "MambaForCausalLM: it cannot continue"),
        (lambda: tiny_model("rwkv"), "RwkvForCausalLM"),
        (lambda: tiny_model(layer_types=["indexed_attention"] * 2), "DynamicCompressedLayer"),
        (lambda: tiny_model(sliding_window=48), "its attention mask has none"),
        (lambda: tiny_model("bert"), "BertLMHeadModel"),
        (lambda: tiny_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "dynamic"),
        (
            lambda: transformers.T5ForConditionalGeneration(
                transformers.T5Config(vocab_size=16, d_model=8, d_ff=8, num_layers=1)
            ),
            "T5ForConditionalGeneration",
        ),
        (
            lambda: get_peft_model(
                tiny_model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
            ),
            "LlamaForCausalLM: its adapter",
        ),
        (lambda: "org/model", "str"),
    ],
)
def test_a_cache_that_cannot_be_restored_is_refused_by_name(connect, build, name):
    with pytest.raises(Unsupported, match=name):
        connect(build())


def test_wrong_arguments_say_what_is_wrong(connect):
    model = tiny_model()
    prefixes = connect(model)
    with pytest.raises(InvalidRequest, match="shape"):
        prefixes.restore(PROMPT[0])
    with pytest.raises(InvalidRequest, match="timeout"):
        connect(model, timeout=0)
    cache = prefixes.restore(PROMPT)
    output = model.generate(PROMPT, **using(cache), **GREEDY)
    with pytest.raises(InvalidRequest, match="do not continue"):
        prefixes.save(cache, output + 1)
    prefixes.save(cache)
    with pytest.raises(InvalidRequest, match="whole prompt"):
        model(PROMPT, **using(prefixes.restore(PROMPT)))


@pytest.mark.parametrize("trouble", ["absent", "kill", "freeze"])
def test_generation_goes_on_without_the_daemon(connect, make_daemon, caplog, trouble):
    daemon, model = make_daemon(start=trouble != "absent"), tiny_model()
    expected = model.generate(PROMPT, **GREEDY)
    prefixes = connect(model, daemon.uds, timeout=2)
    if trouble != "absent":
        getattr(daemon, trouble)()
    for _ in range(3):
        assert torch.equal(prefixes.generate(PROMPT, **GREEDY), expected)
    ours = [r for r in caplog.records if r.name.startswith("kvcached")]
    assert [r.levelno for r in ours if r.levelno > logging.INFO] == [logging.WARNING]

    daemon.thaw() if trouble == "freeze" else daemon.start()
    wait_until(lambda: prefixes.generate(PROMPT, **GREEDY) is not None and restored(prefixes))


def test_the_measured_prefill_rate_reaches_the_daemon(shared_daemon, monkeypatch):
    rates = []

    def match(client, digests, prefill_tokens_per_sec):
        rates.append(prefill_tokens_per_sec)
        return 0

    monkeypatch.setattr(Client, "match", match)
    with PrefixCache(tiny_model(), shared_daemon.uds, timeout=30) as prefixes:
        start = time.monotonic()
        for _ in range(2):
            prefixes.generate(torch.tensor([tokens(300)]), **GREEDY)
    assert rates[0] is None
    assert rates[1] >= 300 / (time.monotonic() - start)


def test_a_damaged_block_shortens_the_prefix(connect, make_daemon):
    daemon, model = make_daemon(), tiny_model()
    prefixes = connect(model, daemon.uds)
    expected = prefixes.generate(PROMPT, **GREEDY)
    daemon.client().flush()
    daemon.restart(kill=True)
    (file,) = daemon.ssd_dir.rglob(prefixes.scope.digests(PROMPT[0])[3].hex()[:16] + "*")
    with file.open("r+b") as stream:
        stream.seek(5000)
        stream.write(b"damage")
    cache = connect(model, daemon.uds).restore(PROMPT)
    assert cache.get_seq_length() == 48
    assert torch.equal(model.generate(PROMPT, **using(cache), **GREEDY), expected)


@pytest.mark.parametrize(
    ("move", "rows"),
    [("reorder_cache", [1, 0]), ("batch_select_indices", [1, 0]), ("batch_select_indices", [1])],
)
def test_rows_that_moved_are_saved_under_their_own_prompts(connect, move, rows):
    model, batch = tiny_model(), torch.tensor([tokens(100), tokens(100, seed=1)])
    prefixes = connect(model)
    cache = prefixes.restore(batch, torch.ones_like(batch))
    model(batch, **using(cache))
    keys = cache.layers[0].keys
    getattr(cache, move)(torch.tensor(rows))
    assert prefixes.save(cache) == 96 * len(rows)
    for row in rows:
        again = prefixes.restore(batch[row : row + 1])
        assert torch.equal(again.layers[0].keys[0], keys[row, :, :96])


def test_a_change_to_a_live_model_s_configuration_misses(connect):
    model = tiny_model("mistral", sliding_window=48)
    prefixes = connect(model)
    prefixes.generate(PROMPT, **GREEDY)
    model.config.sliding_window = 16
    assert restored(prefixes) == 0
    model.config.sliding_window = 48
    assert restored(prefixes) == 96
    model.set_attn_implementation("eager")
    assert restored(prefixes) == 0
