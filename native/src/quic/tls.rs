//! One set of credentials, with the tickets given and got under it. Renewal replaces it whole.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use quinn_proto::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use rustls::client::Resumption;
use rustls::pki_types::UnixTime;
use rustls::server::{ServerSessionMemoryCache, StoresServerSessions};

use crate::net::identity::{INFALLIBLE, Identity};
use crate::net::trust::PeerCheck;

const TICKETS_GIVEN: usize = 4096;
const PEERS_REMEMBERED: usize = 4096;

pub type Tickets = Arc<dyn StoresServerSessions>;

pub struct Tls {
    pub identity: Identity,
    /// Shared by the sockets of one port, since a caller may come back to any of them.
    pub given: Tickets,
    /// rustls files tickets by server name, and all peers share one: each needs its own config.
    dialled: HashMap<SocketAddr, (Arc<QuicClientConfig>, Arc<PeerCheck>)>,
}

impl Tls {
    pub fn new(identity: Identity, given: Option<Tickets>) -> Self {
        let given = given.unwrap_or_else(|| ServerSessionMemoryCache::new(TICKETS_GIVEN));
        Self { identity, given, dialled: HashMap::new() }
    }

    /// The config for one incoming connection.
    pub fn server(&self) -> (Arc<QuicServerConfig>, Arc<PeerCheck>) {
        let (mut config, check) = self.identity.server();
        config.max_early_data_size = u32::MAX;
        config.session_storage =
            Arc::new(DatedTickets { all: self.given.clone(), check: check.clone() });
        (Arc::new(config.try_into().expect(INFALLIBLE)), check)
    }

    /// The config that holds `peer`'s tickets, or a new one if its certificate has expired.
    pub fn client(&mut self, peer: SocketAddr) -> (Arc<QuicClientConfig>, Arc<PeerCheck>) {
        if let Some(known) = self.dialled.get(&peer).filter(|(_, check)| !check.expired()) {
            return known.clone();
        }
        if self.dialled.len() >= PEERS_REMEMBERED {
            self.dialled.clear();
        }
        let (mut config, check) = self.identity.client();
        config.enable_early_data = true;
        config.resumption = Resumption::in_memory_sessions(32);
        let known = (Arc::new(config.try_into().expect(INFALLIBLE)), check);
        self.dialled.insert(peer, known.clone());
        known
    }

    pub fn forget(&mut self, peer: SocketAddr) {
        self.dialled.remove(&peer);
    }
}

/// One connection's access to the tickets that we gave. A resumed handshake shows no certificate,
/// so each ticket carries the end date of the one that it was earned with.
#[derive(Debug)]
struct DatedTickets {
    all: Tickets,
    check: Arc<PeerCheck>,
}

impl StoresServerSessions for DatedTickets {
    fn put(&self, ticket: Vec<u8>, mut session: Vec<u8>) -> bool {
        session.extend(self.check.valid_until().to_le_bytes());
        self.all.put(ticket, session)
    }

    fn take(&self, ticket: &[u8]) -> Option<Vec<u8>> {
        let dated = self.all.take(ticket)?;
        let (session, date) = dated.split_last_chunk()?;
        let valid_until = u64::from_le_bytes(*date);
        (UnixTime::now().as_secs() <= valid_until).then(|| {
            self.check.limit(valid_until);
            session.to_vec()
        })
    }

    /// A ticket works once, so it can only be taken.
    fn get(&self, _: &[u8]) -> Option<Vec<u8>> {
        None
    }

    fn can_cache(&self) -> bool {
        true
    }
}
