"""The `kvcached` command.

Each public module here is the command of its name. It has a docstring, whose first line is its
help, `add_arguments(parser)` and `run(args) -> int`. All are imported for every command, so each
imports what is slow inside `run`. Its examples are in `_examples`. A `KvcachedError` becomes one
line on stderr and exit status 1.
"""

import argparse
import importlib
import io
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from types import ModuleType

from kvcached import logs
from kvcached.cli import serve
from kvcached.cli._examples import add_examples
from kvcached.errors import KvcachedError


def main(argv: Sequence[str] | None = None) -> int:
    return _run(build_parser(), argv)


def build_parser() -> argparse.ArgumentParser:
    parser = _parser("kvcached", "A multi-tier KV cache daemon for LLM inference.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(__path__):
        if not found.name.startswith("_"):
            command = importlib.import_module(f"{__name__}.{found.name}")
            summary = (command.__doc__ or "").partition("\n")[0]
            _attach(command, commands.add_parser(found.name, help=summary, description=summary))
    add_examples(parser)
    return parser


def serve_main(argv: Sequence[str] | None = None) -> int:
    """`cgn-kvcached`, the name that Cognitora's service units run."""
    parser = _parser("cgn-kvcached", "Run the daemon, as `kvcached serve` does.")
    _attach(serve, parser)
    add_examples(parser)
    return _run(parser, argv)


def _parser(name: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=name, description=description)
    parser.add_argument(
        "-V", "--version", action="version", version=f"%(prog)s {version('cgn-kvcached')}"
    )
    return parser


def _attach(command: ModuleType, parser: argparse.ArgumentParser) -> None:
    command.add_arguments(parser)
    parser.set_defaults(command_module=command)


def _run(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    args = parser.parse_args(argv)
    try:
        logs.set_up()
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        status: int = args.command_module.run(args) or 0
        sys.stdout.flush()
    except KvcachedError as error:
        print(f"{parser.prog}: error: {logs.printable(error)}", file=sys.stderr)
        return 1
    except MemoryError:
        # Printed below, once the traceback has let go of what filled the memory.
        status = -1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # As in `kvcached stats | head -1`. Python flushes once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    if status < 0:
        fix = "give it a smaller file, or raise its limit on memory"
        print(f"{parser.prog}: error: out of memory: {fix}", file=sys.stderr)
        return 1
    return status
