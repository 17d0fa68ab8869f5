//! The class that Python sees. No method waits for the network; `_native.pyi` has the contract.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use super::driver::{Driver, Shared};
use super::link::Link;
use super::networks::Networks;
use super::node::Node;
use super::settings::{Limits, Settings};
use super::socket::Socket;
use super::stream::Transfer;
use super::tls::{Tickets, Tls};
use super::{Failure, Token};
use crate::gil;
use crate::net::identity::{Credentials, Identity};
use crate::net::inflow::Inflow;
use crate::net::outflow::Outflow;

/// What the event loop's thread copies in one call: about as much as waking the driver would cost.
const INLINE_BYTES: usize = 16 << 10;

/// A link, a stream, the ALPN, the peer's address and port, and whether it is early data.
type Arrival = (Token, Token, String, String, u16, bool);

#[pyclass(frozen, module = "kvcached._native")]
pub struct QuicEndpoint {
    shared: Arc<Shared>,
    driver: Mutex<Option<JoinHandle<()>>>,
}

#[pymethods]
impl QuicEndpoint {
    #[new]
    #[pyo3(signature = (
        descriptor, credentials, *, limits, alpns, early_alpn, server_name, stall_seconds,
        reset_key, serving, sibling
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are keyword arguments")]
    fn new(
        descriptor: RawFd,
        credentials: Credentials,
        limits: Limits,
        alpns: Vec<String>,
        early_alpn: String,
        server_name: String,
        stall_seconds: f64,
        reset_key: Vec<u8>,
        serving: bool,
        sibling: Option<&Self>,
    ) -> PyResult<Self> {
        if descriptor < 0 {
            return Err(PyValueError::new_err("the socket is closed"));
        }
        // SAFETY: the caller holds the socket open, and only a duplicate outlives this call.
        let descriptor = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?;
        let socket = Socket::new(descriptor.into())?;
        let tls = Tls::new(Identity::load(credentials, &alpns)?, sibling.map(Self::tickets));
        let stall = Duration::try_from_secs_f64(stall_seconds).unwrap_or(Duration::MAX);
        let settings =
            Settings { limits, alpns, early_alpn, server_name, stall, reset_key, serving };
        let census = sibling.map(|it| it.shared.with(|node| node.census.clone()));
        let node = Node::new(settings, tls, census.unwrap_or_default(), socket.may_fragment());
        let shared = Arc::new(Shared::new(node)?);
        let driven = shared.clone();
        let driver = thread::Builder::new()
            .name("kvcached-quic".into())
            .spawn(move || Driver::new(&driven, socket).run())?;
        Ok(Self { shared, driver: Mutex::new(Some(driver)) })
    }

    fn fileno(&self) -> RawFd {
        self.shared.python_bell.fileno()
    }

    fn collect(&self) -> (Vec<Token>, Vec<Arrival>, Vec<String>) {
        self.shared.python_bell.clear();
        let news = self.shared.with(|node| node.mailbox.collect());
        let arrivals = news.accepted.into_iter().map(|it| {
            let host = it.remote.ip().to_canonical().to_string();
            (it.link, it.stream, it.alpn, host, it.remote.port(), it.early)
        });
        (news.woken.into_iter().collect(), arrivals.collect(), news.reports)
    }

    fn renew(&self, credentials: Credentials, sibling: Option<&Self>) -> PyResult<()> {
        let alpns = self.shared.with(|node| node.settings.alpns.clone());
        let tls = Tls::new(Identity::load(credentials, &alpns)?, sibling.map(Self::tickets));
        self.shared.with(|node| node.renew(tls));
        Ok(())
    }

    fn admit(&self, networks: Vec<(String, u32)>) -> PyResult<()> {
        let parsed = networks.iter().map(|(address, prefix)| Ok((address.parse()?, *prefix)));
        let networks = Networks(parsed.collect::<PyResult<_>>()?);
        self.shared.with(|node| node.set_admitted(networks));
        Ok(())
    }

    fn close(&self, py: Python<'_>) {
        gil::released(py, || self.join());
    }

    fn connect(&self, py: Python<'_>, host: &str, port: u16) -> PyResult<Token> {
        let peer = SocketAddr::new(host.parse::<IpAddr>()?, port);
        Ok(gil::released(py, || self.shared.with(|node| node.connect(peer)))?)
    }

    fn established(&self, link: Token) -> PyResult<bool> {
        Ok(self.shared.with(|node| match node.links.get(&link).ok_or_else(gone)? {
            Link { established: true, .. } => Ok(true),
            Link { lost: Some(failure), .. } => Err(failure.clone()),
            _ => {
                node.schedule(link);
                Ok(false)
            }
        })?)
    }

    fn silent_seconds(&self, link: Token) -> f64 {
        self.with_link(link, |link| link.heard_at.elapsed().as_secs_f64()).unwrap_or(f64::INFINITY)
    }

    fn is_usable(&self, link: Token) -> bool {
        self.shared.with(|node| {
            let Some(found) = node.links.get_mut(&link) else { return false };
            let silent = found.asked_at.is_some_and(|at| at.elapsed() >= node.settings.stall);
            let usable = found.is_usable() && !(silent && found.established);
            if !usable {
                found.retired = true;
                node.schedule(link);
            }
            usable
        })
    }

    fn retire(&self, link: Token) {
        self.shared.with(|node| {
            node.links.entry(link).and_modify(|link| link.retired = true);
            node.mailbox.wake(link);
            node.schedule(link);
        });
    }

    fn open(&self, link: Token, early: bool) -> PyResult<Option<(Token, Option<String>)>> {
        Ok(self.shared.with(|node| {
            let token = node.mailbox.new_token();
            let found = node.links.get_mut(&link).ok_or_else(gone)?;
            if found.open(early, token)? {
                return Ok(Some((token, found.alpn().filter(|_| found.established))));
            }
            node.schedule(link);
            Ok::<_, Failure>(None)
        })?)
    }

    fn send(
        &self,
        link: Token,
        stream: Token,
        buffers: Vec<Bound<'_, PyAny>>,
        finish: bool,
    ) -> PyResult<bool> {
        self.start(link, stream, Transfer::Send { outflow: Outflow::new(&buffers)?, finish }, 0)
    }

    fn receive(&self, link: Token, stream: Token, inflow: &Inflow) -> PyResult<bool> {
        let budget = if inflow.intake.is_bulk { 0 } else { INLINE_BYTES };
        self.start(link, stream, Transfer::Receive(inflow.intake.clone()), budget)
    }

    fn finished(&self, link: Token, stream: Token) -> PyResult<bool> {
        let ended = self.with_link(link, |link| {
            let stream = link.stream(stream).ok_or_else(gone)?;
            Ok::<_, Failure>(stream.outcome.take().map(|outcome| (outcome, stream.transfer.take())))
        })??;
        Ok(ended.map(|(outcome, _transfer)| outcome).transpose()?.is_some())
    }

    fn stalled_seconds(&self, link: Token, stream: Token) -> f64 {
        self.shared.with(|node| {
            let window = node.settings.limits.connection_window_bytes.into();
            let stalled = node.links.get(&link).map(|link| link.stalled_for(stream, window));
            stalled.unwrap_or(Duration::MAX).as_secs_f64()
        })
    }

    fn end(&self, link: Token, stream: Token, abort: bool) {
        let _transfer = self.shared.with(|node| {
            node.schedule(link);
            node.links.get_mut(&link)?.end(stream, abort)
        });
    }
}

impl QuicEndpoint {
    fn tickets(&self) -> Tickets {
        self.shared.with(|node| node.tls.given.clone())
    }

    fn with_link<T>(&self, link: Token, action: impl FnOnce(&mut Link) -> T) -> Result<T, Failure> {
        self.shared.with(|node| node.links.get_mut(&link).map(action).ok_or_else(gone))
    }

    fn start(
        &self,
        token: Token,
        stream: Token,
        transfer: Transfer,
        budget: usize,
    ) -> PyResult<bool> {
        // Whatever is left in here is dropped after the lock.
        let mut transfer = Some(transfer);
        Ok(self.shared.with(|node| {
            let link = node.links.get_mut(&token).ok_or_else(gone)?;
            let index = link.streams.iter().position(|it| it.token == stream).ok_or_else(gone)?;
            if link.streams[index].transfer.is_some() {
                return Err(Failure::new("another task is using this stream"));
            }
            link.streams[index].transfer = transfer.take();
            link.streams[index].moved_at = Instant::now();
            let busy = link.advance(index, budget);
            let outcome = link.streams[index].outcome.take();
            if outcome.is_some() {
                transfer = link.streams[index].transfer.take();
            }
            if busy || !link.established {
                node.schedule(token);
            }
            Ok(outcome.transpose()?.is_some())
        })?)
    }

    fn join(&self) {
        self.shared.stop();
        if let Some(driver) = self.driver.lock().ok().and_then(|mut driver| driver.take()) {
            let _ = driver.join();
        }
    }
}

impl Drop for QuicEndpoint {
    fn drop(&mut self) {
        self.join();
    }
}

fn gone() -> Failure {
    Failure::retryable("the connection has ended")
}
