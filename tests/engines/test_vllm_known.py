"""Every field of vLLM's requests and settings is classified, and what is not stays uncached."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch
import vllm
from vllm import SamplingParams
from vllm.config import LoRAConfig, MultiModalConfig, SpeculativeConfig
from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request

from kvcached.connectors import Unsupported
from kvcached.connectors._shared.settings import Settings
from kvcached.connectors.vllm import _adapters, _internals, _known, _scope, _weights
from kvcached.connectors.vllm._messages import AS_STARTED
from tests.connectors.models import tiny_model
from tests.engines.vllm_engine import configure, write_adapter

COMMIT = "0123456789abcdef0123456789abcdef01234567"


def listed(fields):
    names = " ".join(fields).split()
    assert len(names) == len(set(names))
    return set(names)


def request(sampling=None, **fields):
    return Request("id", [1, 2, 3], sampling or SamplingParams(), None, **fields)


@pytest.mark.parametrize("name", _known.REQUEST)
def test_every_request_field_is_classified(name):
    kind = _internals.request_types()[name]
    assert not _known.defaults(kind).keys() - listed(_known.REQUEST[name])


def test_what_the_server_sends_reaches_the_scheduler_only_through_those_fields():
    for_routing = {"data_parallel_rank", "current_wave", "external_req_id"}
    assert (
        set(EngineCoreRequest.__struct_fields__) - listed(_known.REQUEST["Request"]) == for_routing
    )


def test_every_setting_is_classified(llama):
    config = configure(llama)
    assert _known.unsafe_setting(config) is None
    config.lora_config, config.model_config.multimodal_config = LoRAConfig(), MultiModalConfig()
    config.speculative_config = SpeculativeConfig(method="ngram", num_speculative_tokens=2)
    sections = list(_known.sections(config))
    assert len(sections) == len(_known.SETTINGS)
    for path, section, fields in sections:
        assert not {field.name for field in dataclasses.fields(section)} - listed(fields), path


def test_every_place_where_vllm_turns_prefixes_off_is_known():
    root, turns_off = (
        Path(vllm.__file__).parent,
        r"\.enable_(prefix_caching|chunked_prefill) = False",
    )
    found = {
        str(file.relative_to(root)): len(re.findall(turns_off, text))
        for file in root.rglob("*.py")
        if re.search(turns_off, text := file.read_text())
    }
    del found["model_executor/models/config.py"]  # `model_forbids_prefixes` runs these.
    known = {
        "benchmarks/forward/main.py": 1,
        "config/scheduler.py": 1,  # encoder-decoder models
        "config/vllm.py": 3,  # engines with no KV cache
        "engine/arg_utils.py": 2,  # processors that the connector refuses or never meets
        "model_executor/layers/attention/attention.py": 1,  # `backends_without_prefixes`
        "model_executor/layers/attention/mla_attention.py": 1,  # the same
        "platforms/cpu.py": 2,  # the same
    }
    if vllm.__version__.startswith("0.35."):
        known |= {"config/vllm.py": 1, "v1/engine/core.py": 1}
    assert found == known


def test_an_unsafe_or_unknown_request_field_is_named():
    class Steered(SamplingParams):
        steering: float = 0.0

    cases = {
        None: request(Steered(), cache_salt="a", lora_request=LoRARequest("a", 1, "/a")),
        "steering": request(Steered(steering=1.0)),
        "extra_args": request(SamplingParams(extra_args={"prefix_lm_len": 2})),
        "prompt_embeds": request(prompt_embeds=torch.zeros(3, 4)),
        "resumable": request(resumable=True),
    }
    for name, case in cases.items():
        assert _known.unsafe_request_field(case) == name


def test_an_unsafe_or_unknown_setting_is_named(llama, monkeypatch):
    config = configure(llama, max_num_seqs=3)
    monkeypatch.setitem(_known.SETTINGS, "scheduler_config", _known.Fields())
    assert _known.unsafe_setting(config).startswith("scheduler_config.")
    monkeypatch.undo()
    config.scheduler_config.scheduler_cls = "plugin.Scheduler"
    assert _known.unsafe_setting(config) == "scheduler_config.scheduler_cls"


def test_default_settings_have_the_scope_that_stored_blocks_have(llama):
    stored = "a856c19a68396d43cefea4d2f5e60c20"
    assert _scope.engine_fields(configure(llama), Settings())["settings"] == stored
    other = configure(llama, additional_config={"plugin": 1})
    assert _scope.engine_fields(other, Settings())["settings"] != stored


def test_the_same_weights_under_another_name(tmp_path):
    def fields(folder, **settings):
        return _scope.engine_fields(configure(folder), Settings(**settings))

    for name, seed in [("a", 0), ("copy", 0), ("other", 1)]:
        tiny_model(seed=seed).save_pretrained(tmp_path / name)
    assert fields(tmp_path / "a", model="m") == fields(tmp_path / "copy", model="m")
    assert fields(tmp_path / "a", model="m") != fields(tmp_path / "other", model="m")

    # With HF_HUB_OFFLINE=1, vLLM names a model by its snapshot's folder.
    snapshot = tmp_path / "models--org--name/snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    for file in (tmp_path / "a").iterdir():
        (snapshot / file.name).symlink_to(file)
    assert fields(snapshot).items() >= {"model": "org/name", "revision": COMMIT}.items()
    (tmp_path / "other/model.safetensors").replace(snapshot / "model.safetensors")
    assert fields(snapshot)["revision"] != COMMIT


def test_weights_that_may_not_be_the_files_are_not_named_by_them(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    config = configure(tmp_path)
    tiny_model(seed=1).save_pretrained(tmp_path)  # after the engine may have read it
    later = _scope.engine_fields(configure(tmp_path), Settings())
    assert _scope.engine_fields(config, Settings())["revision"] != later["revision"]

    config.load_config.load_format = "ipc_cache"
    with pytest.raises(Unsupported, match=r"ipc_cache.*revision"):
        _scope.engine_fields(config, Settings())
    assert _scope.engine_fields(config, Settings(revision="r"))["revision"] == "r"


def test_weights_that_cannot_all_be_compared_count_as_changed_once_in_doubt():
    packed = tiny_model()
    packed.lm_head.weight = torch.nn.Parameter(torch.empty(0))
    cases = [(tiny_model(), False, True), (tiny_model(), True, False), (packed, False, False)]
    for model, experts_move, is_as_started in cases:
        weights = _weights.Weights(model, torch.device("cpu"), experts_move=experts_move)
        assert not weights.check(1)
        weights.doubt()
        assert weights.check(2)
        assert (weights.version == AS_STARTED) == is_as_started


def test_an_adapter_that_changes_while_it_is_read_has_no_name(tmp_path):
    adapter = LoRARequest("a", 1, write_adapter(tmp_path, seed=1))
    name_it = _adapters.reading(adapter)
    assert name_it() == _adapters.identify(adapter) is not None
    write_adapter(tmp_path, seed=2)
    assert name_it() is None
    assert _adapters.identify(LoRARequest("a", 1, "org/on-the-hub")) is None
