import attrs
import pytest

from kvcached.testing import transport as suite
from kvcached.transports import tcp
from tests.transports.rigs import QUIC_PAIRS, on


@on("tcp", "tcp-openssl", "openssl-tcp", *QUIC_PAIRS)
@pytest.mark.parametrize("check", suite.CHECKS)
async def test_conforms(rig, check):
    await check(rig)


async def test_the_suite_catches_a_transport_that_ignores_mtls():
    rig = suite.Rig(lambda settings: tcp.create(attrs.evolve(settings, mtls=None)))
    with pytest.raises(AssertionError, match="no PeerError for no certificate"):
        await suite.verifies_both_sides(rig)
