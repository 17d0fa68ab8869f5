"""Whatever changes the bytes must miss."""

import shutil

import pytest
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from vllm.lora.request import LoRARequest

from kvcached.connectors.vllm import _shards
from tests.connectors.models import VOCABULARY, tiny_model, tokens
from tests.engines.vllm_engine import running_engine, write_adapter

PROMPT = tokens(200)
IMAGE_TOKEN = VOCABULARY - 1


@pytest.fixture(scope="module")
def filled(llama, module_daemon):
    """A daemon that has the prompt in RAM and on SSD."""
    with running_engine(llama, module_daemon) as engine:
        engine.run(PROMPT)
    module_daemon.client(timeout=60).flush()
    return module_daemon


@pytest.mark.parametrize(
    ("options", "layout", "expected"),
    [
        ({"max_model_len": 400, "max_num_seqs": 2}, None, 6),
        ({"dtype": "bfloat16"}, None, 0),
        ({"block_size": 64}, None, 0),
        ({"hf_overrides": {"rms_norm_eps": 0.1}}, None, 0),
        ({"load_format": "dummy"}, None, 0),
        ({}, (0, 2, 1, 3), 0),
    ],
    ids=["nothing that counts", "dtype", "block size", "config", "dummy weights", "layout"],
)
def test_engine_settings(llama, filled, monkeypatch, options, layout, expected):
    if layout:  # vLLM has only one for a CPU.
        monkeypatch.setattr(_shards, "_in_memory_order", lambda cache: cache.permute(layout))
    with running_engine(llama, filled, **options) as engine:
        first = engine.run(PROMPT)
        assert (engine.loaded, engine.failed) == (expected, 0)
        # Coarse types round differently when a prompt is run in parts.
        assert engine.run(PROMPT).matches(first) or "dtype" in options
        assert engine.loaded == 199 // options.get("block_size", 32)


def test_a_copy_of_the_folder_hits_under_the_model_setting(llama, daemon, tmp_path):
    for folder, expected in [(llama, 0), (shutil.copytree(llama, tmp_path / "copy"), 6)]:
        with running_engine(folder, daemon, {"model": "org/name"}) as engine:
            engine.run(PROMPT)
            assert engine.loaded == expected


def test_new_weights_in_the_same_folder(llama, daemon, tmp_path):
    for seed in range(2):
        tiny_model(seed=seed).save_pretrained(tmp_path)
        with running_engine(tmp_path, daemon) as engine:
            engine.run(PROMPT)
            assert engine.loaded == 0
            wanted = engine.digests(PROMPT)
        assert daemon.client().match(wanted) == 6


def test_adapters_are_known_by_their_weights(llama, daemon, tmp_path):
    def loaded_with(number, path):
        replies.append(engine.run(PROMPT, lora=LoRARequest("same name", number, path)))
        return engine.loaded

    replies = []
    with running_engine(
        llama, daemon, enable_lora=True, max_cpu_loras=4, dtype="bfloat16"
    ) as engine:
        base = engine.run(PROMPT)
        path = write_adapter(tmp_path / "first", seed=1)
        assert [loaded_with(1, path), loaded_with(1, path)] == [0, 6]
        assert not replies[0].matches(base)
        assert loaded_with(2, str(shutil.copytree(path, tmp_path / "copy"))) == 6

        write_adapter(tmp_path / "first", seed=2)
        # vLLM still holds the old weights under id 1, so nothing is saved for it.
        assert [loaded_with(1, path), loaded_with(1, path)] == [0, 0]
        assert [loaded_with(3, path), loaded_with(3, path)] == [0, 6]


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    vision = transformers.CLIPVisionConfig(
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=64,
        patch_size=8,
    )
    config = transformers.LlavaConfig(
        vision_config=vision,
        text_config=tiny_model().config,
        image_token_index=IMAGE_TOKEN,
        image_seq_length=64,
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # vLLM expects the names that published checkpoints have.
    weights = load_file(folder / "model.safetensors")
    renamed = {
        n.replace("vision_tower.", "vision_tower.vision_model."): w for n, w in weights.items()
    }
    save_file(renamed, folder / "model.safetensors")
    words = {f"w{number}": number for number in range(IMAGE_TOKEN)} | {"<image>": IMAGE_TOKEN}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w3"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=64),
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizer, additional_special_tokens=["<image>"], pad_token="w0"
        ),
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("hashed", [True, False], ids=["hashed", "only numbered"])
def test_images_are_known_by_their_content(llava, daemon, hashed):
    def run(colour):
        image = Image.new("RGB", (64, 64), colour)
        return engine.run(prompt, multi_modal_data={"image": image}, **with_options)

    prompt = [*tokens(70), IMAGE_TOKEN, *tokens(70, seed=1)]
    # With these, vLLM passes even its own numbering through a hash.
    with_options = {"mm_processor_kwargs": {"do_convert_rgb": True}}
    options = {"skip_tokenizer_init": False, "mm_processor_cache_gb": 0.1 if hashed else 0}
    with running_engine(llava, daemon, **options) as engine:
        red = run("red")
        assert not run("blue").matches(red)
        assert engine.loaded == 2
        assert run("red").matches(red)
        assert engine.loaded == (6 if hashed else 2)
        assert daemon.client().stats().warm_blocks == (10 if hashed else 2)


def test_a_name_that_two_callers_gave_their_images_does_not_mix_them_up(llava, daemon):
    def run(colour):
        return engine.run(
            [*tokens(70), IMAGE_TOKEN, *tokens(70, seed=1)],
            multi_modal_data={"image": Image.new("RGB", (64, 64), colour)},
            multi_modal_uuids={"image": "photo 1"},
            mm_processor_kwargs={"do_convert_rgb": True},
        )

    replies = []
    for colour, expected in [("red", 0), ("blue", 2)]:
        with running_engine(llava, daemon, skip_tokenizer_init=False) as engine:
            replies.append(run(colour))
            assert engine.loaded == expected
    assert not replies[0].matches(replies[1])
