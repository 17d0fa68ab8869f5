import pytest

from kvcached import credentials
from kvcached.transports.pki import init_pki


@pytest.fixture(autouse=True)
def _quick_renewal(monkeypatch):
    monkeypatch.setattr(credentials, "POLL_SECONDS", 0.05)


@pytest.fixture
def mtls(tmp_path):
    return init_pki(tmp_path / "pki")
