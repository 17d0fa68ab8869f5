//! TLS over TCP on rustls. `kvcached/transports/rustls_socket.py` is the other half.

mod connection;
mod context;
mod session;
mod workers;

pub use connection::TlsConnection;
pub use context::TlsContext;
pub use workers::TlsWorkers;
