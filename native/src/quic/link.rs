//! One connection and its streams.

use std::sync::Arc;
use std::time::{Duration, Instant};

use quinn_proto::crypto::rustls::HandshakeData;
use quinn_proto::{
    Connection, ConnectionError, ConnectionHandle, Dir, Event, StreamEvent, StreamId, Transmit,
    VarInt,
};

use super::census::Seat;
use super::mailbox::{Accepted, Mailbox};
use super::socket::BATCH_BYTES;
use super::stream::{self, Stream, Transfer};
use super::{Failure, Token};
use crate::net::trust::PeerCheck;

/// A stream with more than this queued may wait a while for the others on its connection.
const LONG_QUEUE_BYTES: usize = 64 << 10;
/// Datagrams of this size carry data, not only acknowledgements.
const DATA_DATAGRAM_BYTES: usize = 1200;
/// How much of one stream the driver copies under the lock at a time.
const RECEIVE_STEP_BYTES: usize = 256 << 10;

pub struct Link {
    pub token: Token,
    pub handle: ConnectionHandle,
    pub connection: Connection,
    pub check: Arc<PeerCheck>,
    pub streams: Vec<Stream>,
    pub established: bool,
    pub lost: Option<Failure>,
    /// Whether it closes as soon as nothing is under way.
    pub retired: bool,
    /// Whether it is in the node's list of links with work to do.
    pub scheduled: bool,
    pub handshake_deadline: Option<Instant>,
    /// Set while its peer is a stranger: when it is closed.
    pub stranger_deadline: Option<Instant>,
    /// None if we dialled.
    pub seat: Option<Arc<Seat>>,
    pub heard_at: Instant,
    /// When the first stream since `heard_at` was opened.
    pub asked_at: Option<Instant>,
    sent_data_at: Instant,
    sent_bytes: u64,
}

impl Link {
    pub fn new(
        token: Token,
        handle: ConnectionHandle,
        connection: Connection,
        check: Arc<PeerCheck>,
        now: Instant,
    ) -> Self {
        Self {
            token,
            handle,
            connection,
            check,
            streams: Vec::new(),
            established: false,
            lost: None,
            retired: false,
            scheduled: false,
            handshake_deadline: None,
            stranger_deadline: None,
            seat: None,
            heard_at: now,
            asked_at: None,
            sent_data_at: now,
            sent_bytes: 0,
        }
    }

    pub fn alpn(&self) -> Option<String> {
        let data = self.connection.crypto_session().handshake_data()?;
        String::from_utf8(data.downcast::<HandshakeData>().ok()?.protocol?).ok()
    }

    pub fn stream(&mut self, token: Token) -> Option<&mut Stream> {
        self.streams.iter_mut().find(|stream| stream.token == token)
    }

    /// Whether it may carry new streams, now or after its handshake.
    pub fn is_usable(&self) -> bool {
        self.lost.is_none() && !self.retired && !self.check.expired()
    }

    /// Opens a stream, or returns false until the handshake and the peer's stream limit allow one.
    pub fn open(&mut self, early: bool, token: Token) -> Result<bool, Failure> {
        if let Some(failure) = &self.lost {
            return Err(failure.clone());
        }
        if !self.is_usable() {
            return Err(Failure::retryable("the connection is out of use"));
        }
        if !(self.established || early && self.connection.has_0rtt()) {
            return Ok(false);
        }
        let Some(id) = self.connection.streams().open(Dir::Bi) else { return Ok(false) };
        self.asked_at.get_or_insert_with(Instant::now);
        self.streams.push(Stream::new(token, id));
        Ok(true)
    }

    /// Moves a stream's transfer on by one step. Returns whether the driver has work to do.
    pub fn advance(&mut self, index: usize, budget: usize) -> bool {
        let stream = &mut self.streams[index];
        let queued = stream.queued;
        let transmit = stream.advance(&mut self.connection, self.lost.as_ref(), budget);
        if stream.queued > queued {
            stream.queued_at_sent = self.sent_bytes;
        }
        transmit || stream.ready
    }

    /// Forgets a stream, and returns the transfer that it may still have had.
    pub fn end(&mut self, token: Token, abort: bool) -> Option<Transfer> {
        let index = self.streams.iter().position(|stream| stream.token == token)?;
        let stream = self.streams.swap_remove(index);
        match stream.id {
            Some(id) if abort || stream.loans() > 0 => stream::abort(&mut self.connection, id),
            Some(id) => {
                stream::finish(&mut self.connection, id);
                stream::take_end_mark(&mut self.connection, id);
            }
            None => {}
        }
        stream.transfer
    }

    /// How long none of a stream's bytes have moved.
    ///
    /// quinn does not say how much of one stream is acknowledged. So a stream with a long queue
    /// counts as moving while the connection does, until a whole `window` has gone out after it.
    pub fn stalled_for(&self, token: Token, window: u64) -> Duration {
        let Some(stream) = self.streams.iter().find(|stream| stream.token == token) else {
            return Duration::MAX;
        };
        let mut moved_at = stream.moved_at;
        if stream.queued > LONG_QUEUE_BYTES && self.sent_bytes - stream.queued_at_sent < window {
            moved_at = moved_at.max(self.heard_at.min(self.sent_data_at));
        }
        moved_at.elapsed()
    }

    /// Handles quinn's events and moves the transfers on. Returns whether more could move at once.
    pub fn service(&mut self, now: Instant, mailbox: &mut Mailbox) -> bool {
        while let Some(event) = self.connection.poll() {
            match event {
                Event::Connected => self.connected(mailbox),
                Event::ConnectionLost { reason } => self.lose(self.explain(&reason), mailbox),
                Event::Stream(event) => self.stream_event(event, mailbox),
                _ => {}
            }
        }
        for index in 0..self.streams.len() {
            self.streams[index].count_loans(now);
            if self.streams[index].ready {
                self.advance(index, RECEIVE_STEP_BYTES);
                if self.streams[index].outcome.is_some() {
                    mailbox.wake(self.streams[index].token);
                }
            }
        }
        let unused = self.streams.is_empty() && self.connection.streams().send_streams() == 0;
        let awaited = self.connection.side().is_server() && !self.established;
        if self.retired && unused && !awaited {
            self.close(now, Failure::retryable("the connection was closed"), mailbox);
        }
        self.streams.iter().any(|stream| stream.ready)
    }

    pub fn poll_transmit(
        &mut self,
        now: Instant,
        max_segments: usize,
        bytes: &mut Vec<u8>,
    ) -> Option<Transmit> {
        let fitting = BATCH_BYTES / usize::from(self.connection.current_mtu());
        let transmit = self.connection.poll_transmit(now, fitting.min(max_segments), bytes)?;
        self.sent_bytes += transmit.size as u64;
        if transmit.size >= DATA_DATAGRAM_BYTES {
            self.sent_data_at = now;
        }
        Some(transmit)
    }

    pub fn next_timeout(&mut self) -> Option<Instant> {
        let stranger = self.stranger_deadline.filter(|_| self.lost.is_none());
        self.connection
            .poll_timeout()
            .into_iter()
            .chain(self.handshake_deadline)
            .chain(stranger)
            .min()
    }

    pub fn close(&mut self, now: Instant, failure: Failure, mailbox: &mut Mailbox) {
        if self.lost.is_none() {
            self.connection.close(now, VarInt::from_u32(0), Default::default());
            self.lose(failure, mailbox);
        }
    }

    fn lose(&mut self, failure: Failure, mailbox: &mut Mailbox) {
        if self.connection.side().is_server() && !self.established && !failure.retryable {
            mailbox.report(self.connection.remote_address(), &failure.reason);
        }
        self.lost.get_or_insert(failure);
        self.seat.iter().for_each(|seat| seat.close());
        self.handshake_deadline = None;
        self.streams.iter_mut().for_each(|stream| stream.ready = stream.is_waiting());
        mailbox.wake(self.token);
    }

    fn explain(&self, reason: &ConnectionError) -> Failure {
        use ConnectionError::*;
        match reason {
            ApplicationClosed(_) => Failure::retryable("it closed the connection"),
            ConnectionClosed(close) if u64::from(close.error_code) == 0 => {
                Failure::retryable("it closed the connection")
            }
            Reset => Failure::retryable("it no longer knows the connection"),
            TimedOut if self.established => Failure::retryable("the connection was idle"),
            other => Failure::new(other.to_string()),
        }
    }

    fn connected(&mut self, mailbox: &mut Mailbox) {
        self.established = true;
        self.handshake_deadline = None;
        if self.connection.side().is_client() && !self.connection.accepted_0rtt() {
            for stream in &mut self.streams {
                (stream.id, stream.ready) = (None, stream.is_waiting());
            }
        }
        mailbox.wake(self.token);
    }

    fn stream_event(&mut self, event: StreamEvent, mailbox: &mut Mailbox) {
        match event {
            StreamEvent::Opened { .. } => self.accept_streams(mailbox),
            StreamEvent::Available { .. } => mailbox.wake(self.token),
            StreamEvent::Readable { id } => {
                if !self.nudge(id) {
                    stream::take_end_mark(&mut self.connection, id);
                }
            }
            StreamEvent::Writable { id } => {
                self.nudge(id);
            }
            StreamEvent::Stopped { id, error_code } => {
                self.nudge(id);
                let _ = self.connection.send_stream(id).reset(error_code);
            }
            StreamEvent::Finished { id } => {
                if let Some(stream) = self.streams.iter_mut().find(|it| it.id == Some(id)) {
                    if stream.queued > LONG_QUEUE_BYTES {
                        stream.moved_at = self.heard_at;
                    }
                    stream.queued = 0;
                }
            }
        }
    }

    /// Returns whether Python still has the stream.
    fn nudge(&mut self, id: StreamId) -> bool {
        let stream = self.streams.iter_mut().find(|stream| stream.id == Some(id));
        stream.map(|stream| stream.ready = stream.is_waiting()).is_some()
    }

    fn accept_streams(&mut self, mailbox: &mut Mailbox) {
        while let Some(id) = self.connection.streams().accept(Dir::Bi) {
            // A peer that aborts its streams frees their places sooner than Python gives them up.
            let crowded =
                self.streams.len() as u64 >= 2 * self.connection.max_concurrent_streams(Dir::Bi);
            let expired = self.check.expired();
            self.retired |= expired;
            if expired && self.streams.is_empty() {
                let failure = Failure::new("its certificate has expired");
                return self.close(Instant::now(), failure, mailbox);
            }
            if expired || crowded {
                stream::abort(&mut self.connection, id);
                continue;
            }
            let token = mailbox.new_token();
            self.streams.push(Stream::new(token, id));
            mailbox.offer(Accepted {
                link: self.token,
                stream: token,
                alpn: self.alpn().unwrap_or_default(),
                remote: self.connection.remote_address(),
                early: !self.established,
            });
        }
    }
}
