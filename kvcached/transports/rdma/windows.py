"""Memory windows: keys to part of the RAM tier, which cost no registration to give or revoke."""

from typing import Any

from kvcached.transports.rdma import bindings, raw

MAX_SPARE_WINDOWS = 4096


class Window:
    """A window of type 2. While it is bound, its key works on the pair that bound it."""

    def __init__(self, domain: Any) -> None:
        verbs = bindings.load()
        self.handle = verbs.MW(domain, verbs.IBV_MW_TYPE_2)
        self.key = raw.key_field(self.handle)


class Windows:
    """One device's windows. Making one is a slow call, so those that are unbound are kept."""

    def __init__(self, domain: Any) -> None:
        self.in_use = 0
        self._domain = domain
        self._spare: list[Window] = []

    def take(self) -> Window:
        window = self._spare.pop() if self._spare else Window(self._domain)
        self.in_use += 1
        return window

    def give_back(self, window: Window, *, is_unbound: bool) -> None:
        """One that may still be bound is destroyed, which revokes its key."""
        self.in_use -= 1
        if is_unbound and len(self._spare) < MAX_SPARE_WINDOWS:
            self._spare.append(window)
        else:
            window.handle.close()

    def close(self) -> None:
        while self._spare:
            self._spare.pop().handle.close()
