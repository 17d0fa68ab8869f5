"""What the samples hold, and a daemon's folder made from them."""

import tarfile
from pathlib import Path

from tests.local.blocks import chain

FOLDER = Path(__file__).parent
SETTINGS = {"ram_path": "ram/arena", "ram_gib": 2**-14, "ssd_gib": 2**-10, "ssd_ttl_secs": 0}
SAVED, WARM, CLEARED = chain("saved", 3, 600), chain("warm", 2, 300), chain("cleared", 1, 100)


def unpack(make_daemon, sample=FOLDER / "version-1.tar.gz", **settings):
    """A daemon that has not been started."""
    daemon = make_daemon(start=False, **SETTINGS, **settings)
    with tarfile.open(sample) as archive:
        archive.extractall(daemon.folder, filter="data")
    return daemon
