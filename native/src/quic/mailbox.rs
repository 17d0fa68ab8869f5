//! What the driver has to tell Python.

use std::collections::HashSet;
use std::mem;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use super::Token;
use super::stream::Transfer;

/// Anyone can fail a handshake, and must not be able to fill the log that way.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);

pub struct Accepted {
    pub link: Token,
    pub stream: Token,
    pub alpn: String,
    pub remote: SocketAddr,
    pub early: bool,
}

#[derive(Default)]
pub struct News {
    pub woken: HashSet<Token>,
    pub accepted: Vec<Accepted>,
    /// Lines for the log.
    pub reports: Vec<String>,
    /// Only Python's threads may drop these.
    abandoned: Vec<Transfer>,
}

#[derive(Default)]
pub struct Mailbox {
    news: News,
    announced: bool,
    reported_at: Option<Instant>,
    last_token: Token,
}

impl Mailbox {
    pub fn new_token(&mut self) -> Token {
        self.last_token += 1;
        self.last_token
    }

    pub fn wake(&mut self, token: Token) {
        self.news.woken.insert(token);
    }

    pub fn offer(&mut self, stream: Accepted) {
        self.news.accepted.push(stream);
    }

    pub fn give_back(&mut self, transfer: Option<Transfer>) {
        self.news.abandoned.extend(transfer);
    }

    pub fn report(&mut self, peer: SocketAddr, reason: &str) {
        if self.reported_at.is_none_or(|at| at.elapsed() >= REPORT_INTERVAL) {
            self.reported_at = Some(Instant::now());
            self.news.reports.push(format!("refused a connection from {peer}: {reason}"));
        }
    }

    /// Whether Python must be woken: true once for each `collect`.
    pub fn announce(&mut self) -> bool {
        let News { woken, accepted, reports, .. } = &self.news;
        let empty = woken.is_empty() && accepted.is_empty() && reports.is_empty();
        !empty && !mem::replace(&mut self.announced, true)
    }

    pub fn collect(&mut self) -> News {
        self.announced = false;
        mem::take(&mut self.news)
    }
}
