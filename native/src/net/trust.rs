//! Whom we believe, and until when. Host names are never compared: peers dial addresses.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, TrustAnchor, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError,
    PeerIncompatible, SignatureScheme,
};
use webpki::{EndEntityCert, KeyUsage};

/// A CA. webpki ignores the dates of a trust anchor, so they are kept beside it, in Unix seconds.
#[derive(Debug, PartialEq)]
pub struct Authority {
    pub anchor: TrustAnchor<'static>,
    pub not_before: u64,
    pub not_after: u64,
}

/// With no list of authorities, every certificate is accepted for ever.
#[derive(Debug)]
pub struct Trust {
    pub authorities: Option<Vec<Authority>>,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl Trust {
    /// The last second in which the whole chain is valid.
    fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        usage: KeyUsage,
        now: u64,
    ) -> Result<u64, webpki::Error> {
        let Some(authorities) = &self.authorities else { return Ok(u64::MAX) };
        let leaf = EndEntityCert::try_from(leaf)?;
        let mut failure = webpki::Error::UnknownIssuer;
        for authority in
            authorities.iter().filter(|ca| (ca.not_before..=ca.not_after).contains(&now))
        {
            let verify_at = |seconds| {
                let time = UnixTime::since_unix_epoch(Duration::from_secs(seconds));
                let anchors = std::slice::from_ref(&authority.anchor);
                let algorithms = self.algorithms.all;
                leaf.verify_for_usage(algorithms, anchors, intermediates, time, usage, None, None)
                    .map(drop)
            };
            match verify_at(now) {
                Ok(()) => return Ok(last_valid(now, authority.not_after, verify_at)),
                Err(webpki::Error::UnknownIssuer) => {}
                Err(error) => failure = error,
            }
        }
        Err(failure)
    }
}

/// webpki shows a certificate's end date only in an error, so ask it about the future.
fn last_valid(now: u64, mut end: u64, verify_at: impl Fn(u64) -> Result<(), webpki::Error>) -> u64 {
    loop {
        match verify_at(end) {
            Ok(()) => return end,
            Err(webpki::Error::CertExpired { not_after, .. }) if not_after.as_secs() < end => {
                end = not_after.as_secs();
            }
            Err(_) => return now,
        }
    }
}

/// Verifies one peer, and remembers when the first chain that it showed runs out.
#[derive(Debug)]
pub struct PeerCheck {
    trust: Arc<Trust>,
    valid_until: AtomicU64,
}

impl PeerCheck {
    pub fn new(trust: &Arc<Trust>) -> Arc<Self> {
        Arc::new(Self { trust: trust.clone(), valid_until: u64::MAX.into() })
    }

    pub fn valid_until(&self) -> u64 {
        self.valid_until.load(Ordering::Relaxed)
    }

    pub fn limit(&self, valid_until: u64) {
        self.valid_until.fetch_min(valid_until, Ordering::Relaxed);
    }

    pub fn expired(&self) -> bool {
        UnixTime::now().as_secs() > self.valid_until()
    }

    fn verify(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        usage: KeyUsage,
        now: UnixTime,
    ) -> Result<(), CertificateError> {
        match self.trust.verify(leaf, intermediates, usage, now.as_secs()) {
            Ok(valid_until) => self.limit(valid_until),
            Err(webpki::Error::CertExpired { .. }) => return Err(CertificateError::Expired),
            Err(webpki::Error::CertNotValidYet { .. }) => {
                return Err(CertificateError::NotValidYet);
            }
            Err(webpki::Error::UnknownIssuer) => return Err(CertificateError::UnknownIssuer),
            Err(other) => return Err(CertificateError::Other(OtherError(Arc::new(other)))),
        }
        Ok(())
    }
}

/// The part that rustls's two verifier traits have in common.
macro_rules! handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls13RequiredForQuic.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            leaf: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            verify_tls13_signature(message, leaf, signature, &self.trust.algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            self.trust.algorithms.supported_schemes()
        }
    };
}

impl ServerCertVerifier for PeerCheck {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.verify(leaf, intermediates, KeyUsage::server_auth(), now)?;
        Ok(ServerCertVerified::assertion())
    }

    handshake_signatures!();
}

impl ClientCertVerifier for PeerCheck {
    fn offer_client_auth(&self) -> bool {
        self.trust.authorities.is_some()
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.verify(leaf, intermediates, KeyUsage::client_auth(), now)?;
        Ok(ClientCertVerified::assertion())
    }

    handshake_signatures!();
}
