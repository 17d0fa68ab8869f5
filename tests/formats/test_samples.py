"""Folders that earlier releases wrote. Every later release must open them whole.

Never replace a sample. For a new format version, add one:
`python -m tests.formats.test_samples tests/formats/NAME.tar.gz`.
"""

import shutil
import sys
import tarfile

import pytest

from kvcached import Tier
from tests.formats.samples import CLEARED, FOLDER, SAVED, SETTINGS, WARM, unpack
from tests.support import Daemon

SAMPLES = sorted(FOLDER.glob("*.tar.gz"))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
@pytest.mark.parametrize("lost", ["", "index", "ram"])
def test_a_sample_opens_whole(make_daemon, sample, lost):
    daemon = unpack(make_daemon, sample)
    if lost:
        shutil.rmtree(daemon.folder / lost)
    cache = daemon.start().client(timeout=30)
    assert "WARNING" not in daemon.log
    assert cache.locate(SAVED[1]) == [Tier.SSD if lost == "ram" else Tier.RAM] * 3
    assert cache.get(SAVED[1]) == SAVED[2]
    assert cache.get(SAVED[1], layer=1) == [block[200:400] for block in SAVED[2]]
    assert cache.get(WARM[1]) == ([None] * 2 if lost == "ram" else WARM[2])
    assert cache.get(CLEARED[1]) == [None]
    assert cache.clear(model="saved") == 3


def write_sample(path):
    with Daemon(**SETTINGS) as daemon:
        cache = daemon.client()
        cache.put(*CLEARED)
        cache.flush()
        (file,) = daemon.ssd_dir.glob("*.kvb")
        content = file.read_bytes()
        cache.clear(model="cleared")
        cache.put(*SAVED, layers=3)
        cache.retain(SAVED[1], 3600)
        cache.put(*WARM)
        daemon.stop()
        file.write_bytes(content)
        for log in daemon.index_dir.glob("LOG*"):
            log.unlink()  # It names the folder, and is no part of the format.
        with tarfile.open(path, "x:gz") as archive:
            for name in ("ssd", "index", "ram"):
                archive.add(daemon.folder / name, name)


if __name__ == "__main__":
    write_sample(sys.argv[1])
