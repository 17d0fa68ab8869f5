//! One TLS connection on a socket that does not block, and the jobs that it can do.

use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::sync::Arc;

use rustls::Connection;

use crate::net::inflow::Intake;
use crate::net::outflow::Outflow;

/// What one system call moves at most. It stays in the second-level cache.
const CHUNK_BYTES: usize = 128 << 10;

pub enum Job {
    Handshake,
    /// Wait for a byte, and leave it unread.
    Peek,
    Send(Outflow),
    Receive(Arc<Intake>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Step {
    Done,
    NeedsInput,
    NeedsRoom,
    /// More could move at once.
    Paused,
}

pub struct Session {
    pub tls: Connection,
    /// Bytes to and from the socket, ever.
    pub moved: usize,
    /// rustls would read the socket 4 KiB at a time.
    input: Vec<u8>,
    unread: Range<usize>,
}

impl Session {
    pub fn new(mut tls: Connection) -> Self {
        tls.set_buffer_limit(None);
        Self { tls, moved: 0, input: Vec::new(), unread: 0..0 }
    }

    /// Moves `job` on, by about `budget` bytes at most.
    pub fn step(&mut self, job: &mut Job, socket: &TcpStream, budget: usize) -> io::Result<Step> {
        match job {
            Job::Handshake => self.handshake(socket, budget),
            Job::Peek => self.peek(socket, budget),
            Job::Send(outflow) => self.send(socket, outflow, budget),
            Job::Receive(intake) => self.receive(socket, intake, budget),
        }
    }

    fn handshake(&mut self, socket: &TcpStream, budget: usize) -> io::Result<Step> {
        loop {
            if !self.flush(socket)? {
                return Ok(Step::NeedsRoom);
            }
            if !self.tls.is_handshaking() {
                return Ok(Step::Done);
            }
            if !self.decrypt(socket, budget)? {
                return Ok(Step::NeedsInput);
            }
        }
    }

    fn peek(&mut self, socket: &TcpStream, budget: usize) -> io::Result<Step> {
        let end = self.moved + budget;
        while self.tls.wants_read() {
            if self.moved > end {
                return Ok(Step::Paused);
            }
            if !self.decrypt(socket, budget)? {
                return Ok(Step::NeedsInput);
            }
        }
        if self.tls.reader().fill_buf()?.is_empty() { Err(closed()) } else { Ok(Step::Done) }
    }

    fn send(&mut self, socket: &TcpStream, flow: &mut Outflow, budget: usize) -> io::Result<Step> {
        let end = self.moved + budget;
        while self.flush(socket)? {
            if flow.left() == 0 {
                return Ok(Step::Done);
            }
            if self.moved >= end {
                return Ok(Step::Paused);
            }
            let mut room = CHUNK_BYTES;
            while let Some(piece) = flow.next(room) {
                let length = piece.len();
                self.tls.writer().write_all(piece)?;
                flow.skip(length);
                room -= length;
            }
        }
        Ok(Step::NeedsRoom)
    }

    fn receive(&mut self, socket: &TcpStream, intake: &Intake, budget: usize) -> io::Result<Step> {
        let (mut feeder, end) = (intake.feeder(), self.moved + budget);
        while let wanted @ 1.. = feeder.wanted() {
            if self.tls.wants_read() {
                if self.moved >= end && self.unread.is_empty() {
                    return Ok(Step::Paused);
                }
                if !self.decrypt(socket, budget)? {
                    return Ok(Step::NeedsInput);
                }
                continue;
            }
            let mut reader = self.tls.reader();
            let plain = reader.fill_buf()?;
            let length = plain.len().min(wanted);
            if length == 0 {
                return Err(closed());
            }
            feeder.feed(&plain[..length]);
            reader.consume(length);
        }
        Ok(Step::Done)
    }

    /// Gives rustls more input. False if there is none.
    fn decrypt(&mut self, mut socket: &TcpStream, budget: usize) -> io::Result<bool> {
        if self.unread.is_empty() {
            let most = budget.min(CHUNK_BYTES);
            self.input.resize(self.input.len().max(most), 0);
            match socket.read(&mut self.input[..most]) {
                Ok(0) => return Err(closed()),
                Ok(count) => (self.unread, self.moved) = (0..count, self.moved + count),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        match self.tls.read_tls(&mut &self.input[self.unread.clone()])? {
            0 => return Err(closed()),
            count => self.unread.start += count,
        }
        if let Err(error) = self.tls.process_new_packets() {
            // The alert tells the peer what was wrong.
            let _ = self.flush(socket);
            return Err(io::Error::other(error));
        }
        Ok(true)
    }

    /// False if the socket is full.
    fn flush(&mut self, mut socket: &TcpStream) -> io::Result<bool> {
        while self.tls.wants_write() {
            match self.tls.write_tls(&mut socket) {
                Ok(count) => self.moved += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }
}

fn closed() -> io::Error {
    io::Error::new(ErrorKind::ConnectionReset, "closed the connection")
}
