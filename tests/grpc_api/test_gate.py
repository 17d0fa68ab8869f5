from ipaddress import ip_network

import grpc
import pytest
import trio

from kvcached.cluster import gate as gate_module
from kvcached.config import Config, KvConfig
from kvcached.endpoint import Endpoint
from kvcached.proto.router_pb2 import WatchRequest, WatchResponse
from kvcached.services.api.grpc import host
from kvcached.services.api.grpc.rpc import bind
from tests.support.grpc_client import channel, stub


async def test_an_open_stream_gets_nothing_once_its_caller_is_shut_out(nursery, monkeypatch):
    monkeypatch.setattr(gate_module, "_LOOPBACK", ())
    gate, shut_out = gate_module.AddressGate([ip_network("127.0.0.1")]), trio.Event()

    async def watch(request, caller, send):
        await send(WatchResponse(node_id="before"))
        await shut_out.wait()
        await send(WatchResponse(node_id="after"))

    config = Config(kv=KvConfig(listen=Endpoint("127.0.0.1", 0)))
    methods = bind("kvcached.v1.Router", Watch=watch)
    endpoint = await nursery.start(host.serve, methods, config, gate)
    with channel(str(endpoint)) as opened:
        replies = stub(opened, "kvcached.v1.Router").Watch(WatchRequest())
        assert (await trio.to_thread.run_sync(next, replies)).node_id == "before"
        gate.set_allow([])
        shut_out.set()
        with pytest.raises(grpc.RpcError) as failure:
            await trio.to_thread.run_sync(next, replies)
    assert failure.value.code() == grpc.StatusCode.PERMISSION_DENIED
