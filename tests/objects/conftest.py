import pytest
import trio

from tests.objects.fake import FakeBucket
from tests.objects.rig import wall_ns


@pytest.fixture
def no_threads(monkeypatch):
    """While a thread worked, the mock clock would jump to the next deadline."""

    async def run_sync(function, *args, **options):
        await trio.lowlevel.checkpoint()
        return function(*args)

    monkeypatch.setattr(trio.to_thread, "run_sync", run_sync)


@pytest.fixture
def bucket(no_threads):
    return FakeBucket(wall_ns)
