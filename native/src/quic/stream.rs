//! One stream, and the transfer between it and Python's buffers.

use std::sync::Arc;
use std::time::Instant;

use quinn_proto::{Connection, ReadError, StreamId, VarInt, WriteError};

use super::socket::MAX_DATAGRAM_BYTES;
use super::{Failure, Token};
use crate::net::inflow::Intake;
use crate::net::outflow::Outflow;

const ABORTED: VarInt = VarInt::from_u32(1);
/// A shorter piece is copied, so that a small send never waits for the peer.
const MIN_LOAN_BYTES: usize = 16 << 10;
/// quinn frees the connection's window by whole pieces.
const MAX_LOAN_BYTES: usize = 256 << 10;
/// The end of a send is copied too: a peer may delay its acknowledgement of the last packet.
const COPIED_END_BYTES: usize = MAX_DATAGRAM_BYTES;

pub enum Transfer {
    Send { outflow: Outflow, finish: bool },
    Receive(Arc<Intake>),
}

impl Transfer {
    fn loans(&self) -> usize {
        match self {
            Self::Send { outflow, .. } => outflow.loans(),
            Self::Receive(_) => 0,
        }
    }
}

enum Step {
    Done,
    Blocked,
    /// More could move at once.
    Paused,
}

pub struct Stream {
    pub token: Token,
    /// None once the early data is refused, because the id is then given out again.
    pub id: Option<StreamId>,
    pub transfer: Option<Transfer>,
    /// How `transfer` ended.
    pub outcome: Option<Result<(), Failure>>,
    /// Whether `advance` may get further.
    pub ready: bool,
    pub moved_at: Instant,
    pub received_any: bool,
    /// Bytes handed to quinn, until the peer has acknowledged the whole stream.
    pub queued: usize,
    /// The connection's count of sent bytes when this stream last queued some.
    pub queued_at_sent: u64,
    counted_loans: usize,
}

impl Stream {
    pub fn new(token: Token, id: StreamId) -> Self {
        Self {
            token,
            id: Some(id),
            transfer: None,
            outcome: None,
            ready: false,
            moved_at: Instant::now(),
            received_any: false,
            queued: 0,
            queued_at_sent: 0,
            counted_loans: 0,
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.transfer.is_some() && self.outcome.is_none()
    }

    /// How many pieces of the transfer's buffers quinn holds.
    pub fn loans(&self) -> usize {
        self.transfer.as_ref().map_or(0, Transfer::loans)
    }

    /// quinn drops a loan once it is acknowledged, and has no event for that.
    pub fn count_loans(&mut self, now: Instant) {
        let loans = self.loans();
        if loans < self.counted_loans {
            self.moved_at = now;
            self.ready |= loans == 0;
        }
        self.counted_loans = loans;
    }

    /// Moves the transfer on, receiving about `budget` bytes at most. Returns whether that left
    /// something to transmit.
    pub fn advance(
        &mut self,
        connection: &mut Connection,
        lost: Option<&Failure>,
        budget: usize,
    ) -> bool {
        self.ready = false;
        let (Some(transfer), None) = (&mut self.transfer, &self.outcome) else { return false };
        let Some(id) = self.id else {
            self.outcome = Some(Err(Failure::retryable("it refused our early data")));
            return false;
        };
        let (mut moved, mut transmit) = (0, true);
        let step = match transfer {
            Transfer::Receive(intake) => {
                let step = receive(connection, id, intake, budget, &mut moved, &mut transmit);
                self.received_any |= moved > 0;
                step
            }
            Transfer::Send { outflow, .. }
                if lost.is_some() && outflow.left() + outflow.loans() > 0 =>
            {
                Ok(Step::Blocked)
            }
            Transfer::Send { outflow, finish } => {
                let step = send(connection, id, outflow, *finish, &mut moved);
                self.queued += moved;
                self.counted_loans = outflow.loans();
                step
            }
        };
        if moved > 0 {
            self.moved_at = Instant::now();
        }
        match step {
            Ok(Step::Done) => self.outcome = Some(Ok(())),
            Ok(Step::Paused) => self.ready = true,
            Ok(Step::Blocked) => {
                let failure = lost.map(|lost| Failure {
                    retryable: lost.retryable && !self.received_any,
                    ..lost.clone()
                });
                self.outcome = failure.map(Err);
            }
            Err(failure) => self.outcome = Some(Err(failure)),
        }
        if self.outcome.is_some() && transfer.loans() > 0 {
            abort(connection, id);
        }
        transmit
    }
}

/// quinn reads large pieces in place, and keeps them until the peer has acknowledged them.
fn send(
    connection: &mut Connection,
    id: StreamId,
    transfer: &mut Outflow,
    is_last: bool,
    moved: &mut usize,
) -> Result<Step, Failure> {
    let mut stream = connection.send_stream(id);
    while let Some(piece) = transfer.next(MAX_LOAN_BYTES) {
        let lent = piece.len().min(transfer.left().saturating_sub(COPIED_END_BYTES));
        let written = if lent < MIN_LOAN_BYTES {
            stream.write(piece)
        } else {
            // SAFETY: `Stream::advance` and `Link::end` abort a stream before they give up a
            // transfer that has loans.
            let loan = unsafe { transfer.lend(&piece[..lent]) };
            stream.write_chunks(&mut [loan]).map(|written| written.bytes)
        };
        match written {
            Ok(bytes) => {
                transfer.skip(bytes);
                *moved += bytes;
            }
            Err(WriteError::Blocked) => return Ok(Step::Blocked),
            Err(_) => return Err(Failure::new("it stopped reading the stream")),
        }
    }
    if is_last {
        finish(connection, id);
    }
    Ok(if transfer.loans() > 0 { Step::Blocked } else { Step::Done })
}

fn receive(
    connection: &mut Connection,
    id: StreamId,
    intake: &Intake,
    budget: usize,
    moved: &mut usize,
    transmit: &mut bool,
) -> Result<Step, Failure> {
    let ended = || Failure::new("it ended the stream too soon");
    let mut stream = connection.recv_stream(id);
    let mut chunks = stream.read(true).map_err(|_| ended())?;
    let mut feeder = intake.feeder();
    let step = loop {
        let wanted @ 1.. = feeder.wanted() else { break Ok(Step::Done) };
        if *moved >= budget {
            break Ok(Step::Paused);
        }
        match chunks.next(wanted) {
            Ok(Some(chunk)) => {
                feeder.feed(&chunk.bytes);
                *moved += chunk.bytes.len();
            }
            Ok(None) => break Err(ended()),
            Err(ReadError::Blocked) => break Ok(Step::Blocked),
            Err(ReadError::Reset(_)) => break Err(Failure::new("it aborted the stream")),
        }
    };
    *transmit = chunks.finalize().should_transmit();
    step
}

/// Ends our direction. quinn frees a stream that the peer has stopped only when it is reset.
pub fn finish(connection: &mut Connection, id: StreamId) {
    let mut stream = connection.send_stream(id);
    if let Err(quinn_proto::FinishError::Stopped(code)) = stream.finish() {
        let _ = stream.reset(code);
    }
}

/// Takes the end mark of a stream that we have closed, and stops a peer that sends more than that.
pub fn take_end_mark(connection: &mut Connection, id: StreamId) {
    let mut stream = connection.recv_stream(id);
    let surplus = stream.read(true).is_ok_and(|mut chunks| matches!(chunks.next(1), Ok(Some(_))));
    if surplus {
        let _ = stream.stop(ABORTED);
    }
}

/// After this quinn reads none of the stream's loans.
pub fn abort(connection: &mut Connection, id: StreamId) {
    let _ = connection.send_stream(id).reset(ABORTED);
    let _ = connection.recv_stream(id).stop(ABORTED);
}
