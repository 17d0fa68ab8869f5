"""With a draft model, a hit is as good as one in vLLM's own cache."""

import pytest

from tests.connectors.models import tokens
from tests.engines import vllm_drafts
from tests.engines.vllm_remote import Remote

pytestmark = pytest.mark.timeout(900)
PROMPT = tokens(120)


@pytest.fixture(scope="module")
def remote():
    with Remote(vllm_drafts.ENVIRONMENT) as process:
        yield process


@pytest.mark.parametrize("ahead", [False, True], ids=["in turn", "asynchronous"])
@pytest.mark.parametrize("save", [vllm_drafts.eagle, vllm_drafts.mtp], ids=["EAGLE", "MTP"])
def test_a_hit_changes_neither_the_output_nor_the_acceptance(remote, daemon, tmp_path, save, ahead):
    folder, draft = save(tmp_path)
    options = {
        "speculative_config": draft,
        "enable_prefix_caching": True,
        "async_scheduling": ahead,
        "max_num_seqs": 2,
        "kernel_config": {"enable_jit_warmup": False},
    }
    remote.start(folder, None, None, options)
    answer = remote.speculate(PROMPT, 14).tokens
    # The draft's KV of a block's last token depends on the token after it.
    later = [PROMPT, PROMPT + answer + tokens(5, seed=1), PROMPT[:96] + tokens(20, seed=2)]
    expected = [remote.speculate(prompt, 12) for prompt in later]
    assert [each.cached for each in expected] == [96, 128, 64]
    assert 0 < sum(each.accepted for each in expected) < sum(each.drafted for each in expected)

    remote.start(folder, str(daemon.uds), None, options)
    assert remote.speculate(PROMPT, 14).tokens == answer
    for prompt, true in zip(later, expected, strict=True):
        remote.forget()
        ours = remote.speculate(prompt, 12)
        print(f"{ours}, and in vLLM's own cache {true}")
        assert ours == true._replace(loaded=true.cached // 32)

    remote.start(folder, str(daemon.uds), None, options | {"speculative_config": None})
    assert not remote.speculate(PROMPT, 1).loaded
