//! One set of credentials for TCP connections.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rustls::client::Resumption;
use rustls::pki_types::ServerName;
use rustls::{ClientConnection, Connection, Error, ServerConnection};

use crate::net::identity::{Credentials, Identity};
use crate::net::trust::PeerCheck;

#[pyclass(frozen, module = "kvcached._native")]
pub struct TlsContext {
    identity: Identity,
    server_name: ServerName<'static>,
}

#[pymethods]
impl TlsContext {
    #[new]
    fn new(credentials: Credentials, alpn: String, server_name: String) -> PyResult<Self> {
        let identity = Identity::load(credentials, &[alpn])?;
        let server_name = server_name.try_into().map_err(unusable)?;
        let context = Self { identity, server_name };
        context.greet_ourselves().map_err(unusable)?;
        Ok(context)
    }
}

impl TlsContext {
    /// No session is resumed, because that would skip the check of the certificate's dates.
    pub fn connection(&self, serving: bool) -> Result<(Connection, Arc<PeerCheck>), Error> {
        if serving {
            let (mut config, check) = self.identity.server();
            config.send_tls13_tickets = 0;
            Ok((ServerConnection::new(config.into())?.into(), check))
        } else {
            let (mut config, check) = self.identity.client();
            config.resumption = Resumption::disabled();
            Ok((ClientConnection::new(config.into(), self.server_name.clone())?.into(), check))
        }
    }

    /// rustls verifies fewer kinds of certificate than OpenSSL, and peers' are likely to be of the
    /// same kind as ours.
    fn greet_ourselves(&self) -> Result<(), Box<dyn std::error::Error>> {
        let (mut speaker, mut listener) = (self.connection(false)?.0, self.connection(true)?.0);
        while speaker.wants_write() {
            let mut flight = Vec::new();
            while speaker.wants_write() {
                speaker.write_tls(&mut flight)?;
            }
            let mut unread = flight.as_slice();
            while !unread.is_empty() {
                listener.read_tls(&mut unread)?;
                listener.process_new_packets()?;
            }
            (speaker, listener) = (listener, speaker);
        }
        Ok(())
    }
}

fn unusable(error: impl ToString) -> PyErr {
    PyValueError::new_err(error.to_string())
}
