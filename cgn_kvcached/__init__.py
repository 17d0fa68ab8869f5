"""Starts the commands. It lies outside `kvcached`, which an unrelated package may overwrite."""

import sys

from cgn_kvcached import installed


def main() -> int:
    """`kvcached`."""
    return _run("main") if installed.version(installed.DAEMON) else _run_without_daemon()


def serve_main() -> int:
    """`cgn-kvcached`."""
    return _run("serve_main")


def _run(function: str) -> int:
    try:
        from kvcached import cli

        command = getattr(cli, function)
    except Exception:
        # If the other package's files are in place of ours, importing them may raise anything.
        if not (clash := installed.clash()):
            raise
        return _fail(": ".join(clash))
    return int(command())


def _run_without_daemon() -> int:
    """Where only the client is installed, `doctor` checks what an engine needs."""
    if clash := installed.clash():
        return _fail(": ".join(clash))
    if sys.argv[1:] != ["doctor"]:
        return _fail(
            f"only the client is installed here, so the one command is `doctor`: for the others, "
            f"install {installed.DAEMON}"
        )
    from kvcached import Client, KvcachedError

    try:
        with Client() as cache:
            node_id = cache.stats().node_id
    except KvcachedError as error:
        return _fail(str(error))
    print(f"ok  {installed.CLIENT} {installed.version(installed.CLIENT)} reaches node {node_id!r}")
    return 0


def _fail(problem: str) -> int:
    print(f"kvcached: error: {problem}", file=sys.stderr)
    return 1
