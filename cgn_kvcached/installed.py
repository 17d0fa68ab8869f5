"""Which of the distributions that import as `kvcached` this environment has."""

from importlib import metadata

DAEMON = "cgn-kvcached"
CLIENT = "cgn-kvcached-client"
UNRELATED = "kvcached"


def version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def clash() -> tuple[str, str] | None:
    """The problem and its fix, if the unrelated package is installed too."""
    if not (theirs := version(UNRELATED)):
        return None
    return (
        f"the unrelated package {UNRELATED} {theirs} is installed too, and both import as kvcached",
        f"run `pip uninstall {UNRELATED}`, and install this one again with --force-reinstall",
    )
