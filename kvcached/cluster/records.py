"""One node's directory records, in a hash table of byte strings."""

from kvcached.wire.directory import BUCKETS, GONE, KEY_BYTES, RECORD_BYTES, bucket_of


class Records:
    """Each bucket is its records end to end, least recently changed first.

    A record costs its 16 bytes and no object, nothing is ever rehashed, and searching is
    `bytes.find`: so millions of them cause neither a collector pause nor a stall.
    """

    __slots__ = ("buckets", "used_bytes")

    def __init__(self) -> None:
        self.buckets = [b""] * BUCKETS
        self.used_bytes = 0

    def __len__(self) -> int:
        return self.used_bytes // RECORD_BYTES

    def apply(self, record: bytes) -> bytes:
        """Insert, replace or remove by the record's key. Returns the earlier record, or b""."""
        index = bucket_of(record)
        bucket = self.buckets[index]
        start = _find(bucket, record[:KEY_BYTES], 0)
        added = b"" if record[KEY_BYTES] == GONE else record
        if start < 0:
            earlier = b""
            self.buckets[index] = bucket + added
        else:
            end = start + RECORD_BYTES
            earlier = bucket[start:end]
            self.buckets[index] = b"".join((bucket[:start], bucket[end:], added))
        self.used_bytes += len(added) - len(earlier)
        return earlier

    def replace(self, index: int, bucket: bytes) -> None:
        self.used_bytes += len(bucket) - len(self.buckets[index])
        self.buckets[index] = bucket

    def __contains__(self, record: bytes) -> bool:
        return _find(self.buckets[bucket_of(record)], record, 0) >= 0

    def find(self, fingerprint: bytes) -> list[bytes]:
        """The records of one digest: one for each of its layer ranges."""
        bucket = self.buckets[bucket_of(fingerprint)]
        found = []
        start = _find(bucket, fingerprint, 0)
        while start >= 0:
            found.append(bucket[start : start + RECORD_BYTES])
            start = _find(bucket, fingerprint, start + RECORD_BYTES)
        return found


def _find(bucket: bytes, prefix: bytes, start: int) -> int:
    start = bucket.find(prefix, start)
    while start > 0 and start % RECORD_BYTES:
        start = bucket.find(prefix, start + 1)
    return start
