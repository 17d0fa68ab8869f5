"""The arguments, modules and hooks under which KV depends on only the scope and the tokens.

Whatever is not listed here, and is not at its default, leaves a request uncached.
"""

import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS


class Reason(NamedTuple):
    """Why a request goes uncached. `name` is what it is counted under."""

    name: str
    explanation: str


def _names(*groups: str) -> frozenset[str]:
    return frozenset(" ".join(groups).split())


HARMLESS_OPTIONS = _names(
    # They choose tokens from the logits.
    """bad_words_ids begin_suppress_tokens do_sample encoder_no_repeat_ngram_size
    encoder_repetition_penalty epsilon_cutoff eta_cutoff exponential_decay_length_penalty
    forced_bos_token_id forced_eos_token_id length_penalty logits_processor min_p
    no_repeat_ngram_size num_beams num_return_sequences prefix_allowed_tokens_fn
    remove_invalid_values renormalize_logits repetition_penalty sequence_bias suppress_tokens
    temperature top_h top_k top_p typical_p watermarking_config""",
    # Guidance runs its second prompt with a cache of its own.
    "guidance_scale negative_prompt_attention_mask negative_prompt_ids",
    # They say when to stop.
    """early_stopping eos_token_id max_length max_new_tokens max_time min_length min_new_tokens
    stop_strings stopping_criteria synced_gpus tokenizer""",
    # They report on generated tokens only.
    "output_logits output_scores return_dict_in_generate streamer",
    # Padding is looked for in the prompt itself.
    "attention_mask bos_token_id decoder_start_token_id pad_token_id",
    # They tune a mode that another option must turn on, and that one is not listed.
    """assistant_confidence_threshold assistant_ensemble_weight assistant_lookbehind
    assistant_tokenizer cache_config compile_config continuous_batching_config disable_compile
    max_cache_len max_matching_ngram_size num_assistant_tokens num_assistant_tokens_schedule
    target_lookbehind trust_remote_code""",
    "transformers_version",
)
# These report on every position of the prompt, so all of it must be run.
PROMPT_OUTPUTS = _names("output_attentions output_hidden_states output_router_logits")
# Values that mean the same as None, which is every option's default.
_DEFAULTS = dict.fromkeys(
    PROMPT_OUTPUTS | _names("is_assistant low_memory token_healing use_mtp"), False
) | {"diversity_penalty": 0, "is_causal": True, "num_beam_groups": 1, "use_cache": True}
# What a decoder may be given, besides the tokens, their mask and positions, and the cache.
_HARMLESS_INPUTS = PROMPT_OUTPUTS | _names(
    "labels logits_to_keep num_items_in_batch return_dict use_cache"
)

# Code that treats each token by the module's tensors and attributes, which are in the scope.
_KNOWN_CODE = (
    "torch.",
    "transformers.",
    "bitsandbytes.",
    "kernels.",
    "peft.peft_model.",
    "peft.utils.",
    *(
        f"peft.tuners.{name}."
        for name in _names(
            "_buffer_dict tuners_utils",
            "adalora ia3 ln_tuning loha lokr lora lycoris_utils oft trainable_tokens vera",
        )
    ),
)
_KNOWN_LORA_VARIANTS = ("DoraEmbeddingVariant", "DoraLinearVariant")
# transformers' own hooks only collect outputs, and ours only read.
_KNOWN_HOOKS = ("transformers.utils.output_capturing", "kvcached.connectors.transformers._history")
# `get_peft_model` leaves these in training mode, which changes nothing in them.
_SAME_IN_TRAINING = (
    "peft.peft_model",
    "peft.tuners.lora",
    "torch.nn.modules.container",
    "torch.nn.modules.linear",
)


def unsafe_option(options: Mapping[str, Any]) -> Reason | None:
    """Judges the arguments of `generate`, together with its generation config."""
    # Gemma's checkpoints ask for this cache, and `generate` ignores that.
    ignored = {"cache_implementation"} if options.get("cache_implementation") == "hybrid" else set()
    return _first_unlisted(options, HARMLESS_OPTIONS | ignored)


def unsafe_input(inputs: Mapping[str, Any], cached_tokens: int) -> Reason | None:
    """Judges one call of the decoder, whose cache is left out of `inputs`."""
    others = dict(inputs)
    tokens, mask = others.pop("input_ids", None), others.pop("attention_mask", None)
    if tokens is None:
        return Reason("inputs_embeds", "the model was run without token ids")
    if mask is not None and not (isinstance(mask, torch.Tensor) and mask.ndim == 2 and mask.all()):
        return Reason("padding", "the attention mask hides tokens, or is not a plain one")
    for name in ("position_ids", "cache_position"):
        if (given := others.pop(name, None)) is not None:
            usual = torch.arange(tokens.shape[1], device=given.device) + cached_tokens
            if given.shape[-1] != len(usual) or (given != usual).any():
                return Reason(name, f"{name} does not count the tokens from 0")
    return _first_unlisted(others, _HARMLESS_INPUTS)


def unsafe_model(model: Any) -> Reason | None:
    """Judges the model's code, hooks and mode as they are now."""
    if global_hooks():
        return Reason("hook", "a forward hook is registered for all modules")
    attention = model.config._attn_implementation
    experts = getattr(model.config, "_experts_implementation", None)
    for what, registry, chosen in (
        ("attention", ALL_ATTENTION_FUNCTIONS, attention),
        ("attention_mask", ALL_MASK_ATTENTION_FUNCTIONS, attention),
        ("experts", ALL_EXPERTS_FUNCTIONS, experts),
    ):
        if _foreign_code(registry.get(chosen)):
            return Reason(what, f"the {what} function {chosen!r} is not transformers' own")
    for name, module in model.named_modules():
        if reason := _unsafe_module(module):
            where = f"{name or 'the model'} ({type(module).__name__})"
            return Reason(reason.name, f"{where} {reason.explanation}")
    for kind in {type(module) for module in model.modules()}:
        if origin := _foreign_code(kind.forward):
            return Reason("module", f"{kind.__name__} runs code from {origin}")
    return None


def global_hooks() -> list[int]:
    registry = torch.nn.modules.module
    return [*registry._global_forward_pre_hooks, *registry._global_forward_hooks]


def _first_unlisted(values: Mapping[str, Any], harmless: frozenset[str]) -> Reason | None:
    for name, value in values.items():
        is_default = value is None or (
            isinstance(value, int | float) and value == _DEFAULTS.get(name)
        )
        if not (is_default or name in harmless):
            return Reason(name, f"{name} is set, and is not known to work with a restored prefix")
    return None


def _unsafe_module(module: Any) -> Reason | None:
    origin, fields = type(module).__module__, vars(module)
    if not _is_known(origin):
        return Reason("adapter" if origin.startswith("peft.") else "module", f"is from {origin}")
    for variant in fields.get("lora_variant", {}).values():
        if type(variant).__name__ not in _KNOWN_LORA_VARIANTS:
            return Reason("adapter", f"has the variant {type(variant).__name__}")
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        if getattr(hook, "__module__", None) not in _KNOWN_HOOKS:
            return Reason("hook", "has a forward hook, which may change what it computes")
    # accelerate replaces `forward` to move the inputs to the module's device.
    placed = type(fields.get("_hf_hook")).__name__ == "AlignDevicesHook"
    for name in ("_old_forward" if placed else "forward", "generate"):
        if name in fields and (foreign := _foreign_code(fields[name])):
            return Reason("module", f"has its {name} replaced by code from {foreign}")
    if placed and not isinstance(fields.get("forward"), functools.partial):
        return Reason("module", "has its forward replaced")
    if module.training and not origin.startswith(_SAME_IN_TRAINING):
        return Reason("training", "is in training mode: call model.eval()")
    return None


def _foreign_code(function: Any) -> str | None:
    """The first unknown Python module that `function`, or a helper that it names, comes from."""
    for layer in _unwrapped(function):
        # `functools.wraps` copies `__module__`, but not the globals.
        names = getattr(layer, "__globals__", {"__name__": type(layer).__module__})
        if not _is_known(names["__name__"]):
            return str(names["__name__"])
        if names["__name__"].startswith("transformers.models."):
            helpers = (names.get(name) for name in layer.__code__.co_names)
            for helper in filter(inspect.isfunction, helpers):
                origin: str = helper.__globals__["__name__"]
                if not (_is_known(origin) or origin.split(".")[0] in sys.stdlib_module_names):
                    return origin
    return None


def _is_known(python_module: str) -> bool:
    return f"{python_module}.".startswith(_KNOWN_CODE)


def _unwrapped(function: Any) -> Iterator[Any]:
    while function is not None:
        if isinstance(function, functools.partial):
            function = function.func
        else:
            yield getattr(function, "__func__", function)
            function = getattr(function, "__wrapped__", None)
