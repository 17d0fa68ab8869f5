import json
import socket
import subprocess
import sys

import pytest

from bench.figures import KIB
from bench.peers import tables
from bench.peers.contender import BenchmarkError, server
from bench.peers.contenders import PLAIN_COPY, PURE_PYTHON, US, Entry
from bench.peers.race import ROOT, race
from bench.peers.results import Case, Sample, from_records
from bench.peers.targets import judge
from bench.peers.workload import PHASES, Workload
from kvcached import accel


def test_a_short_run_writes_the_figures_the_tables_and_the_chart(tmp_path):
    systems = [US if accel.ENABLED else PURE_PYTHON, PLAIN_COPY]
    options = "ram --sizes 64 --clients 1 2 --rounds 2 --batched-mib 64 --out"
    command = [sys.executable, "-m", "bench.peers", *options.split(), tmp_path, "--systems"]
    subprocess.run([*command, *systems], cwd=ROOT, check=True)

    results = from_records(json.loads((tmp_path / "ram.json").read_text())["race"])
    assert set(results) == {Case(phase, 64 * KIB, n) for phase in PHASES for n in (1, 2)}
    for by_name in results.values():
        assert set(by_name) == set(systems)
        for samples in by_name.values():
            assert len(samples) == 2
            assert all(min(sample) > 0 and sample.p50_us <= sample.p99_us for sample in samples)
    assert "| batched get, 64 KiB | 2 |" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "performance.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("fault", ["FlipsOneBit", "StopsStoring", "MissesSingles"])
def test_wrong_bytes_fail_the_run(fault):
    entry = Entry(fault, "", f"tests.bench.faulty:{fault}")
    with pytest.raises(BenchmarkError, match=f"(?s){fault} failed.*wrong or missing bytes"):
        race([entry], Workload(64 * KIB, singles=4, batches=2, batch_blocks=4), [1], rounds=1)


def test_a_peer_counts_with_its_best_configuration_for_each_measure():
    case = Case("get", 64 * KIB, 1)
    results = {
        case: {
            US: [Sample(10, 30, 6, 100)],
            "Mooncake, embedded": [Sample(60, 900, 1, 80)],
            "Mooncake, hot cache": [Sample(200, 120, 1, 700)],
            "Valkey, hiredis": [Sample(70, 400, 1, 900)],
        }
    }
    verdicts = [(row.figure.split()[0], row.is_met) for row in judge(results)]
    assert verdicts == [("6.00", True), ("4.00", False)]
    assert "| CPU time: Mooncake, 1.25 times |" in tables.of_losses(results)


def test_a_peer_is_not_started_where_there_is_a_network(monkeypatch, tmp_path):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(BenchmarkError, match="only loopback"), server(["true"], {}, tmp_path, 1):
        pass
