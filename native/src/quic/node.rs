//! All the connections of one socket. Datagrams and time come in as arguments; nothing here waits.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use quinn_proto::{
    ClientConfig, ConnectionHandle, DatagramEvent, EcnCodepoint, Endpoint, EndpointConfig,
    Incoming, RandomConnectionIdGenerator, ServerConfig, Transmit,
};
use quinn_udp::RecvMeta;
use ring::hmac;
use rustc_hash::FxHashMap;

use super::census::{Census, Count};
use super::link::Link;
use super::mailbox::Mailbox;
use super::networks::Networks;
use super::settings::Settings;
use super::tls::Tls;
use super::{Failure, Token};

const MAX_UDP_PAYLOAD: u16 = 65_527;
/// Refusals and resets beyond this are dropped, as the network might have dropped them.
const REPLIES_KEPT: usize = 64;

pub struct Node {
    pub settings: Settings,
    pub links: FxHashMap<Token, Link>,
    pub mailbox: Mailbox,
    /// No link needs `expire` sooner than this.
    pub next_timeout: Option<Instant>,
    pub census: Arc<Census>,
    pub tls: Tls,
    endpoint: Endpoint,
    /// Holds the key of address-validation tokens, which every connection's config must share.
    server_template: ServerConfig,
    /// None while nobody is a stranger.
    admitted: Option<Networks>,
    discovers_mtu: bool,
    tokens: FxHashMap<ConnectionHandle, Token>,
    scheduled: VecDeque<Token>,
    replies: VecDeque<(Transmit, Vec<u8>)>,
}

impl Node {
    pub fn new(settings: Settings, tls: Tls, census: Arc<Census>, may_fragment: bool) -> Self {
        let reset_key = hmac::Key::new(hmac::HMAC_SHA256, &settings.reset_key);
        let mut config = EndpointConfig::new(Arc::new(reset_key));
        // The default ids are signed with a key of this run, and a former run's would get no reset.
        config.cid_generator(|| Box::new(RandomConnectionIdGenerator::new(8)));
        config.max_udp_payload_size(MAX_UDP_PAYLOAD).expect("it is legal");
        let mut server_template = ServerConfig::with_crypto(tls.server().0);
        // A connection that moved would escape its address's cap, and could claim a member's.
        server_template.migration(false);
        let server = settings.serving.then(|| Arc::new(server_template.clone()));
        Self {
            settings,
            links: FxHashMap::default(),
            mailbox: Mailbox::default(),
            next_timeout: None,
            census,
            endpoint: Endpoint::new(Arc::new(config), server, !may_fragment, None),
            server_template,
            tls,
            admitted: None,
            discovers_mtu: !may_fragment,
            tokens: FxHashMap::default(),
            scheduled: VecDeque::new(),
            replies: VecDeque::new(),
        }
    }

    pub fn has_work(&self) -> bool {
        !(self.scheduled.is_empty() && self.replies.is_empty())
    }

    pub fn schedule(&mut self, token: Token) {
        if let Some(link) = self.links.get_mut(&token) {
            enqueue(link, &mut self.scheduled);
        }
    }

    /// Nothing is sent until the link is scheduled, so that early data can join its first packet.
    pub fn connect(&mut self, peer: SocketAddr) -> Result<Token, Failure> {
        let now = Instant::now();
        let (crypto, check) = self.tls.client(peer);
        let mut config = ClientConfig::new(crypto);
        config.transport_config(self.settings.transport(peer));
        let dialled = self.endpoint.connect(now, config, peer, &self.settings.server_name);
        let (handle, connection) = dialled.map_err(|error| Failure::new(error.to_string()))?;
        let mut link = Link::new(self.mailbox.new_token(), handle, connection, check, now);
        link.handshake_deadline = now.checked_add(self.settings.stall);
        Ok(self.add(link))
    }

    pub fn renew(&mut self, tls: Tls) {
        let same_authorities = tls.identity.trusts_as(&self.tls.identity);
        self.tls = tls;
        self.each_link(|link, _| {
            link.retired = true;
            if !same_authorities {
                link.check.limit(0);
            }
            true
        });
    }

    pub fn set_admitted(&mut self, networks: Networks) {
        let deadline = Instant::now() + Duration::from_secs(self.settings.limits.stranger_seconds);
        self.each_link(|link, _| {
            let is_stranger = !networks.contains(link.connection.remote_address().ip());
            link.stranger_deadline =
                link.stranger_deadline.or(Some(deadline)).filter(|_| is_stranger);
            link.seat.iter().for_each(|seat| seat.set_stranger(is_stranger));
            is_stranger
        });
        self.admitted = Some(networks);
    }

    /// Closes the connections that `chosen` picks, without waiting for their streams.
    pub fn close(&mut self, reason: &str, chosen: impl Fn(&Link) -> bool) {
        self.each_link(|link, mailbox| {
            let closing = chosen(link);
            if closing {
                let failure = Failure { retryable: link.established, ..Failure::new(reason) };
                link.close(Instant::now(), failure, mailbox);
            }
            closing
        });
    }

    /// Takes one datagram, or several of one size that GRO has joined.
    pub fn receive(&mut self, now: Instant, meta: &RecvMeta, mut joined: BytesMut) {
        let ecn = meta.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8));
        while !joined.is_empty() {
            let datagram = joined.split_to(meta.stride.clamp(1, joined.len()));
            let mut reply = Vec::new();
            let event =
                self.endpoint.handle(now, meta.addr, meta.dst_ip, ecn, datagram, &mut reply);
            let response = match event {
                Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                    let token = self.tokens.get(&handle);
                    if let Some(link) = token.and_then(|token| self.links.get_mut(token)) {
                        (link.heard_at, link.asked_at) = (now, None);
                        link.connection.handle_event(event);
                        enqueue(link, &mut self.scheduled);
                    }
                    None
                }
                Some(DatagramEvent::NewConnection(new)) => self.admit(now, new, &mut reply),
                Some(DatagramEvent::Response(transmit)) => Some(transmit),
                None => None,
            };
            if let Some(transmit) = response.filter(|_| self.replies.len() < REPLIES_KEPT) {
                self.replies.push_back((transmit, reply));
            }
        }
    }

    pub fn expire(&mut self, now: Instant) {
        if self.next_timeout.is_none_or(|due| now < due) {
            return;
        }
        let mut next = None;
        self.each_link(|link, mailbox| {
            let timeout = link.next_timeout();
            if timeout.is_none_or(|due| now < due) {
                next = next.into_iter().chain(timeout).min();
                return false;
            }
            if link.handshake_deadline.is_some_and(|due| due <= now) {
                link.close(now, Failure::new("the handshake got no answer in time"), mailbox);
            }
            if link.stranger_deadline.is_some_and(|due| due <= now) {
                link.close(now, Failure::retryable("it is not admitted"), mailbox);
            }
            link.connection.handle_timeout(now);
            true
        });
        self.next_timeout = next;
    }

    /// Gives the next link in line its turn, and writes what it has to send into `bytes`.
    pub fn turn(&mut self, now: Instant, segments: usize, bytes: &mut Vec<u8>) -> Option<Transmit> {
        bytes.clear();
        if let Some((transmit, reply)) = self.replies.pop_front() {
            bytes.extend(reply);
            return Some(transmit);
        }
        let token = self.scheduled.pop_front()?;
        let link = self.links.get_mut(&token)?;
        link.scheduled = false;
        while let Some(event) = link.connection.poll_endpoint_events() {
            if event.is_drained() {
                self.tokens.remove(&link.handle);
            }
            if let Some(answer) = self.endpoint.handle_event(link.handle, event) {
                link.connection.handle_event(answer);
            }
        }
        let was_established = link.established;
        let unfinished = link.service(now, &mut self.mailbox);
        if link.established != was_established
            && link.alpn().as_ref() != Some(&self.settings.early_alpn)
        {
            self.tls.forget(link.connection.remote_address());
        }
        let transmit = link.poll_transmit(now, segments, bytes);
        self.next_timeout = self.next_timeout.into_iter().chain(link.next_timeout()).min();
        if unfinished || transmit.is_some() {
            self.schedule(token);
        } else if link.streams.is_empty() && self.tokens.get(&link.handle) != Some(&token) {
            self.links.remove(&token);
        }
        transmit
    }

    /// Ends everything after a panic, which may have left any connection in any state.
    pub fn reset(&mut self) {
        let config = Arc::new(self.endpoint.config().clone());
        let server = self.settings.serving.then(|| Arc::new(self.server_template.clone()));
        self.endpoint = Endpoint::new(config, server, self.discovers_mtu, None);
        self.tokens.clear();
        self.scheduled.clear();
        for (token, link) in self.links.drain() {
            self.mailbox.wake(token);
            for stream in link.streams {
                self.mailbox.wake(stream.token);
                self.mailbox.give_back(stream.transfer);
            }
        }
    }

    fn add(&mut self, link: Link) -> Token {
        let token = link.token;
        self.tokens.insert(link.handle, token);
        self.links.insert(token, link);
        token
    }

    /// Visits every link, and schedules those for which `visit` says so.
    fn each_link(&mut self, mut visit: impl FnMut(&mut Link, &mut Mailbox) -> bool) {
        for link in self.links.values_mut() {
            if visit(link, &mut self.mailbox) {
                enqueue(link, &mut self.scheduled);
            }
        }
    }

    fn admit(&mut self, now: Instant, incoming: Incoming, reply: &mut Vec<u8>) -> Option<Transmit> {
        let (peer, limits) = (incoming.remote_address(), &self.settings.limits);
        let is_stranger = self.admitted.as_ref().is_some_and(|it| !it.contains(peer.ip()));
        // Strangers have places of their own, in which they are told why they are refused.
        let (most, most_per_peer) = if is_stranger {
            (limits.stranger_connections, limits.connections_per_stranger)
        } else {
            (limits.connections, limits.connections_per_peer)
        };
        let stranger_deadline = now + Duration::from_secs(limits.stranger_seconds);
        let census = self.census.clone();
        let seats = census.seats();
        let Count { open: total, open_from_host: same, lingering } =
            seats.count(peer.ip(), is_stranger);
        // Closed connections linger for three round trips, and need a bound of their own.
        if total >= most || same >= most_per_peer || lingering >= most.max(1024) {
            self.mailbox.report(peer, "too many connections are open");
            return Some(self.endpoint.refuse(incoming, reply));
        }
        // Near a cap, a forged source address must not be able to take the last places.
        let crowded = total > most / 2 || same > most_per_peer / 2;
        if crowded && !incoming.remote_address_validated() {
            return match self.endpoint.retry(incoming, reply) {
                Ok(transmit) => Some(transmit),
                Err(error) => Some(self.endpoint.refuse(error.into_incoming(), reply)),
            };
        }
        let seat = seats.take(peer.ip(), is_stranger);
        let (crypto, check) = self.tls.server();
        let mut config = self.server_template.clone();
        (config.crypto, config.transport) = (crypto, self.settings.transport(peer));
        match self.endpoint.accept(incoming, now, reply, Some(Arc::new(config))) {
            Ok((handle, connection)) => {
                let mut link = Link::new(self.mailbox.new_token(), handle, connection, check, now);
                link.handshake_deadline = now.checked_add(self.settings.stall.saturating_mul(2));
                link.stranger_deadline = is_stranger.then_some(stranger_deadline);
                link.seat = Some(seat);
                let token = self.add(link);
                self.schedule(token);
                None
            }
            Err(error) => {
                self.mailbox.report(peer, &error.cause.to_string());
                error.response
            }
        }
    }
}

fn enqueue(link: &mut Link, scheduled: &mut VecDeque<Token>) {
    if !link.scheduled {
        link.scheduled = true;
        scheduled.push_back(link.token);
    }
}
