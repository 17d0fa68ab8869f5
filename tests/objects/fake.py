"""An object store in memory, with faults on demand and no threads."""

from collections import Counter

import trio

from kvcached.services.tiers.objects.bucket import BucketError, Listed, Missing, Page
from kvcached.wire.objects import parse_pack_name


class FakeBucket:
    """Calls are named "list", "read", "write" and "delete"."""

    def __init__(self, wall_ns, page_objects=3):
        self.objects = {}
        self.written_ns = {}
        self.calls = Counter()
        self.failing = set()
        """Kinds of call, and the names of objects that cannot be read."""
        self.seconds = {}
        """How long each kind of call takes before it acts."""
        self.peak_bytes = 0
        self._wall_ns = wall_ns
        self._page_objects = page_objects

    def packs(self):
        return {name: data for name, data in self.objects.items() if parse_pack_name(name)}

    def place(self, name, data):
        self.objects[name], self.written_ns[name] = bytes(data), self._wall_ns()
        self.peak_bytes = max(self.peak_bytes, sum(map(len, self.packs().values())))

    def flip(self, name, at):
        data = bytearray(self.objects[name])
        data[at] ^= 1
        self.objects[name] = bytes(data)

    async def list(self, folder, after):
        await self.arrive("list")
        names = sorted(n for n in self.objects if n.startswith(f"{folder}/") and n > after)
        page = [
            Listed(name, len(self.objects[name]), self.written_ns[name])
            for name in names[: self._page_objects]
        ]
        await self.reply("list")
        return Page(page, len(page) == len(names))

    async def read(self, name, start, end):
        await self.arrive("read")
        data = self.objects.get(name)
        await self.reply("read")
        if name in self.failing:
            raise BucketError("access is denied")
        if data is None:
            raise Missing("an object is missing")
        return memoryview(data)[start:end]

    async def write(self, name, data):
        await self.arrive("write")
        self.place(name, data)
        await self.reply("write")

    async def delete(self, names):
        await self.arrive("delete")
        for name in names:
            self.objects.pop(name, None)
        await self.reply("delete")

    async def arrive(self, call):
        self.calls[call] += 1
        await trio.sleep(self.seconds.get(call, 0))
        if call in self.failing:
            raise BucketError("it is throttling requests")

    async def reply(self, call):
        await trio.lowlevel.checkpoint()
