import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/helm/kvcached"
EVERYTHING = Path(__file__).with_name("everything.yaml")


def output(*command, env=None):
    arguments = list(map(str, command))
    done = subprocess.run(arguments, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def from_conda(program, spec):
    command = [ROOT / "scripts/need-conda", program, spec]
    found = subprocess.run(command, capture_output=True, text=True, check=False)
    if "or micromamba" in found.stderr:
        pytest.skip(found.stderr.strip())
    assert found.returncode == 0, found.stderr
    return Path(found.stdout.strip())
