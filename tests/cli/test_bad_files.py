import resource
import subprocess
import sys


def test_pki_init_refuses_a_url(cli, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    result = cli(None, "pki", "init", "s3://bucket/pki")
    assert result.status == 2 and "is a URL" in result.err
    assert not list(tmp_path.iterdir())


def test_a_trace_that_outgrows_memory_ends_in_one_line(tmp_path):
    line = '{"hash_ids": [%d' + ",1" * 1_000_000 + "]}\n"
    (tmp_path / "trace").write_text("".join(line % number for number in range(8)))
    done = subprocess.run(
        [sys.executable, "-m", "kvcached", "simulate", "--quiet", tmp_path / "trace"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (500 << 20, 500 << 20)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert done.stderr.count("\n") == 1 and "out of memory" in done.stderr, done.stderr
