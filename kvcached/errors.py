"""Errors. The type says whose fault it was."""

from collections.abc import Callable


class KvcachedError(Exception):
    """The base of every error that kvcached raises on purpose."""


class Unavailable(KvcachedError):
    """The daemon is down, silent or overloaded. Recompute; the next call reconnects."""


class InvalidRequest(KvcachedError, ValueError):
    """The caller asked for something that can never succeed. Nothing stored was changed."""


class FlushError(KvcachedError):
    """`flush` could not save every block; `unsaved` says how many are not safe on SSD."""

    def __init__(self, message: str, unsaved: int = 0) -> None:
        super().__init__(message)
        self.unsaved = unsaved


class RetentionFull(KvcachedError):
    """`retain` would go past `kv.retain_gib`. What was retained before still is."""


class BufferInUse(KvcachedError):
    """The daemon fell silent while its NIC could write to a dma-buf.

    Leave the offered places alone until `wait(seconds)` returns True.
    """

    def __init__(self, message: str, wait: Callable[[float], bool]) -> None:
        super().__init__(message)
        self.wait = wait


class FormatError(KvcachedError):
    """Bytes from a socket or a file do not follow their format."""


class NewerFormat(FormatError):
    """The bytes come from a later release. They must be left as they are."""


class StartupError(KvcachedError):
    """The daemon cannot start. The message is one line that names the cause and the fix."""


class UnwritableFolder(StartupError):
    """A folder cannot be made or written to. For one drive of several, the others go on."""


class ConfigError(StartupError):
    """A setting is wrong."""


class PeerError(KvcachedError):
    """A peer is unreachable, too slow, refused us or broke the protocol."""
