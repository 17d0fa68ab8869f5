"""Calls a daemon with stock clients, and prints each outcome. gRPC's threads cannot enter a
network namespace, so this is a program: `python -m tests.cluster.remote_caller HOST DIGEST`."""

import json
import sys
import urllib.error
import urllib.request

import grpc

from kvcached.proto.health_pb2 import HealthCheckRequest
from kvcached.proto.kv_pb2 import Hash, PushSpec, StatsRequest
from kvcached.proto.router_pb2 import ListScopesRequest, WatchRequest
from tests.support.grpc_client import channel, stub


def outcomes(host, digest):
    opened = channel(f"{host}:7090")
    kv, router = stub(opened), stub(opened, "kvcached.v1.Router")
    calls = {
        "Lookup": lambda: kv.Lookup(Hash(value=digest)),
        "Stats": lambda: kv.Stats(StatsRequest()),
        "Push": lambda: kv.Push(PushSpec(prefix_hash=digest)),
        "ListScopes": lambda: router.ListScopes(ListScopesRequest(model="private")),
        "Watch": lambda: next(router.Watch(WatchRequest())),
        "Check": lambda: stub(opened, "grpc.health.v1.Health").Check(HealthCheckRequest()),
    }
    for name, call in calls.items():
        try:
            call()
            yield name, "ok"
        except grpc.RpcError as error:
            yield name, f"{error.code().name} {error.details()}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for path in ("/status.json", "/readyz", "/healthz", "/metrics"):
        try:
            opener.open(f"http://{host}:9091{path}").close()
            yield path, "ok"
        except urllib.error.HTTPError as error:
            yield path, f"{error.code} {error.read().decode()}"


if __name__ == "__main__":
    print(json.dumps(dict(outcomes(sys.argv[1], bytes.fromhex(sys.argv[2])))))
