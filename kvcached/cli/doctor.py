"""Check this machine against a config, and give the fix for whatever is wrong."""

import argparse
import json
from typing import Any

import attrs

from kvcached.cli._options import add_common_options
from kvcached.cli._output import print_table, progress
from kvcached.discovery import find_config, sockets_of, trial_config, uds_candidates
from kvcached.errors import Unavailable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Run it as the daemon's user and in its container. It needs no daemon. The exit status is "
        "1 if a check fails, and 0 if there are only warnings."
    )
    add_common_options(parser)


def run(args: argparse.Namespace) -> int:
    from kvcached.config import load_config
    from kvcached.tools.control import Control
    from kvcached.tools.doctor import examine

    is_trial = not (args.config or find_config()) and trial_config().exists()
    config = load_config(trial_config() if is_trial else args.config)
    status: dict[str, Any] | str
    with progress("checking") as shown:
        try:
            sockets = sockets_of(config.kv.uds, config.source) if args.config else uds_candidates()
            with Control(sockets) as daemon:
                status = daemon.status()
        except Unavailable as error:
            status = str(error)
        findings = list(examine(config, status, shown.show))
    if args.json:
        print(json.dumps({"checks": [{"name": n, **attrs.asdict(each)} for n, each in findings]}))
    else:
        rows = []
        for name, finding in findings:
            verdict = finding.verdict.upper() if finding.fix else finding.verdict
            rows.append((verdict, name, finding.detail))
            if finding.fix:
                rows.append(("", "", f"fix: {finding.fix}"))
        print_table(rows)
    return int(any(finding.verdict == "fail" for _, finding in findings))
