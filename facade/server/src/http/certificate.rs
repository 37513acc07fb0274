//! What a client will find in the API's certificate.

use fabric_schemas::Timestamp;
use rustls::client::verify_server_name;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;
use x509_parser::time::ASN1Time;

use super::{ServeError, Tls, guard, listener};

pub struct ApiCertificate {
    pub valid_from: Timestamp,
    pub expires_at: Timestamp,
    der: CertificateDer<'static>,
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
