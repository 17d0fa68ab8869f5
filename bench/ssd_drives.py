"""Two drives against one: loop devices that are each held to the same rate. It needs root."""

import argparse
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import numpy as np

from bench.figures import GIB, KIB, MIB, Row
from bench.throttle import throttled
from kvcached import Scope
from tests.support import Daemon

SCOPE = Scope(model="bench", dtype="uint8", block_size=1)
_BYTES_PER_SECOND = 100_000_000
_PROMPT_BYTES = 192 * MIB
_IMAGE_BYTES = GIB
_TARGET = 1.8


def rows(folder: Path, size: int, rounds: int) -> Iterator[Row]:
    """Each is of one prompt. A spill is a `flush` up to its sync, and a read is one `get_into`."""
    with ExitStack() as stack:
        drives = [stack.enter_context(_loop_drive(folder)) for _ in range(3)]
        stack.enter_context(throttled(drives, read=_BYTES_PER_SECOND, write=_BYTES_PER_SECOND))
        one, two = (_rates(folder, each, size, rounds) for each in (drives[:1], drives[1:]))
    for what, slow, fast in zip(("Spills", "Reads"), one, two, strict=True):
        figure = f"{fast / slow:.2f} times one ({fast / 1e6:.0f} and {slow / 1e6:.0f} MB/s)"
        name = f"{what} of {size // KIB} KiB on two drives"
        yield Row(name, figure, f"{_TARGET}", fast / slow >= _TARGET)


def _rates(folder: Path, drives: Sequence[Path], size: int, rounds: int) -> tuple[float, float]:
    count = _PROMPT_BYTES // size
    source = np.frombuffer(os.urandom(_PROMPT_BYTES), np.uint8).reshape(count, size)
    target = np.ones_like(source)
    prompts = [SCOPE.digests([number] * count) for number in range(rounds)]
    spills, reads = [], []
    folders = [drive / "ssd" for drive in drives]
    with Daemon(parent_dir=folder, ram_gib=1.1, ssd_gib=0.8, ssd_dir=folders) as daemon:
        cache = daemon.client(timeout=60)
        for digests in prompts:
            assert cache.put(SCOPE, digests, list(source)) == count
            with ThreadPoolExecutor(1) as thread:
                began, flush = time.perf_counter(), thread.submit(cache.flush)
                while cache.stats().spills < count * (len(spills) + 1) and not flush.done():
                    time.sleep(0.01)
                spills.append(_PROMPT_BYTES / (time.perf_counter() - began))
                flush.result()
        cache = daemon.restart().client(timeout=60)
        for digests in prompts:
            began = time.perf_counter()
            assert cache.get_into(digests, list(target)) == count
            reads.append(_PROMPT_BYTES / (time.perf_counter() - began))
            assert np.array_equal(source, target)
    return median(spills), median(reads)


@contextmanager
def _loop_drive(folder: Path) -> Iterator[Path]:
    def run(*command: object) -> str:
        return subprocess.check_output(list(map(str, command)), text=True).strip()

    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=folder))).absolute()
        (point := home / "mount").mkdir()
        run("truncate", "--size", _IMAGE_BYTES, image := home / "image")
        run("mkfs.ext4", "-q", "-b", "4096", image)
        device = run("losetup", "--find", "--show", "--direct-io=on", image)
        stack.callback(run, "losetup", "--detach", device)
        run("mount", device, point)
        # The kernel closes a ring's files some time after its process has ended.
        stack.callback(run, "umount", "--lazy", point)
        yield point


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("."), help="a folder on the SSD")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 4))
    arguments = parser.parse_args()
    for size in (2 * MIB, 256 * KIB):
        for row in rows(arguments.dir, size, arguments.rounds):
            print(row, flush=True)


if __name__ == "__main__":
    main()
