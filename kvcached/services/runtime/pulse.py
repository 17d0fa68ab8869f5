"""A repeating event."""

import trio


class Pulse:
    """An event that can happen again and again. Only those already waiting see it."""

    def __init__(self) -> None:
        self._lot = trio.lowlevel.ParkingLot()

    def fire(self) -> None:
        if self._lot:
            self._lot.unpark_all()

    async def wait(self) -> None:
        await self._lot.park()

    async def within(self, seconds: float) -> bool:
        with trio.move_on_after(seconds):
            await self._lot.park()
            return True
        return False
