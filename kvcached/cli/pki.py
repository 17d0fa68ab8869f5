"""Make a CA and a node certificate, for trying mTLS."""

import argparse
import json
from pathlib import Path

from kvcached.discovery import is_url
from kvcached.errors import KvcachedError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", metavar="ACTION", required=True)
    init = actions.add_parser("init", help="write ca.crt, ca.key, leaf.crt and leaf.key")
    init.add_argument("folder", metavar="DIR", type=_folder, help="created if it is missing")


def run(args: argparse.Namespace) -> int:
    from kvcached.transports.pki import init_pki

    try:
        files = init_pki(args.folder.absolute())
    except FileExistsError as error:
        raise KvcachedError(
            f"{error.filename} exists, and nothing is overwritten: name a new or empty folder"
        ) from None
    except OSError as error:
        raise KvcachedError(
            f"cannot write to {args.folder} ({error.strerror}): name a folder that you can write to"
        ) from None
    print("# Copy these three files to every node, keep ca.key private, and add to each config:")
    print("[security]\nrequire_mtls = true")
    for key, path in (("ca_file", files.ca), ("cert_file", files.cert), ("key_file", files.key)):
        print(f"{key} = {json.dumps(str(path), ensure_ascii=False)}")
    return 0


def _folder(text: str) -> Path:
    if is_url(text):
        raise argparse.ArgumentTypeError(f"{text!r} is a URL: name a folder on this machine")
    return Path(text)
