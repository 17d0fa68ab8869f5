"""Refuses, by name, a release of an engine whose interface is not the tested one."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import metadata
from typing import NamedTuple

from kvcached.connectors import Unsupported


class Engine(NamedTuple):
    name: str
    package: str
    tested_version: str

    @property
    def version(self) -> str:
        try:
            return metadata.version(self.package)
        except metadata.PackageNotFoundError:
            return "(not installed)"

    def require(self, needed: Iterable[tuple[str, str]]) -> None:
        """Check that each module has the dotted name beside it."""
        for module, path in needed:
            try:
                found: object = importlib.import_module(module)
                for name in path.split("."):
                    found = getattr(found, name)
            except (AttributeError, ImportError) as error:
                raise self._misfit(f"it has no {module}.{path} ({error})") from error

    def require_complete(self, plugin: type) -> None:
        if missing := sorted(getattr(plugin, "__abstractmethods__", ())):
            raise self._misfit(f"it asks a plug-in for {', '.join(missing)}")

    @contextmanager
    def expecting_tested_interface(self) -> Iterator[None]:
        """For start-up code that reads more of the engine than `require` can list."""
        try:
            yield
        except (AttributeError, ImportError) as error:
            raise self._misfit(str(error)) from error

    def _misfit(self, reason: str) -> Unsupported:
        return Unsupported(
            f"{self.name} {self.version} does not fit kvcached's connector: {reason}. "
            f"Install {self.name} {self.tested_version}."
        )
