//! The API's certificate: what a client will find in it, and its replacement while the API serves.

use std::sync::Arc;

use fabric_schemas::Timestamp;
use parking_lot::RwLock;
use rustls::client::verify_server_name;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;
use tokio_rustls::TlsAcceptor;
use x509_parser::time::ASN1Time;

use super::{ServeError, Tls, guard, listener};

pub struct ApiCertificate {
    pub valid_from: Timestamp,
    pub expires_at: Timestamp,
    der: CertificateDer<'static>,
}

/// The certificate that new connections get. Open connections keep theirs.
#[derive(Clone)]
pub struct ServedTls(Arc<RwLock<Served>>);

struct Served {
    acceptor: TlsAcceptor,
    expires_at: Timestamp,
}

impl ServedTls {
    pub fn new(tls: &Tls) -> Result<Self, ServeError> {
        Ok(Self(Arc::new(RwLock::new(Served {
            acceptor: listener::acceptor(tls)?,
            expires_at: tls.certificate()?.expires_at,
        }))))
    }

    /// If it fails, the old certificate stays.
    pub fn replace(&self, tls: &Tls, now: Timestamp) -> Result<(), ServeError> {
        let (acceptor, certificate) = (listener::acceptor(tls)?, tls.certificate()?);
        let (from, expires_at) = (certificate.valid_from, certificate.expires_at);
        if !(from..expires_at).contains(&now) {
            let why = format!("the certificate is valid only from {from} to {expires_at}");
            return Err(ServeError::Tls(why));
        }
        *self.0.write() = Served {
            acceptor,
            expires_at,
        };
        Ok(())
    }

    pub fn expires_at(&self) -> Timestamp {
        self.0.read().expires_at
    }

    pub(super) fn acceptor(&self) -> TlsAcceptor {
        self.0.read().acceptor.clone()
    }
}

impl Tls {
    /// Fails if the API could not be served with it, such as for another certificate's key.
    pub fn certificate(&self) -> Result<ApiCertificate, ServeError> {
        listener::acceptor(self)?;
        let unusable = |error: &dyn std::error::Error| ServeError::Tls(error.to_string());
        let der = CertificateDer::from_pem_slice(listener::pem(&self.certificate_pem));
        let der = der.map_err(|error| unusable(&error))?;
        let parsed = x509_parser::parse_x509_certificate(&der);
        let validity = parsed
            .map_err(|error| unusable(&error))?
            .1
            .validity()
            .clone();
        let instant = |time: ASN1Time| {
            let seconds = u64::try_from(time.timestamp()).unwrap_or(0);
            Timestamp::from_ms(seconds.saturating_mul(1000))
        };
        Ok(ApiCertificate {
            valid_from: instant(validity.not_before),
            expires_at: instant(validity.not_after),
            der,
        })
    }
}

impl ApiCertificate {
    /// Whether it names `host`, which is written as in `allowed_hosts`.
    pub fn covers(&self, host: &str) -> bool {
        let host = guard::host_of(host).unwrap_or_default();
        let name = ServerName::try_from(host.trim_matches(['[', ']'])).ok();
        let parsed = ParsedCertificate::try_from(&self.der).ok();
        (parsed.zip(name)).is_some_and(|(parsed, name)| verify_server_name(&parsed, &name).is_ok())
    }
}
