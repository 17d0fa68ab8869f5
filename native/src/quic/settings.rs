//! The limits that Python passes in, and quinn's tuning.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use quinn_proto::congestion::CubicConfig;
use quinn_proto::{MtuDiscoveryConfig, TransportConfig, VarInt};

use super::socket::largest_datagram;

/// Peers share a data centre: QUIC's defaults would spend the whole deadline on two lost packets.
const INITIAL_RTT: Duration = Duration::from_millis(50);
const INITIAL_WINDOW_BYTES: u64 = 128 << 10;

/// Read from the attributes of `kvcached.transports.engine.Limits`.
#[derive(FromPyObject)]
pub struct Limits {
    pub connections: usize,
    pub connections_per_peer: usize,
    pub stranger_connections: usize,
    pub connections_per_stranger: usize,
    pub stranger_seconds: u64,
    streams_per_connection: u32,
    stream_window_bytes: u32,
    pub connection_window_bytes: u32,
    idle_seconds: f64,
}

pub struct Settings {
    pub limits: Limits,
    pub alpns: Vec<String>,
    /// The one protocol whose requests may travel as early data.
    pub early_alpn: String,
    pub server_name: String,
    /// How long a peer may leave us without an answer.
    pub stall: Duration,
    /// The same after a crash, so that peers learn at once that their connections are gone.
    pub reset_key: Vec<u8>,
    pub serving: bool,
}

impl Settings {
    pub fn transport(&self, peer: SocketAddr) -> Arc<TransportConfig> {
        let limits = &self.limits;
        let mut discovery = MtuDiscoveryConfig::default();
        // Probes above the first hop's MTU could only be lost, three times each.
        if let Some(bytes) = largest_datagram(peer) {
            discovery.upper_bound(bytes);
        }
        let mut cubic = CubicConfig::default();
        cubic.initial_window(INITIAL_WINDOW_BYTES);
        let streams = if self.serving { limits.streams_per_connection } else { 0 };
        let mut config = TransportConfig::default();
        config
            .max_concurrent_bidi_streams(streams.into())
            .max_concurrent_uni_streams(0u32.into())
            .datagram_receive_buffer_size(None)
            .stream_receive_window(limits.stream_window_bytes.into())
            .receive_window(limits.connection_window_bytes.into())
            .send_window(limits.connection_window_bytes.into())
            .max_idle_timeout(Some(VarInt::from_u32((limits.idle_seconds * 1e3) as u32).into()))
            .initial_rtt(INITIAL_RTT)
            .mtu_discovery_config(Some(discovery))
            .congestion_controller_factory(Arc::new(cubic));
        Arc::new(config)
    }
}
