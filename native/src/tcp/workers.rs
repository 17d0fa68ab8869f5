//! The threads that do long jobs. They never take the GIL.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::{io, iter, mem};

use pyo3::exceptions::PyConnectionError;
use pyo3::prelude::*;

use super::connection::Line;
use super::session::Step;
use crate::gil;
use crate::net::bell::Bell;
use crate::net::lock;

/// The tokens of the connections whose jobs have ended.
struct Ended {
    tokens: Mutex<Vec<u64>>,
    bell: Bell,
}

struct Worker {
    inbox: Mutex<Vec<Arc<Line>>>,
    bell: Bell,
    jobs: AtomicUsize,
    stopping: AtomicBool,
}

impl Worker {
    fn run(&self, ended: &Ended) {
        let mut lines: Vec<(Arc<Line>, Step)> = Vec::new();
        while !self.stopping.load(Ordering::Relaxed) {
            lines.extend(lock(&self.inbox).drain(..).map(|line| (line, Step::Paused)));
            lines.retain_mut(|(line, step)| {
                if *step == Step::Paused {
                    *step = line.work();
                }
                if *step == Step::Done {
                    self.jobs.fetch_sub(1, Ordering::Relaxed);
                    lock(&ended.tokens).push(line.token);
                    ended.bell.ring();
                }
                *step != Step::Done
            });
            self.wait(&mut lines);
        }
    }

    /// Sleeps until there is something to do, and marks the lines that can go on as `Paused`.
    fn wait(&self, lines: &mut [(Arc<Line>, Step)]) {
        let watch = |fd, events| libc::pollfd { fd, events, revents: 0 };
        let sockets = lines.iter().map(|(line, step)| {
            let events = if *step == Step::NeedsRoom { libc::POLLOUT } else { libc::POLLIN };
            watch(line.socket.as_raw_fd(), events)
        });
        let mut watched: Vec<_> =
            iter::once(watch(self.bell.fileno(), libc::POLLIN)).chain(sockets).collect();
        let timeout = if lines.iter().any(|(_, step)| *step == Step::Paused) { 0 } else { -1 };
        // SAFETY: the length is that of `watched`. An interrupted call is an early wake-up.
        unsafe { libc::poll(watched.as_mut_ptr(), watched.len() as _, timeout) };
        if watched[0].revents != 0 {
            self.bell.clear();
        }
        for ((_, step), socket) in lines.iter_mut().zip(&watched[1..]) {
            if socket.revents != 0 {
                *step = Step::Paused;
            }
        }
    }
}

#[pyclass(frozen, module = "kvcached._native")]
pub struct TlsWorkers {
    most: usize,
    ended: Arc<Ended>,
    /// None after `close`.
    started: Mutex<Option<Vec<Started>>>,
}

type Started = (Arc<Worker>, JoinHandle<()>);

#[pymethods]
impl TlsWorkers {
    #[new]
    fn new(threads: usize) -> PyResult<Self> {
        let ended = Arc::new(Ended { tokens: Mutex::default(), bell: Bell::new()? });
        Ok(Self { most: threads.max(1), ended, started: Mutex::new(Some(Vec::new())) })
    }

    fn fileno(&self) -> RawFd {
        self.ended.bell.fileno()
    }

    fn collect(&self) -> Vec<u64> {
        self.ended.bell.clear();
        mem::take(&mut lock(&self.ended.tokens))
    }

    fn close(&self, py: Python<'_>) {
        gil::released(py, || self.join());
    }
}

impl TlsWorkers {
    /// Gives the line's job to the least busy thread. One more starts if none is idle.
    pub fn hand_over(&self, line: Arc<Line>) -> PyResult<()> {
        let mut started = lock(&self.started);
        let stopped = || PyConnectionError::new_err("the transport has stopped");
        let started = started.as_mut().ok_or_else(stopped)?;
        let jobs = |(worker, _): &&Started| worker.jobs.load(Ordering::Relaxed);
        if started.len() < self.most && started.iter().all(|it| jobs(&it) > 0) {
            match self.start() {
                Ok(new) => started.push(new),
                Err(error) if started.is_empty() => return Err(error.into()),
                Err(_) => {}
            }
        }
        let (worker, _) = started.iter().min_by_key(jobs).expect("one has started");
        worker.jobs.fetch_add(1, Ordering::Relaxed);
        lock(&worker.inbox).push(line);
        worker.bell.ring();
        Ok(())
    }

    fn start(&self) -> io::Result<Started> {
        let worker = Arc::new(Worker {
            inbox: Mutex::default(),
            bell: Bell::new()?,
            jobs: 0.into(),
            stopping: false.into(),
        });
        let (running, ended) = (worker.clone(), self.ended.clone());
        let thread = thread::Builder::new().name("kvcached-tcp".into());
        Ok((worker, thread.spawn(move || running.run(&ended))?))
    }

    fn join(&self) {
        let started = lock(&self.started).take();
        for (worker, thread) in started.into_iter().flatten() {
            worker.stopping.store(true, Ordering::Relaxed);
            worker.bell.ring();
            let _ = thread.join();
        }
    }
}

impl Drop for TlsWorkers {
    fn drop(&mut self) {
        self.join();
    }
}
