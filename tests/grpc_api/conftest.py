import contextlib
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio

from kvcached.config import Config, KvConfig, SecurityConfig
from kvcached.endpoint import Endpoint
from kvcached.services.api.grpc import host


@pytest.fixture
def uds():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder, "kv.sock")


@pytest.fixture
def hosted(uds):
    """`async with hosted(methods) as server` runs the host in this process."""

    @contextlib.asynccontextmanager
    async def run(methods, **security):
        kv = KvConfig(listen=Endpoint("127.0.0.1", 0), uds=uds)
        config = Config(kv=kv, security=SecurityConfig(**security))
        async with trio.open_nursery() as nursery:
            endpoint = await nursery.start(host.serve, methods, config)
            yield SimpleNamespace(endpoint=endpoint, tcp=str(endpoint), unix=f"unix:{uds}")
            nursery.cancel_scope.cancel()

    return run
