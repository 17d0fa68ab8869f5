"""The check of who may call this node, and of whom it has refused or is refused by."""

from collections.abc import Iterator
from typing import Any

from kvcached.cluster.peers import Contact
from kvcached.config import Config
from kvcached.tools.doctor.finding import Finding


def callers(config: Config, status: dict[str, Any] | str) -> Iterator[Finding]:
    problems = [] if isinstance(status, str) else list(_refusals(status))
    security = config.security
    everybody = [str(network) for network in security.allow if not network.prefixlen]
    if everybody and not security.require_mtls:
        detail = f"security.allow has {everybody[0]}, so anyone may read and write blocks"
        problems.append(Finding("warn", detail, "name only your own networks, or use mTLS"))
    if problems:
        yield from problems
    elif security.require_mtls:
        yield Finding("ok", f"holders of a certificate from {security.ca_file}")
    else:
        admitted = ["this host", "the cluster's members", *map(str, security.allow)]
        yield Finding("ok", f"only {', '.join(admitted)}")


def _refusals(status: dict[str, Any]) -> Iterator[Finding]:
    if refused := status["stats"].get("refused_addresses"):
        fix = (
            "if they are yours, add them to security.allow and send SIGHUP, make them members "
            "(cluster.peers or etcd), or use mTLS"
        )
        yield Finding("warn", f"this node has refused {', '.join(refused)}", fix)
    for peer in status.get("peers", ()):
        if peer["state"] == Contact.REFUSING.value:
            fix = peer["problem"].partition("not admitted: ")[2]
            yield Finding("fail", f"{peer['endpoint']} {peer['state']}", fix)
