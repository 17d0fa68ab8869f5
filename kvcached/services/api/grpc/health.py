"""gRPC's standard health service. The port is open only while the daemon serves."""

from collections.abc import Iterable

import attrs
import trio

from kvcached.proto.health_pb2 import HealthCheckRequest, HealthCheckResponse
from kvcached.services.api.grpc.rpc import Caller, GRPCError, Method, Send, Status, bind


def with_health(methods: Iterable[Method]) -> list[Method]:
    """`methods`, and a health service that knows their services by name."""
    methods = list(methods)
    names = {"", *(method.path.split("/")[1] for method in methods)}

    async def check(request: HealthCheckRequest, caller: Caller) -> HealthCheckResponse:
        if request.service not in names:
            raise GRPCError(Status.NOT_FOUND, f"the services are {', '.join(sorted(names - {''}))}")
        return HealthCheckResponse(status=HealthCheckResponse.SERVING)

    async def watch(request: HealthCheckRequest, caller: Caller, send: Send) -> None:
        known = request.service in names
        status = HealthCheckResponse.SERVING if known else HealthCheckResponse.SERVICE_UNKNOWN
        await send(HealthCheckResponse(status=status))
        await trio.sleep_forever()

    health = bind("grpc.health.v1.Health", Check=check, Watch=watch)
    # Probes come from addresses that nobody lists, and learn only that the port is open.
    return [*methods, *(attrs.evolve(method, is_public=True) for method in health)]
