"""The object store that a seed's nodes share."""

import trio

from kvcached.services.tiers.objects.bucket import BucketError
from tests.objects.fake import FakeBucket
from tests.simulation.world import PROCESS, Broken

SPELLS = (
    "throttled object store",
    "stalled object store",
    "lost reply from the object store",
)
DAMAGE = "damaged block from the object store"
ROT = ("bit flip in an object", "removed object", "truncated object")

_FOREIGN = ("kvcached-packs/notes", "kvcached-marks/0", "other/thing")


class SimulatedBucket(FakeBucket):
    def __init__(self, world):
        super().__init__(lambda: PROCESS.get().machine.wall_ns(), world.pick(2, 1000))
        self.odds = {}
        """For each spell, its probability and when it ends."""
        self.damage_odds = 0
        self._world = world
        self._seconds = world.pick(0, 0.002, 0.02)
        for name in _FOREIGN:
            self.objects[name], self.written_ns[name] = b"not ours", 0

    def heal(self):
        self.odds, self.damage_odds = {}, 0

    def rot(self, fault):
        dice, names = self._world.dice, sorted(self.packs())
        for name in dice.sample(names, min(4, len(names))):
            self._world.struck(fault)
            at = dice.randrange(len(self.objects[name]) or 1)
            if fault == "removed object":
                del self.objects[name]
            elif fault == "truncated object":
                self.objects[name] = self.objects[name][:at]
            elif self.objects[name]:
                self.flip(name, at)

    async def read(self, name, start, end):
        data = bytearray(await super().read(name, start, end))
        # A spell would mostly strike tables, which are read first, and leave no block to damage.
        if data and start and self._world.chance(self.damage_odds):
            self._world.struck(DAMAGE, PROCESS.get().machine.name)
            data[self._world.dice.randrange(len(data))] ^= 1
        return memoryview(data)

    async def delete(self, names):
        if any(name in _FOREIGN for name in names):
            self._world.fail(Broken.LOST, "a foreign object was deleted")
        await super().delete(names)

    async def arrive(self, call):
        await trio.sleep(self._world.dice.random() * self._seconds)
        if self._strikes("stalled object store"):
            await trio.sleep(self._world.pick(0.3, 2, 30))
        if PROCESS.get().is_dead:
            raise BucketError("the process has been killed")
        if self._strikes("throttled object store"):
            raise BucketError("it is throttling requests")

    async def reply(self, call):
        await trio.sleep(self._world.dice.random() * self._seconds)
        if self._strikes("lost reply from the object store"):
            raise BucketError("the connection was reset")

    def _strikes(self, fault):
        probability, until = self.odds.get(fault, (0, 0))
        if is_struck := trio.current_time() < until and self._world.chance(probability):
            self._world.struck(fault, PROCESS.get().machine.name)
        return is_struck
