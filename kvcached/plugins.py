"""Finds plugins, built-in ones included, through their entry points."""

from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from kvcached.errors import ConfigError, StartupError

STORAGE = "kvcached.storage"
TRANSPORT = "kvcached.transport"
INDEX = "kvcached.index"
POLICY = "kvcached.policy"

Loader = Callable[[str, str], Callable[..., Any]]
"""As `load_plugin`."""


def installed(group: str) -> list[str]:
    """The names in an entry-point group. Nothing is imported."""
    return sorted(entry_points(group=group).names)


def installed_name(group: str, name: str) -> str | None:
    """How `name` is spelled in `group`, whatever its capitals; None if it is not there."""
    names = installed(group)
    if name in names:
        return name
    return next((known for known in names if known.casefold() == name.casefold()), None)


def load_plugin(group: str, name: str) -> Callable[..., Any]:
    """The factory called `name` in `group`, such as `kvcached.policy`. Raises `StartupError`."""
    spelled = installed_name(group, name)
    if spelled is None:
        raise ConfigError(
            f"no plugin {name!r} in {group}; installed: {', '.join(installed(group)) or 'none'}"
        )
    points = entry_points(group=group, name=spelled)
    targets = sorted({point.value for point in points})
    if len(targets) > 1:
        raise StartupError(
            f"the plugin {name!r} in {group} is both {' and '.join(targets)}: uninstall one"
        )
    try:
        factory: Callable[..., Any] = points[spelled].load()
    except Exception as error:
        raise StartupError(
            f"the plugin {name!r} in {group} ({targets[0]}) does not load: "
            f"{type(error).__name__}: {error}"
        ) from error
    if not callable(factory):
        raise StartupError(f"the plugin {name!r} in {group} ({targets[0]}) is not a factory")
    return factory
