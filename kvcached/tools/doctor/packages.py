"""The check that nothing else is installed under the name `kvcached`."""

from collections.abc import Iterator

from cgn_kvcached import installed
from kvcached.config import Config
from kvcached.tools.doctor.finding import Finding


def clashes(config: Config) -> Iterator[Finding]:
    ours = installed.version(installed.DAEMON)
    if clash := installed.clash():
        yield Finding("fail", *clash)
    elif (client := installed.version(installed.CLIENT)) not in (None, ours):
        detail = f"{installed.CLIENT} {client} shares its files with {installed.DAEMON} {ours}"
        fix = f"uninstall both, and install only {installed.DAEMON}, which has the client too"
        yield Finding("warn", detail, fix)
    else:
        yield Finding("ok", f"{installed.DAEMON} {ours}")
