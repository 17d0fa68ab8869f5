"""Each fuzzer's checks, on its seeds and on every input that once broke it. Needs no atheris."""

import importlib

import pytest

from fuzz import FINDINGS, TARGETS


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
