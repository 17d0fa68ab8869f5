"""S3 and its equivalents as a `Bucket`, through obstore. No other module imports that."""

import os
import re
from collections.abc import Callable, Sequence
from datetime import timedelta
from http import HTTPStatus
from typing import TYPE_CHECKING, TypeVar

import obstore
import trio
from obstore.store import S3Store

from kvcached.errors import ConfigError
from kvcached.services.tiers.objects.bucket import BucketError, Listed, Missing, Page

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig

T = TypeVar("T")

_PAGE_OBJECTS = 1000
# A call that was given up keeps its thread until the library's own timeouts end it.
_MAX_THREADS = 96
_SILENT, _LONGEST = timedelta(seconds=10), timedelta(seconds=120)
_RETRIES: "RetryConfig" = {"max_retries": 2, "retry_timeout": timedelta(seconds=3)}
_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
_RENEW = "the credentials have expired: renew them"
_CHECK = "the credentials were refused: check the AWS_* variables"
_THROTTLED = "it is throttling requests"
_CAUSES = {
    "<Code>ExpiredToken<": _RENEW,
    "<Code>TokenRefreshRequired<": _RENEW,
    "<Code>InvalidToken": _CHECK,
    "<Code>InvalidAccessKeyId<": _CHECK,
    "<Code>SignatureDoesNotMatch<": _CHECK,
    "<Code>AccessDenied<": "access is denied: allow listing, reading, writing and deleting",
    "<Code>NoSuchBucket<": "the bucket does not exist: make it",
    "<Code>RequestTimeTooSkewed<": "this node's clock is too far from the store's: set it right",
    "<Code>SlowDown": _THROTTLED,
    "429 Too Many Requests": _THROTTLED,
    "without LOCATION": "the bucket is in another region: set AWS_REGION",
    "/latest/api/token": "there are no credentials: set the AWS_* variables",
    "InvalidPath": "a foreign object in its folders has a name that cannot be listed: remove it",
    "TimedOut": "it did not answer in time",
    "ConnectionRefused": "it refuses connections",
    "InvalidCertificate": "its certificate is not trusted",
    "dns error": "its host name does not resolve",
}


class S3Bucket:
    """The endpoint and the credentials come from the `AWS_*` variables."""

    def __init__(self, url: str) -> None:
        """Raises `ConfigError`. It sends no request."""
        bucket, _, prefix = url.removeprefix("s3://").partition("/")
        endpoint = next(filter(None, map(os.environ.get, _ENDPOINT_VARIABLES)), "")
        options: ClientConfig = {"allow_http": endpoint.startswith("http://"), "timeout": _LONGEST}

        def connect(options: "ClientConfig") -> S3Store:
            return S3Store(
                bucket, prefix=prefix or None, client_options=options, retry_config=_RETRIES
            )

        try:
            # An upload is silent until it ends, so only the other calls may be timed by silence.
            self._uploads = connect(options)
            self._store = connect(options | {"read_timeout": _SILENT})
        except Exception:
            raise ConfigError(
                f"cannot use kv.object_url = {url!r}: check it and the AWS_* variables"
            ) from None
        self._threads = trio.CapacityLimiter(_MAX_THREADS)

    async def list(self, folder: str, after: str) -> Page:
        def page() -> Page:
            stream = obstore.list(
                self._store, folder, offset=after or None, chunk_size=_PAGE_OBJECTS
            )
            objects = [
                Listed(each["path"], each["size"], int(each["last_modified"].timestamp() * 1e9))
                for each in next(stream, ())
            ]
            return Page(objects, len(objects) < _PAGE_OBJECTS)

        return await self._call(page)

    async def read(self, name: str, start: int, end: int) -> memoryview:
        return await self._call(
            lambda: memoryview(obstore.get_range(self._store, name, start=start, end=end))
        )

    async def write(self, name: str, data: memoryview) -> None:
        # In one request, because the parts of a broken upload would stay, unlisted and uncleared.
        await self._call(lambda: obstore.put(self._uploads, name, data, use_multipart=False))

    async def delete(self, names: Sequence[str]) -> None:
        await self._call(lambda: obstore.delete(self._store, names))

    async def _call(self, call: Callable[[], T]) -> T:
        def guarded() -> T:
            try:
                return call()
            except BaseException as error:  # A panic in the library is no `Exception`.
                failure = _translate(error)
            raise failure  # Out here, so that the library's error is not its context.

        return await trio.to_thread.run_sync(guarded, abandon_on_cancel=True, limiter=self._threads)


def _translate(error: BaseException) -> BucketError:
    """The library quotes URLs and replies, which may hold keys. So none of its words are kept."""
    text = str(error)
    if cause := next((cause for sign, cause in _CAUSES.items() if sign in text), None):
        return BucketError(cause)
    if isinstance(error, FileNotFoundError):
        return Missing("an object is missing")
    if match := re.search(r"status code: (\d{3})", text):
        phrase = next((each.phrase for each in HTTPStatus if each == int(match[1])), "")
        return BucketError(f"it answered {match[1]} {phrase}".rstrip())
    return BucketError(f"the request failed ({type(error).__name__})")
