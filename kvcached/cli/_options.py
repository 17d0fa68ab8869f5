"""Options that several commands share."""

import argparse
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from kvcached.discovery import SYSTEM_CONFIG, sockets_of, uds_candidates

if TYPE_CHECKING:
    from kvcached.tools.control import Control


def add_config_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-c",
        "--config",
        metavar="FILE",
        type=_file_name,
        help=f"the TOML config (default: $CGN_CONFIG, then {SYSTEM_CONFIG})",
    )


def add_common_options(parser: argparse.ArgumentParser) -> None:
    add_config_option(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def connect(args: argparse.Namespace) -> "Control":
    """To the daemon of `--config`, or else to the one that `Client()` finds."""
    from kvcached.tools.control import Control

    if args.config is None:
        return Control(uds_candidates())
    from kvcached.config import load_config

    config = load_config(args.config)
    return Control(sockets_of(config.kv.uds, config.source))


def whole(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (
            text.isascii() and text.isdigit() and len(text) < 20 and least <= int(text) <= most
        ):
            raise argparse.ArgumentTypeError(
                f"{text!r} is not a whole number from {least} to {most}"
            )
        return int(text)

    return parse


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0.01 <= value <= 3600:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0.01 to 3600")
    return value


def _file_name(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("the file's name is empty")
    return text
