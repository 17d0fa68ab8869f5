"""What the two native engines share: their streams' way of receiving, and their credentials."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Sequence

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from kvcached import accel
from kvcached.credentials import Credentials
from kvcached.transports.engine import Stream

TICK_SECONDS = 0.05
"""Long enough that on a fast link a transfer wakes the event loop only when it ends."""


class NativeStream(Stream):
    """A stream whose bytes a native thread stores, and hashes in the same pass."""

    @abstractmethod
    async def feed(
        self, inflow: accel.native.Inflow, tick: Callable[[], None] | None = None
    ) -> None:
        """Receive until `inflow` wants no more, and meanwhile call `tick` every `TICK_SECONDS`."""

    async def receive_into(self, buffers: Sequence[memoryview]) -> None:
        inflow = accel.native.Inflow.filling(buffers)
        try:
            await self.feed(inflow)
        finally:
            inflow.close()

    async def receive_hashed(self, buffers: Sequence[memoryview]) -> list[int]:
        """As `receive_into`, and return the checksum of each buffer. None may be empty."""
        inflow = accel.native.Inflow.filling(buffers, checksums=True)
        try:
            await self.feed(inflow)
            return inflow.checksums()
        finally:
            inflow.close()


def for_rustls(ours: Credentials) -> tuple[bytes, bytes, list[tuple[bytes, int, int]] | None]:
    if ours.ca is None:
        return ours.chain, ours.key, None
    authorities = [
        (
            authority.public_bytes(Encoding.DER),
            max(0, int(authority.not_valid_before_utc.timestamp())),
            max(0, int(authority.not_valid_after_utc.timestamp())),
        )
        for authority in x509.load_pem_x509_certificates(ours.ca)
    ]
    return ours.chain, ours.key, authorities
