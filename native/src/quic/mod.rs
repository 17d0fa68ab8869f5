//! QUIC on quinn's state machines. `kvcached/transports/quinn.py` is the other half.

mod census;
mod driver;
mod endpoint;
mod link;
mod mailbox;
mod networks;
mod node;
mod settings;
mod slabs;
mod socket;
mod stream;
mod tls;

use pyo3::PyErr;
use pyo3::exceptions::{PyConnectionError, PyConnectionResetError};

pub use endpoint::QuicEndpoint;

/// Python's name for a connection or a stream. None is used twice.
type Token = u64;

#[derive(Clone)]
struct Failure {
    reason: String,
    /// Whether the same request should work on a new connection.
    retryable: bool,
}

impl Failure {
    fn new(reason: impl Into<String>) -> Self {
        Self { reason: reason.into(), retryable: false }
    }

    fn retryable(reason: &str) -> Self {
        Self { reason: reason.into(), retryable: true }
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        if failure.retryable {
            PyConnectionResetError::new_err(failure.reason)
        } else {
            PyConnectionError::new_err(failure.reason)
        }
    }
}
