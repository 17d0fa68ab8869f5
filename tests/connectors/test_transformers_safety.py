"""Only what is known to be safe is cached, and only KV of known origin is saved."""

import contextlib
import copy
import inspect
from unittest import mock

import peft
import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from kvcached import InvalidRequest
from kvcached.connectors._shared.identity import fingerprint
from kvcached.connectors.transformers import _safe, _state
from tests.connectors.models import tiny_model, tokens
from tests.connectors.support import (
    GREEDY,
    PROMPT,
    lora,
    module_named,
    restored,
    steered,
    using,
    with_lora,
)

# Those that were looked at and left off the connector's list.
UNCACHED_OPTIONS = """
    assistant_early_exit assistant_model cache_implementation constraints custom_generate
    diversity_penalty dola_layers force_words_ids inputs is_assistant low_memory num_beam_groups
    output_attentions output_hidden_states penalty_alpha prefill_chunk_size
    prompt_lookup_num_tokens speculation_type token_healing use_cache use_mtp""".split()  # noqa: SIM905


def test_every_option_of_generate_is_classified():
    named = inspect.signature(transformers.GenerationMixin.generate).parameters
    options = {*named, *vars(transformers.GenerationConfig())}
    options -= {"self", "kwargs", "generation_config"}
    unlisted = {name for name in options if name[0] != "_"} - _safe.HARMLESS_OPTIONS
    assert unlisted - set(UNCACHED_OPTIONS) == set()
    assert not _safe.HARMLESS_OPTIONS & set(UNCACHED_OPTIONS)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "top_k": 20, "min_p": 0.01},
        {"repetition_penalty": 1.2, "no_repeat_ngram_size": 2, "bad_words_ids": [[9]]},
        {"guidance_scale": 1.5, "negative_prompt_ids": PROMPT[:, :5]},
        {"cache_implementation": "hybrid"},
        {"use_cache": True, "output_hidden_states": False, "position_ids": None},
        {"generation_config": transformers.GenerationConfig(do_sample=True, top_k=5)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_ordinary_options_hit(connect, options):
    model = tiny_model()
    prefixes = connect(model)
    for _ in range(2):
        torch.manual_seed(0)
        ours = prefixes.generate(PROMPT, **GREEDY | options)
        torch.manual_seed(0)
        assert torch.equal(ours, model.generate(PROMPT, **GREEDY | options))
        assert restored(prefixes) == 96
    assert not prefixes.uncached


@pytest.mark.parametrize(
    "config",
    [
        lora(),
        lora(use_dora=True, modules_to_save=["lm_head"], trainable_token_indices=[9]),
        peft.AdaLoraConfig(target_modules=["k_proj"], total_step=1),
        peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[], init_ia3_weights=False),
        peft.LNTuningConfig(target_modules=["input_layernorm"]),
        peft.LoHaConfig(target_modules=["k_proj"], init_weights=False),
        peft.LoKrConfig(target_modules=["k_proj"], init_weights=False),
        peft.OFTConfig(target_modules=["k_proj"], init_weights=False),
        peft.VeraConfig(target_modules=["k_proj"], r=4, init_weights=False),
    ],
    ids=lambda config: type(config).__name__,
)
def test_each_listed_kind_of_adapter_hits(connect, config):
    model = peft.get_peft_model(tiny_model(), config).eval()
    prefixes = connect(model)
    expected = model.generate(input_ids=PROMPT, **GREEDY)
    for _ in range(2):
        assert torch.equal(prefixes.generate(PROMPT, **GREEDY), expected)
        assert restored(prefixes) == 96


@pytest.mark.parametrize(
    "options",
    [
        {"adapter_names": ["two"]},
        {"is_causal": False},
        {"position_ids": torch.arange(0, 200, 2)[None]},
        {"use_cache": False},
        {"prefill_chunk_size": 40},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_unlisted_argument_neither_saves_nor_loads(connect, caplog, options):
    model = with_lora(tiny_model())
    model.add_adapter("two", lora())
    prefixes = connect(model.eval())
    expected = model.generate(PROMPT, **GREEDY, **options)
    assert torch.equal(prefixes.generate(PROMPT, **GREEDY, **options), expected)
    assert restored(prefixes) == 0
    prefixes.generate(PROMPT, **GREEDY)
    assert restored(prefixes) == 96
    assert torch.equal(prefixes.generate(PROMPT, **GREEDY, **options), expected)
    assert prefixes.uncached == dict.fromkeys(options, 2)
    assert caplog.text.count("kvcached leaves requests uncached") == 1


def test_the_model_s_generation_config_counts_beside_a_given_one(connect):
    model = tiny_model()
    prefixes = connect(model)
    prefixes.generate(PROMPT, **GREEDY)
    model.generation_config.update(output_hidden_states=True, return_dict_in_generate=True)
    output = prefixes.generate(PROMPT, generation_config=transformers.GenerationConfig(**GREEDY))
    assert output.hidden_states[0][0].shape[1] == 100
    # transformers leaves its own hooks in place from now on.
    assert restored(prefixes) == 96


class Doubled(torch.nn.Module):
    def forward(self, hidden):
        return hidden * 2


def doubled(_, hidden):
    return hidden * 2


@contextlib.contextmanager
def with_own_attention(model):
    transformers.AttentionInterface.register("own", lambda _, q, *__, **___: (q.transpose(1, 2), 0))
    with mock.patch.object(model.config, "_attn_implementation_internal", "own"):
        yield


def with_own_mask(_):
    masks = transformers.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    return mock.patch.dict(masks._global_mapping, sdpa=lambda *_, **__: torch.tensor([[[[True]]]]))


@contextlib.contextmanager
def in_training(model):
    model.train()
    yield
    model.eval()


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("hook", steered),
        ("hook", lambda _: torch.nn.modules.module.register_module_forward_hook(lambda *_: None)),
        ("module", lambda model: mock.patch.dict(model.model.layers[0]._modules, mlp=Doubled())),
        ("module", lambda model: mock.patch.object(model.model.norm, "forward", lambda x: -x)),
        ("module", lambda _: mock.patch.object(modeling_llama.LlamaMLP, "forward", doubled)),
        (
            "module",
            lambda _: mock.patch.object(
                modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)
            ),
        ),
        ("attention", with_own_attention),
        ("attention_mask", with_own_mask),
        ("training", in_training),
        ("model_changed", lambda m: mock.patch.object(m.config, "is_causal", False, create=True)),
    ],
)
def test_an_unknown_model_neither_saves_nor_loads(connect, reason, change):
    model, other = tiny_model(), torch.tensor([tokens(100, seed=1)])
    prefixes = connect(model)
    prefixes.generate(PROMPT, **GREEDY)
    with change(model):
        for prompt in (PROMPT, other):
            expected = model.generate(prompt, **GREEDY)
            assert torch.equal(prefixes.generate(prompt, **GREEDY), expected)
    assert prefixes.uncached == {reason: 2}
    if reason != "model_changed":
        assert (restored(prefixes), restored(prefixes, other)) == (96, 0)


@pytest.mark.parametrize(
    "config",
    [
        lora(alora_invocation_tokens=PROMPT[0, 90:93].tolist()),
        peft.AdaptionPromptConfig(adapter_layers=1, adapter_len=2, task_type="CAUSAL_LM"),
    ],
    ids=["alora", "adaption_prompt"],
)
def test_an_unlisted_kind_of_adapter_is_not_cached(connect, config):
    prefixes = connect(peft.get_peft_model(tiny_model(), config).eval())
    assert restored(prefixes) == 0
    assert prefixes.uncached == {"adapter": 1}


def test_a_model_spread_by_accelerate_hits(connect):
    from accelerate.hooks import attach_align_device_hook

    model = tiny_model()
    attach_align_device_hook(model, execution_device="cpu")
    prefixes = connect(model)
    prefixes.generate(PROMPT, **GREEDY)
    assert restored(prefixes) == 96


def test_one_weight_or_one_attribute_changes_the_scope(connect):
    model = tiny_model()
    prefixes = connect(model)
    scopes = [prefixes.scope]
    module_named(model, "k_proj").weight.data[3, 5] += 1
    scopes.append(prefixes.scope)
    module_named(model, "self_attn").scaling = 1.0
    assert len({*scopes, prefixes.scope}) == 3


def test_the_checksum_for_accelerators_sees_small_and_moved_values():
    weight = torch.randn(300, 257, generator=torch.Generator().manual_seed(0))[1:]
    changes = [
        lambda: None,
        lambda: weight[7, 9].neg_(),
        lambda: weight[7, 10].neg_(),
        lambda: weight[20].neg_(),
        lambda: weight[0, 0].add_(1e-6),
        lambda: weight[-1, -1].add_(1e-6),
        lambda: weight[3:5].copy_(weight[3:5].flip(0)),
        lambda: weight[50, 0:3:2].copy_(weight[50, 0:3:2].flip(0)),
    ]
    sums = [
        (change(), _state.device_checksum(_state.as_bytes(weight)).item())[1] for change in changes
    ]
    assert len(set(sums)) == len(changes)
    assert _state.device_checksum(_state.as_bytes(weight)) == sums[-1]


def run_steered(model, cache):
    with steered(model):
        model(PROMPT, **using(cache))


def run_steered_later(model, cache):
    model(PROMPT[:, :99], **using(cache))
    with steered(model):
        model(PROMPT[:, 99:], **using(cache))


def run_without_the_adapter_later(model, cache):
    model(PROMPT[:, :50], **using(cache))
    with model.disable_adapter():
        model(PROMPT[:, 50:], **using(cache))


def run_with_weights_that_are_put_back(model, cache):
    weight = module_named(model, "q_proj").weight.data
    weight.neg_()
    model(PROMPT, **using(cache))
    weight.neg_()


def run_and_edit(model, cache):
    with torch.inference_mode():
        model(PROMPT, **using(cache))
        cache.layers[1].values[:, :, 5] = 0


@pytest.mark.parametrize(
    ("reason", "run"),
    [
        ("hook", run_steered),
        ("hook", run_steered_later),
        ("hook", lambda m, c: m.generate(PROMPT, adapter_names=["__base__"], **using(c), **GREEDY)),
        ("model_changed", run_without_the_adapter_later),
        ("model_changed", run_with_weights_that_are_put_back),
        ("cache_edited", run_and_edit),
        ("cache_edited", lambda _, c: tiny_model(seed=1)(PROMPT, **using(c))),
        ("other_tokens", lambda m, c: m(PROMPT.flip(1), **using(c))),
        ("is_causal", lambda m, c: m(PROMPT, is_causal=False, **using(c))),
        ("padding", lambda m, c: m(PROMPT, attention_mask=(PROMPT > 20).long(), **using(c))),
        ("position_ids", lambda m, c: m(PROMPT, position_ids=PROMPT, **using(c))),
        ("inputs_embeds", lambda m, c: m(inputs_embeds=torch.ones(1, 100, 128), **using(c))),
    ],
)
def test_a_cache_of_unknown_origin_is_not_saved(connect, reason, run):
    model = with_lora(tiny_model()).eval()
    prefixes = connect(model)
    cache = prefixes.restore(PROMPT)
    run(model, cache)
    assert prefixes.save(cache) == 0
    assert prefixes.uncached == {reason: 1}


def test_a_restored_prefix_is_not_used_for_a_run_that_it_does_not_fit(connect):
    model = tiny_model()
    prefixes = connect(model)
    prefixes.generate(PROMPT, **GREEDY)
    cache = prefixes.restore(PROMPT)
    for _ in range(2):
        with steered(model), pytest.raises(InvalidRequest, match="forward hook"):
            model.generate(PROMPT, **using(cache), **GREEDY)


def test_a_change_between_the_load_and_the_first_step_costs_a_recompute(connect):
    class Streamer:
        def put(self, _):
            model.load_state_dict(other.state_dict())

        def end(self): ...

    model, other = tiny_model(), tiny_model(seed=1)
    prefixes = connect(model)
    prefixes.generate(PROMPT, **GREEDY)
    output = prefixes.generate(PROMPT, streamer=Streamer(), **GREEDY)
    assert torch.equal(output, other.generate(PROMPT, **GREEDY))
    assert prefixes.uncached == {"model_changed": 1}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_cache_that_is_run_in_parts_and_cropped_is_saved(connect, mode):
    model = tiny_model()
    prefixes = connect(model)
    with mode():
        prefixes.generate(PROMPT[:, :40], **GREEDY)
        cache = prefixes.restore(PROMPT)
        model(PROMPT[:, 32:70], **using(cache))
        model(PROMPT[:, :10], **using(cache))
        cache.crop(-10)
        model(PROMPT[:, 70:], **using(cache))
        assert prefixes.save(cache) == 64
    assert torch.equal(prefixes.generate(PROMPT, **GREEDY), model.generate(PROMPT, **GREEDY))


def test_a_restored_cache_can_be_copied_and_closing_leaves_no_hook(connect):
    model = tiny_model()
    prefixes = connect(model)
    expected = prefixes.generate(PROMPT, **GREEDY)
    cache = copy.deepcopy(prefixes.restore(PROMPT))
    assert torch.equal(model.generate(PROMPT, **using(cache), **GREEDY), expected)
    prefixes.close()
    assert not (model.model._forward_hooks or model.model._forward_pre_hooks)


def test_a_request_can_opt_out_of_being_stored(connect):
    prefixes = connect(tiny_model(), salt="team-a")
    prefixes.generate(PROMPT, store=False, **GREEDY)
    assert restored(prefixes) == 0
    assert prefixes.scope.fields["salt"] == fingerprint("team-a")
