"""Checks of this machine against a config. None leaves anything behind."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kvcached.config import Config
from kvcached.errors import KvcachedError
from kvcached.tools.doctor import admitted, host, network, objects, packages, trust
from kvcached.tools.doctor.finding import Finding

__all__ = ["Finding", "examine"]


def examine(
    config: Config, status: dict[str, Any] | str, progress: Callable[[str, float], None]
) -> Iterator[tuple[str, Finding]]:
    """`status` is the running daemon's, or why there is none."""
    is_running = not isinstance(status, str)
    checks: dict[str, Callable[[Config], Iterable[Finding]]] = {
        "daemon": lambda _: host.daemon(status),
        "package": packages.clashes,
        "config": host.settings,
        "io_uring": host.io_uring,
        "O_DIRECT": host.direct_io,
        "shared memory": lambda config: host.shared_memory(config, is_running),
        "limits": host.limits,
        "accelerator": host.accelerator,
        "UDP buffers": network.udp_buffers,
        "MTU": network.mtu,
        "RDMA": network.rdma,
        "admitted": lambda config: admitted.callers(config, status),
        "certificates": trust.certificates,
        "etcd": network.etcd,
        "object store": objects.bucket,
    }
    for done, (name, check) in enumerate(checks.items()):
        progress(f"checking {name}", done / len(checks))
        try:
            for finding in check(config):
                yield name, finding
        except KvcachedError as error:
            # The daemon's own refusals end in their fix.
            cause, _, fix = str(error).rpartition(": ")
            yield name, Finding("fail", cause, fix) if cause else Finding("fail", fix)
        except OSError as error:
            yield name, Finding("warn", f"cannot check: {error}", "run doctor as the daemon's user")
