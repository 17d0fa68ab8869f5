"""Opening `kv.object_url`. The library is an optional extra, so it is imported only then."""

from kvcached.errors import ConfigError
from kvcached.services.tiers.objects.bucket import Bucket


def open_bucket(url: str) -> Bucket:
    """Raises `ConfigError`."""
    try:
        from kvcached.services.tiers.objects.s3 import S3Bucket
    except ImportError as error:
        raise ConfigError(
            f"kv.object_url needs obstore ({error}): install it, or this package's extra `objects`"
        ) from None
    return S3Bucket(url)
