"""The conformance check for an index."""

import random
import tempfile
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path

from kvcached.abc import Index, IndexSettings


async def check_index(
    factory: Callable[[IndexSettings], Index],
    *,
    options: Mapping[str, object] | None = None,
    durable: bool = True,
) -> None:
    """Check an index plugin. Without `durable`, it may be empty when it is opened again."""
    dice = random.Random(0)
    addresses = [dice.randbytes(36) for _ in range(600)] + [bytes(36), b"\xff" * 36]
    expected: dict[bytes, bytes] = {}
    with tempfile.TemporaryDirectory() as folder:
        settings = IndexSettings(Path(folder, "not", "yet"), options or {})
        for _ in range(3):
            index = factory(settings)
            try:
                assert isinstance(index, Index), "the factory must return an Index"
                if not durable and not list(index.scan()):
                    expected.clear()
                assert sorted(index.scan()) == sorted(expected.items()), (
                    "a newly opened index must hold what was synced, and nothing else"
                )
                for count in (0, 1, 256, 256, 256):
                    changes = [
                        (dice.choice(addresses), dice.choice([None, dice.randbytes(size)]))
                        for size in dice.choices((0, 1, 130, 4000), k=count)
                    ]
                    await index.apply(changes)
                    for address, record in changes:
                        expected.pop(address, None)
                        if record is not None:
                            expected[address] = record
                await index.sync()
                assert sorted(index.scan()) == sorted(expected.items()), (
                    "scan must yield the last record applied to each address, unless it was None"
                )
            finally:
                index.close()
            index.close()
        with closing(factory(settings)) as index:
            await index.apply([(addresses[0], b"old")])
            await index.reset()
            await index.apply([(addresses[1], b"new")])
            await index.sync()
            assert list(index.scan()) == [(addresses[1], b"new")], (
                "reset must empty the index, and leave it usable"
            )
