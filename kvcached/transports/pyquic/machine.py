"""aioquic's connection, with what it lacks. Every use of its private names is in this file.

- A server verifies its clients, and a ticket remembers how long its peer is trusted.
- Flow-control credit follows what was read, not what arrived, so buffers are bounded.
- Datagrams grow to the path's MTU, which decides the speed: the cost is per packet.
- Short bursts replace the pacer, whose microsecond timers an event loop cannot keep.
- Stateless resets are understood, and refused early data is sent again at once.
"""

import hmac
from collections.abc import Hashable
from functools import partial
from typing import Any

import aioquic
from aioquic import tls
from aioquic.quic.connection import QuicConnection, QuicConnectionState
from aioquic.quic.packet import QuicFrameType, QuicPacketType, QuicTransportParameters
from aioquic.quic.packet_builder import QuicDeliveryState, QuicPacketBuilder
from aioquic.quic.recovery import QuicPacketPacer, QuicPacketSpace
from aioquic.quic.stream import QuicStream

from kvcached.errors import StartupError
from kvcached.transports.engine import ALPN
from kvcached.transports.pyquic.identity import Identity, Ticket

TESTED_VERSION = "1.9.3"
SAFE_DATAGRAM_BYTES = 1200
# aioquic writes a stream frame's length in 14 bits.
_MAX_DATAGRAM_BYTES = 16 << 10
_ETHERNET_DATAGRAM_BYTES = 1452
_PROBE_ATTEMPTS = 3
_BURST_BYTES = 64_000
_AEAD_TAG_BYTES = 16


def check_hooks() -> None:
    """Refuse to run on an aioquic in which the overrides below might be skipped in silence."""
    hooks = (
        (tls.Context(is_client=False), "_request_client_certificate"),
        (tls.Context(is_client=True), "_supported_groups"),
        (tls.Context, "_server_expect_finished"),
        (tls.Context, "_client_handle_certificate_verify"),
        (QuicConnection, "_initialize"),
        (QuicConnection, "_update_traffic_key"),
        (QuicConnection, "_apply_transport_parameters"),
        (QuicConnection, "_replenish_connection_ids"),
        (QuicConnection, "_write_stream_limits"),
        (QuicConnection, "_flush_builder"),
    )
    for owner, name in hooks:
        if not hasattr(owner, name):
            raise StartupError(
                f"aioquic {aioquic.__version__} lacks {name}, which peer connections need: "
                f"install aioquic=={TESTED_VERSION}"
            )


def reset_token(key: bytes, connection_id: bytes) -> bytes:
    return hmac.digest(key, connection_id, "sha256")[:16]


class _Bursts(QuicPacketPacer):
    """Ends `datagrams_to_send` after `packets`, so that the peer works while we build more."""

    packets = 0

    def next_send_time(self, now: float) -> Any:
        return None if self.packets > 0 else now

    def update_after_send(self, now: float) -> None:
        self.packets -= 1

    def update_rate(self, congestion_window: int, smoothed_rtt: float) -> None:
        pass


class Machine(QuicConnection):
    def __init__(
        self,
        identity: Identity,
        *,
        peer: Hashable = None,
        first_id: bytes | None = None,
        retry_id: bytes | None = None,
    ) -> None:
        """A client of `peer`, or the server of whoever sent a first packet to `first_id`.

        `retry_id` is the id that a Retry told it to use instead.
        """
        configuration = identity.configuration(is_client=first_id is None)
        self._identity = identity
        self._peer = peer
        self._ticket = identity.take_ticket(peer) if configuration.is_client else None
        self._verified_until = 0.0
        if self._ticket is not None:
            configuration.session_ticket = self._ticket.session
        super().__init__(
            configuration=configuration,
            original_destination_connection_id=first_id,
            retry_source_connection_id=retry_id,
            session_ticket_fetcher=None if configuration.is_client else self._redeem,
            session_ticket_handler=self._keep,
        )
        streams = 0 if self._is_client else identity.settings.limits.streams_per_connection
        self._local_max_streams_bidi.value = self._local_max_streams_bidi.sent = streams
        self._local_max_streams_uni.value = self._local_max_streams_uni.sent = 0
        self._local_max_data_window = 0
        if not self._is_client:
            token = reset_token(identity.settings.reset_key, self.host_cid)
            self._host_cids[0].stateless_reset_token = token
        self._loss._pacer = self._bursts = _Bursts(max_datagram_size=SAFE_DATAGRAM_BYTES)
        self._peer_datagram_bytes = _MAX_DATAGRAM_BYTES
        self._probe_sizes: list[int] = []
        self._probes_due: list[tuple[int, int]] = []

    @property
    def trusted_until(self) -> float:
        """A Unix time, and 0 for as long as the peer has proved nothing."""
        if self.tls.session_resumed and self._ticket is not None:
            return self._ticket.trusted_until
        return self._verified_until

    @property
    def can_send_early(self) -> bool:
        return self._cryptos[tls.Epoch.ZERO_RTT].send.is_valid()

    @property
    def has_started(self) -> bool:
        return self._state is not QuicConnectionState.FIRSTFLIGHT

    @property
    def has_streams(self) -> bool:
        return bool(self._streams)

    @property
    def close_reason(self) -> str | None:
        event = self._close_event
        if event is None:
            return None
        return f"connection closed ({event.error_code:#x} {event.reason_phrase[:200]!r})"

    def is_reset(self, datagram: bytes) -> bool:
        token = self._peer_cid.stateless_reset_token
        return bool(token) and hmac.compare_digest(datagram[-16:], token)

    def burst(self, now: float) -> tuple[list[bytes], bool]:
        """The next datagrams, and whether there may be more."""
        if self._loss._pto_count > 1 and self._max_datagram_size > SAFE_DATAGRAM_BYTES:
            # The path may have narrowed.
            self._resize(SAFE_DATAGRAM_BYTES)
            self._probes_due = [(size, _PROBE_ATTEMPTS) for size in self._probe_sizes]
        self._bursts.packets = _BURST_BYTES // self._max_datagram_size
        datagrams = self.datagrams_to_send(now)
        # Probes of other paths are left out: these connections never migrate.
        address = self.get_peer_address()
        return [data for data, to in datagrams if to == address], self._bursts.packets <= 0

    def discover_mtu(self, route_datagram_bytes: int) -> None:
        largest = min(route_datagram_bytes, self._peer_datagram_bytes, _MAX_DATAGRAM_BYTES)
        self._probe_sizes = sorted({largest, min(largest, _ETHERNET_DATAGRAM_BYTES)}, reverse=True)
        self._probes_due = [(size, _PROBE_ATTEMPTS) for size in self._probe_sizes]

    def probes(self, now: float) -> list[bytes]:
        """Padded pings. The largest that is acknowledged sets the datagram size."""
        if not self._probes_due or self._loss._pto_count or self.is_closing():
            return []
        if not self._network_paths[0].is_validated:
            return []
        due, self._probes_due = self._probes_due, []
        return [
            self._probe(size, left, now) for size, left in due if size > self._max_datagram_size
        ]

    def resend_early_data(self, now: float) -> None:
        space = self._spaces[tls.Epoch.ONE_RTT]
        sent = space.sent_packets.values()
        early = [packet for packet in sent if packet.packet_type is QuicPacketType.ZERO_RTT]
        self._loss._on_packets_lost(congestion_event=False, now=now, packets=early, space=space)

    def unacknowledged(self, stream_id: int) -> int:
        stream = self._streams.get(stream_id)
        return 0 if stream is None else len(stream.sender._buffer)

    def grant_stream(self, stream_id: int, bytes_read: int) -> bool:
        """Let the peer send a window beyond what was read. True if it must be told."""
        stream, window = self._streams.get(stream_id), self._configuration.max_stream_data
        if stream is None or bytes_read + window - stream.max_stream_data_local < window // 4:
            return False
        stream.max_stream_data_local = bytes_read + window
        return True

    def grant_connection(self, bytes_unread: int) -> None:
        window = self._configuration.max_data
        limit = self._local_max_data_consumed - bytes_unread + window
        if limit - self._local_max_data.value >= window // 16:
            self._local_max_data.value = limit

    def _probe(self, size: int, attempts: int, now: float) -> bytes:
        assert self._version is not None
        builder = QuicPacketBuilder(
            host_cid=self.host_cid,
            is_client=self._is_client,
            max_datagram_size=size,
            packet_number=self._packet_number,
            peer_cid=self._peer_cid.cid,
            version=self._version,
        )
        builder.start_packet(QuicPacketType.ONE_RTT, self._cryptos[tls.Epoch.ONE_RTT])
        handler = partial(self._on_probe, size, attempts)
        buffer = builder.start_frame(QuicFrameType.PING, handler=handler)
        buffer.push_bytes(bytes(size - buffer.tell() - _AEAD_TAG_BYTES))
        # Its loss says nothing about congestion.
        assert builder._packet is not None
        builder._packet.in_flight = False
        return self._flush_builder(builder, self._network_paths[0], self._peer_cid.cid, now)[0][0]

    def _on_probe(self, size: int, attempts: int, delivery: QuicDeliveryState) -> None:
        if delivery is QuicDeliveryState.ACKED:
            self._resize(max(size, self._max_datagram_size))
        elif attempts > 1:
            self._probes_due.append((size, attempts - 1))

    def _resize(self, size: int) -> None:
        control: Any = self._loss._cc
        self._max_datagram_size = control._max_datagram_size = size
        control.congestion_window = max(control.congestion_window, 10 * size)

    def _redeem(self, label: bytes) -> tls.SessionTicket | None:
        if self.tls.alpn_negotiated == ALPN:
            self._ticket = self._identity.take_ticket(label)
        return self._ticket.session if self._ticket else None

    def _keep(self, session: tls.SessionTicket) -> None:
        if self.tls.alpn_negotiated == ALPN:
            key = self._peer if self._is_client else session.ticket
            self._identity.keep_ticket(key, Ticket(session, self.trusted_until))

    def _verify(self) -> None:
        chain = self.tls.peer_certificates
        self._verified_until = self._identity.verify(chain, of_server=self._is_client)

    def _initialize(self, peer_cid: bytes) -> None:
        super()._initialize(peer_cid)
        context: Any = self.tls
        check_signature = context._client_handle_certificate_verify
        expect_finished = context._server_expect_finished

        def verify_server(message: object) -> None:
            check_signature(message)
            self._verify()

        def verify_client() -> None:
            if not context.session_resumed:
                self._verify()
            expect_finished()

        context._client_handle_certificate_verify = verify_server
        context._server_expect_finished = verify_client
        context._request_client_certificate = self._identity.verifies
        if self._is_client:
            # Key shares go out for two groups. Offered a third, rustls would ask for that one, at
            # the cost of a round trip and of the early data.
            del context._supported_groups[2:]

    def _update_traffic_key(
        self,
        direction: tls.Direction,
        epoch: tls.Epoch,
        cipher_suite: tls.CipherSuite,
        secret: bytes,
    ) -> None:
        # This runs between a ticket's acceptance and the wait for a certificate, which a resuming
        # client does not send.
        if self.tls.session_resumed:
            self.tls._request_client_certificate = False
        super()._update_traffic_key(direction, epoch, cipher_suite, secret)

    def _apply_transport_parameters(
        self,
        quic_transport_parameters: QuicTransportParameters,
        *,
        from_session_ticket: bool = False,
    ) -> None:
        parameters = quic_transport_parameters
        super()._apply_transport_parameters(parameters, from_session_ticket=from_session_ticket)
        self._peer_datagram_bytes = parameters.max_udp_payload_size or _MAX_DATAGRAM_BYTES

    def _replenish_connection_ids(self) -> None:
        """Spare ids serve only migration."""

    def _write_stream_limits(
        self, builder: QuicPacketBuilder, space: QuicPacketSpace, stream: QuicStream
    ) -> None:
        if stream.max_stream_data_local_sent != stream.max_stream_data_local:
            stream.max_stream_data_local_window = 0
            super()._write_stream_limits(builder, space, stream)
