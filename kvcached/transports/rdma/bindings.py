"""pyverbs under one set of names, whichever release the system has."""

import contextlib
import functools
import importlib
import logging
import os
from types import ModuleType
from typing import Any

from kvcached.errors import StartupError

_MODULES = ("addr", "cq", "device", "mr", "pd", "pyverbs_error", "qp", "wr")


class Verbs:
    """Every class and constant of pyverbs as an attribute."""

    def __init__(self, modules: list[ModuleType]) -> None:
        for module in modules:
            for name, value in vars(module).items():
                if name.startswith("ibv_") and hasattr(value, "__members__"):
                    # Later releases keep constants only inside their enumerations.
                    vars(self).update({key: int(item) for key, item in value.__members__.items()})
                elif not name.startswith("_"):
                    vars(self).setdefault(name, value)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"this release of pyverbs has no {name}")


@functools.cache
def load() -> Verbs:
    """Import pyverbs, or raise `StartupError`."""
    # mlx5 would put a READ of up to 32 bytes in its completion, and have the CPU copy it to its
    # address. In a dma-buf that is an offset, and the daemon would crash.
    os.environ["MLX5_SCATTER_TO_CQE"] = "0"
    root = logging.getLogger()
    handlers, level = root.handlers[:], root.level
    try:
        modules = [importlib.import_module(f"pyverbs.{name}") for name in _MODULES]
        try:
            constants = importlib.import_module("pyverbs.enums")
        except ModuleNotFoundError:
            constants = importlib.import_module("pyverbs.libibverbs_enums")
    except ImportError as error:
        raise StartupError(
            f'transport = "rdma" needs a pyverbs built for this Python and libibverbs ({error}): '
            'install the system\'s python3-pyverbs as docs/rdma.md shows, or set transport = "quic"'
        ) from None
    finally:
        # Importing pyverbs configures the root logger.
        root.handlers[:] = handlers
        root.setLevel(level)
    return Verbs([*modules, constants])


def open_channel(context: Any) -> tuple[Any, int]:
    """A completion channel and its descriptor, which does not block."""
    kind = load().CompChannel
    if hasattr(kind, "fd"):
        channel = kind(context)
        fd = channel.fd
    else:
        # Older releases hide the descriptor. Only this thread opens any of its kind.
        before = _event_descriptors()
        channel = kind(context)
        (fd,) = _event_descriptors() - before
    os.set_blocking(fd, False)
    return channel, fd


def _event_descriptors() -> set[int]:
    found = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{name}") == "anon_inode:[infinibandevent]":
                found.add(int(name))
    return found
