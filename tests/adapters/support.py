"""What the tests of both connectors use."""

import logging


def offline(*command):
    """Runs `command` with loopback as its only network: engines listen on every interface."""
    start = 'ip link set lo up && exec "$@"'
    return ["unshare", "--map-root-user", "--net", "sh", "-c", start, "sh", *map(str, command)]


def outage_lines(caplog):
    return [
        record
        for record in caplog.records
        if record.levelno == logging.WARNING and "kvcached is unavailable" in record.message
    ]


def block_file(daemon, digest):
    (file,) = daemon.ssd_dir.rglob(f"{digest.hex()[:16]}-0.*kvb")
    return file


def damage(file):
    """Flip a bit of a block's bytes. The daemon finds out only when it reads them."""
    data = bytearray(file.read_bytes())
    data[4096 + 100] ^= 1
    file.write_bytes(data)


def peers(make_daemon):
    """Two daemons that know of each other."""
    near, far = make_daemon(start=False), make_daemon(start=False)
    for daemon, other in ((near, far), (far, near)):
        daemon.configure(cluster={"peers": [other.quic_listen]})
        daemon.start()
    return near, far


def move_to_ssd(daemon):
    daemon.client().flush()
    daemon.restart()
    assert daemon.client().stats().warm_blocks == 0
