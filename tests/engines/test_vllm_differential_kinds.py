"""The differential test with windows and states, some of which get lost."""

import os

import pytest

from tests.connectors.models import tokens
from tests.engines.vllm_kinds import KINDS
from tests.engines.vllm_remote import GROUP_BUGS
from tests.engines.vllm_story import REQUESTS, Differs, Story, tell_story

pytestmark = pytest.mark.timeout(3000)
EVENTS = {"ask": 100, "reset": 60, "pause": 4, "change_weights": 3, "lose_blocks": 3}


class GroupStory(Story):
    """For windows and states, whose blocks are long, and which hit only at some lengths."""

    stems = tuple(tokens(140) + tokens(280, seed) for seed in (1, 2, 3))
    cuts = (150, 250, 280, 420)
    own_caches = (True, True)

    def reset(self, side):
        side.engine.forget()

    def lose_blocks(self, side):
        """A few of any group."""
        self.daemon.client(timeout=60).flush()
        files = sorted(self.daemon.ssd_dir.rglob("*.kvb"))
        self.daemon.kill()
        for file in self.random.sample(files, len(files) // 8):
            os.truncate(file, 100)
        self.daemon.start()
        for each in self.sides:
            each.engine.wait_for_hits(tokens(130, seed=9))


@pytest.fixture
def tell_of(remotes, daemon, folder_of, tmp_path):
    def run(name, requests, bug=None):
        models = [folder_of(name), KINDS[name].save(tmp_path / "other weights", seed=1)]
        events = EVENTS
        if name == "gpt-oss":  # vLLM repacks its experts as it starts, and cannot load them again.
            models, events = models[:1], EVENTS | {"change_weights": 0}
        return tell_story(
            remotes,
            daemon,
            tmp_path,
            models,
            events,
            requests,
            bug,
            KINDS[name].options,
            GroupStory,
        )

    return run


@pytest.mark.parametrize("name", [name for name in KINDS if name != "Llama"])
def test_no_reply_differs(tell_of, name):
    story = tell_of(name, REQUESTS // 2)
    assert story.loaded >= story.compared / 5


@pytest.mark.parametrize("bug", GROUP_BUGS)
@pytest.mark.parametrize("name", ["Gemma 3", "Granite", "gpt-oss", "Qwen3.5"])
def test_it_finds_a_missing_window_or_state(tell_of, name, bug):
    with pytest.raises(Differs):
        tell_of(name, 200, bug)
