"""The check that the object store can be listed."""

from collections.abc import Iterator

import trio

from kvcached.config import Config
from kvcached.services.tiers.objects.bucket import BucketError
from kvcached.services.tiers.objects.opening import open_bucket
from kvcached.tools.doctor.finding import Finding
from kvcached.wire.objects import MARKS

_SECONDS = 5


def bucket(config: Config) -> Iterator[Finding]:
    if not (url := config.kv.object_url):
        return

    async def look() -> None:
        with trio.move_on_after(_SECONDS):
            await open_bucket(url).list(MARKS, "")
            return
        raise BucketError(f"it did not answer in {_SECONDS} s")

    try:
        trio.run(look)
    except BucketError as error:
        fix = "check the bucket, and run doctor with the daemon's AWS_* variables"
        yield Finding("fail", f"cannot list {url}: {error}", fix)
    else:
        yield Finding("ok", f"{url} can be listed")
