"""The differential test with full attention, through adapters, new weights and restarts."""

import functools

import pytest

from tests.engines.vllm_engine import BIDIRECTIONAL
from tests.engines.vllm_remote import BUGS
from tests.engines.vllm_story import REQUESTS, Differs, tell_story

pytestmark = pytest.mark.timeout(3000)
EVENTS = {
    "ask": 100,
    "reset": 25,
    "pause": 4,
    "load_adapter": 9,
    "change_weights": 5,
    "steer": 1,
    "restart": 0.8,
    "restart_daemon": 0.4,
}


@pytest.fixture(scope="module")
def checkpoints(llama, model_folder):
    return [llama, model_folder(seed=1)]


@pytest.fixture
def tell(remotes, daemon, tmp_path):
    return functools.partial(tell_story, remotes, daemon, tmp_path)


def test_no_reply_differs(tell, checkpoints):
    story = tell(checkpoints, EVENTS, REQUESTS)
    assert story.loaded >= story.compared / 3


@pytest.mark.parametrize("bug", list(BUGS)[:-1])
def test_it_finds_an_undone_fix(tell, checkpoints, bug):
    with pytest.raises(Differs):
        tell(checkpoints, EVENTS, 1000, bug)


def test_a_model_with_a_bidirectional_prefill(tell, model_folder):
    models, events = [model_folder("hrm_text", **BIDIRECTIONAL)], {"ask": 4, "reset": 1}
    assert not tell(models, events, 10, options={}).loaded
    with pytest.raises(Differs):
        tell(models, events, 1000, "loads where vLLM would not", options={})
