"""`transport = "rdma"`: block bytes by one-sided READs, everything else by QUIC."""

import contextlib
import logging

import attrs

from kvcached.abc import StartupError, Transport, TransportSettings
from kvcached.transports import quic
from kvcached.transports.peer import PeerTransport
from kvcached.transports.rdma import ports
from kvcached.transports.rdma.device import Device, VerbsError
from kvcached.transports.rdma.options import QUIC_KEYS, Options
from kvcached.transports.rdma.pair import Pair
from kvcached.transports.rdma.transport import RdmaTransport

log = logging.getLogger(__name__)


def create(settings: TransportSettings) -> Transport:
    options = Options.read(settings.options)
    chosen = ports.choose(ports.survey(), options, settings.listen.host)
    for_quic = {key: value for key, value in settings.options.items() if key in QUIC_KEYS}
    fallback = quic.create(attrs.evolve(settings, options=for_quic))
    assert isinstance(fallback, PeerTransport)
    devices: list[Device] = []
    failures: list[StartupError] = []
    for port in chosen:
        try:
            devices.append(_open(port, options, settings.memory))
        except StartupError as error:
            failures.append(error)
    if failures and (options.devices or not devices):
        for device in devices:
            device.close()
        raise failures[0]
    for failure in failures:
        log.warning("leaving out an RDMA port: %s", failure)
    return RdmaTransport(devices, fallback, settings.stall_seconds)


def _open(port: ports.Port, options: Options, memory: memoryview) -> Device:
    device = Device(port, options, memory)
    # A device that cannot make a pair should say so now, not at the first fetch.
    try:
        with contextlib.closing(Pair(device, lending=True, patience=1)) as trial:
            trial.connect_to_itself()
    except VerbsError as error:
        device.close()
        raise device.explain(error) from None
    return device
