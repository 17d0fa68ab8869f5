//! The connection that Python sees. No method waits for the network; `_native.pyi` has the contract.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use pyo3::exceptions::{PyConnectionError, PyValueError};
use pyo3::prelude::*;

use super::context::TlsContext;
use super::session::{Job, Session, Step};
use super::workers::TlsWorkers;
use crate::net::inflow::Inflow;
use crate::net::lock;
use crate::net::outflow::Outflow;
use crate::net::trust::PeerCheck;

/// What the event loop's thread moves in one call: about as much as waking a worker would cost.
const INLINE_BYTES: usize = 16 << 10;
/// What a worker moves before its other connections get a turn.
const TURN_BYTES: usize = 512 << 10;

static LAST_TOKEN: AtomicU64 = AtomicU64::new(0);

struct Progress {
    moved_at: Instant,
    outcome: Option<io::Result<()>>,
}

struct Duty {
    session: Session,
    /// It may hold exports, so only Python's threads take it out.
    job: Option<Job>,
}

impl Duty {
    fn step(&mut self, socket: &TcpStream, budget: usize) -> io::Result<Step> {
        let Some(job) = &mut self.job else { return Ok(Step::Done) };
        // A bug that one peer triggers costs its connection, and not the daemon.
        catch_unwind(AssertUnwindSafe(|| self.session.step(job, socket, budget)))
            .unwrap_or_else(|_| Err(io::Error::other("the TLS engine failed")))
    }
}

/// What Python's thread and a worker both reach.
pub struct Line {
    pub token: u64,
    pub socket: TcpStream,
    duty: Mutex<Duty>,
    /// Keeps a busy worker from taking `duty` again while `close` waits for it.
    is_closing: AtomicBool,
    /// Under a lock of its own, so that Python never waits for a turn to end.
    progress: Mutex<Progress>,
}

impl Line {
    /// One turn on a worker. A job that has failed is `Done` too.
    pub fn work(&self) -> Step {
        if self.is_closing.load(Ordering::Relaxed) {
            return Step::Done;
        }
        let mut duty = lock(&self.duty);
        let before = duty.session.moved;
        let step = duty.step(&self.socket, TURN_BYTES);
        let has_moved = duty.session.moved > before;
        drop(duty);
        let mut progress = lock(&self.progress);
        if has_moved {
            progress.moved_at = Instant::now();
        }
        match step {
            Ok(Step::Done) | Err(_) => progress.outcome = Some(step.map(drop)),
            Ok(unfinished) => return unfinished,
        }
        Step::Done
    }

    /// After this no worker touches the job's buffers.
    fn end_job(&self) {
        // The exports are given up after the lock.
        let _job = lock(&self.duty).job.take();
    }
}

#[pyclass(frozen, module = "kvcached._native")]
pub struct TlsConnection {
    /// None after `close`.
    line: Mutex<Option<Arc<Line>>>,
    check: Arc<PeerCheck>,
}

#[pymethods]
impl TlsConnection {
    #[new]
    #[pyo3(signature = (descriptor, context, *, serving))]
    fn new(descriptor: RawFd, context: &TlsContext, serving: bool) -> PyResult<Self> {
        if descriptor < 0 {
            return Err(PyValueError::new_err("the socket is closed"));
        }
        // SAFETY: the caller holds the socket open, and only a duplicate outlives this call.
        let socket = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?.into();
        let (tls, check) = context.connection(serving).map_err(io::Error::other)?;
        let line = Line {
            token: LAST_TOKEN.fetch_add(1, Ordering::Relaxed),
            socket,
            duty: Mutex::new(Duty { session: Session::new(tls), job: None }),
            is_closing: false.into(),
            progress: Mutex::new(Progress { moved_at: Instant::now(), outcome: None }),
        };
        Ok(Self { line: Mutex::new(Some(Arc::new(line))), check })
    }

    fn fileno(&self) -> RawFd {
        self.line().map_or(-1, |line| line.socket.as_raw_fd())
    }

    fn has_alpn(&self) -> PyResult<bool> {
        Ok(lock(&self.line()?.duty).session.tls.alpn_protocol().is_some())
    }

    fn valid_until(&self) -> u64 {
        self.check.valid_until()
    }

    fn start_handshake(&self) -> PyResult<()> {
        self.start(Job::Handshake)
    }

    fn start_peek(&self) -> PyResult<()> {
        self.start(Job::Peek)
    }

    fn start_send(&self, buffers: Vec<Bound<'_, PyAny>>) -> PyResult<bool> {
        let outflow = Outflow::new(&buffers)?;
        let is_long = outflow.left() > INLINE_BYTES;
        self.start(Job::Send(outflow)).map(|()| is_long)
    }

    fn start_receive(&self, inflow: &Inflow) -> PyResult<bool> {
        self.start(Job::Receive(inflow.intake.clone())).map(|()| inflow.intake.is_bulk)
    }

    fn step(&self) -> PyResult<u8> {
        let line = self.line()?;
        let step = lock(&line.duty).step(&line.socket, INLINE_BYTES);
        if matches!(step, Ok(Step::Done) | Err(_)) {
            line.end_job();
        }
        Ok(step? as u8)
    }

    fn hand_over(&self, workers: &TlsWorkers) -> PyResult<u64> {
        let line = self.line()?;
        *lock(&line.progress) = Progress { moved_at: Instant::now(), outcome: None };
        workers.hand_over(line.clone()).map(|()| line.token)
    }

    fn finished(&self) -> PyResult<bool> {
        let line = self.line()?;
        let Some(outcome) = lock(&line.progress).outcome.take() else { return Ok(false) };
        line.end_job();
        Ok(outcome.map(|()| true)?)
    }

    fn stalled_seconds(&self) -> PyResult<f64> {
        Ok(lock(&self.line()?.progress).moved_at.elapsed().as_secs_f64())
    }

    fn close(&self) {
        let line = lock(&self.line).take();
        if let Some(line) = line {
            line.is_closing.store(true, Ordering::Relaxed);
            // Reads end first. One after the shutdown would empty the socket without opening its
            // window, and a blocked sender would then get no reset.
            line.end_job();
            // This also wakes a worker that waits for the socket, which then lets go of it.
            let _ = line.socket.shutdown(Shutdown::Both);
        }
    }
}

impl TlsConnection {
    fn line(&self) -> PyResult<Arc<Line>> {
        lock(&self.line).clone().ok_or_else(|| PyConnectionError::new_err("it was closed"))
    }

    fn start(&self, job: Job) -> PyResult<()> {
        let line = self.line()?;
        let _abandoned = lock(&line.duty).job.replace(job);
        Ok(())
    }
}

impl Drop for TlsConnection {
    fn drop(&mut self) {
        self.close();
    }
}
