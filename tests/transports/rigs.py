import attrs
import pytest

from kvcached.testing.transport import Rig
from kvcached.transports import quic, tcp

try:
    import kvcached.transports.quinn  # noqa: F401
except ImportError:
    HAS_QUINN = False
else:
    HAS_QUINN = True

RIGS = {
    "tcp": Rig(tcp.create),
    "openssl": Rig(tcp.create, {"engine": "openssl"}),
    "aioquic": Rig(quic.create, {"engine": "aioquic"}),
    "quinn": Rig(quic.create, {"engine": "native"}),
}
TCP = ("tcp", "openssl") if HAS_QUINN else ("tcp",)
QUIC = ("aioquic", "quinn")
QUIC_PAIRS = (*QUIC, "aioquic-quinn", "quinn-aioquic")


def on(*names):
    """Run a test with `rig` set to each of these. In "a-b", a pair's second node runs b."""
    cases = []
    for name in names:
        first, _, second = name.partition("-")
        unbuilt = "quinn" in name and not HAS_QUINN
        mark = pytest.mark.skipif(unbuilt, reason="the native extension is not built")
        cases.append(
            pytest.param(attrs.evolve(RIGS[first], other=RIGS.get(second)), id=name, marks=mark)
        )
    return pytest.mark.parametrize("rig", cases)
