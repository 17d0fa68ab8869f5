"""QUIC's Retry: a caller proves its address before it gets one of the last places."""

import hmac
import os
import time

from aioquic.quic.packet import QuicHeader, encode_quic_retry

from kvcached.transports.pyquic.identity import CONNECTION_ID_BYTES

_TAG_BYTES = 16
_PERIOD_SECONDS = 10


class RetryTokens:
    """A token is a tag over the address, the new id and the time, and then the original id."""

    def __init__(self) -> None:
        self._key = os.urandom(32)

    def challenge(self, header: QuicHeader, host: str) -> bytes:
        """The datagram that asks the sender of a first packet to send it again, with a token."""
        assert header.version is not None
        new_id, original_id = os.urandom(CONNECTION_ID_BYTES), header.destination_cid
        token = self._tag(host, new_id, original_id, age=0) + original_id
        return encode_quic_retry(header.version, new_id, header.source_cid, original_id, token)

    def original_id(self, header: QuicHeader, host: str) -> bytes | None:
        """The id that the sender first used, or None unless it has a fresh token of ours."""
        tag, original_id = header.token[:_TAG_BYTES], header.token[_TAG_BYTES:]
        for age in (0, 1) if tag else ():
            if hmac.compare_digest(tag, self._tag(host, header.destination_cid, original_id, age)):
                return original_id
        return None

    def _tag(self, host: str, new_id: bytes, original_id: bytes, age: int) -> bytes:
        period = int(time.monotonic()) // _PERIOD_SECONDS - age
        signed = f"{host} {new_id.hex()} {original_id.hex()} {period}"
        return hmac.digest(self._key, signed.encode(), "sha256")[:_TAG_BYTES]
