//! This node's certificate and the CAs that it trusts, as rustls's configs.

use std::error::Error;
use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rustls::crypto::CryptoProvider;
use rustls::crypto::ring::cipher_suite;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::TLS13;
use rustls::{ClientConfig, ServerConfig};

use super::trust::{Authority, PeerCheck, Trust};

pub const INFALLIBLE: &str = "the provider has TLS 1.3 with AES-128-GCM";

/// A CA's certificate in DER, and the Unix times between which it is valid.
type DatedCertificate = (Vec<u8>, u64, u64);
/// The chain and the key in PEM, and the CAs if peers are verified.
pub type Credentials = (Vec<u8>, Vec<u8>, Option<Vec<DatedCertificate>>);

pub struct Identity {
    provider: Arc<CryptoProvider>,
    key: Arc<SingleCertAndKey>,
    trust: Arc<Trust>,
    alpns: Vec<Vec<u8>>,
}

impl Identity {
    pub fn load(credentials: Credentials, alpns: &[String]) -> PyResult<Self> {
        Self::new(credentials, alpns)
            .map_err(|error| PyValueError::new_err(format!("unusable certificate or key: {error}")))
    }

    fn new(
        (chain, key, authorities): Credentials,
        alpns: &[String],
    ) -> Result<Self, Box<dyn Error>> {
        let cipher_suites = vec![
            cipher_suite::TLS13_AES_128_GCM_SHA256,
            cipher_suite::TLS13_AES_256_GCM_SHA384,
            cipher_suite::TLS13_CHACHA20_POLY1305_SHA256,
        ];
        // It lacks only post-quantum key exchange, and builds with nothing but a C compiler.
        #[allow(deprecated)]
        let ring = rustls::crypto::ring::default_provider();
        let provider = Arc::new(CryptoProvider { cipher_suites, ..ring });
        let chain = CertificateDer::pem_slice_iter(&chain).collect::<Result<_, _>>()?;
        let key = CertifiedKey::from_der(chain, PrivateKeyDer::from_pem_slice(&key)?, &provider)?;
        let authorities =
            authorities.map(|all| all.into_iter().map(authority).collect()).transpose()?;
        let algorithms = provider.signature_verification_algorithms;
        Ok(Self {
            provider,
            key: Arc::new(key.into()),
            trust: Arc::new(Trust { authorities, algorithms }),
            alpns: alpns.iter().map(|alpn| alpn.as_bytes().to_vec()).collect(),
        })
    }

    pub fn trusts_as(&self, other: &Self) -> bool {
        self.trust.authorities == other.trust.authorities
    }

    /// The config for one incoming connection, and what it will learn of the peer.
    pub fn server(&self) -> (ServerConfig, Arc<PeerCheck>) {
        let check = PeerCheck::new(&self.trust);
        let mut config = ServerConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])
            .expect(INFALLIBLE)
            .with_client_cert_verifier(check.clone())
            .with_cert_resolver(self.key.clone());
        config.alpn_protocols = self.alpns.clone();
        config.ignore_client_order = true;
        (config, check)
    }

    /// The config for dialling one peer, and what it will learn of that peer.
    pub fn client(&self) -> (ClientConfig, Arc<PeerCheck>) {
        let check = PeerCheck::new(&self.trust);
        let mut config = ClientConfig::builder_with_provider(self.provider.clone())
            .with_protocol_versions(&[&TLS13])
            .expect(INFALLIBLE)
            .dangerous()
            .with_custom_certificate_verifier(check.clone())
            .with_client_cert_resolver(self.key.clone());
        config.alpn_protocols = self.alpns.clone();
        (config, check)
    }
}

fn authority((der, not_before, not_after): DatedCertificate) -> Result<Authority, webpki::Error> {
    let anchor = webpki::anchor_from_trusted_cert(&der.into())?.to_owned();
    Ok(Authority { anchor, not_before, not_after })
}
