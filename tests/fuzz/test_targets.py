"""Each fuzzer's checks, on its seeds and on every input that once broke it. Needs no atheris."""

import importlib
from pathlib import Path

import pytest

import kvcached
from fuzz import FINDINGS, TARGETS
from fuzz.planted import BUGS


def target(name):
    return importlib.import_module(f"fuzz.targets.{name}")


@pytest.mark.parametrize("name", TARGETS)
def test_seeds_pass_whole_and_cut_short(name):
    for seed in target(name).seeds():
        for end in (len(seed), len(seed) - 1, len(seed) // 2):
            target(name).check(seed[:end])


@pytest.mark.parametrize(
    "path", sorted(FINDINGS.glob("*/*")), ids=lambda path: f"{path.parent.name}-{path.name}"
)
def test_a_finding_stays_fixed(path):
    target(path.parent.name).check(path.read_bytes())


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.target)
def test_a_bug_can_still_be_planted(bug):
    assert (Path(kvcached.__file__).parent / bug.file).read_text().count(bug.right) == 1
