//! TLS 1.3 in which the CA, the role and the facility's time count, and host names do not.

use std::sync::Arc;
use std::time::Duration;

use fabric_schemas::Digest;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{Resumption, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::{CryptoProvider, ring, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, CommonState, DigitallySignedStruct, DistinguishedName, Error,
    PeerIncompatible, RootCertStore, ServerConfig, SignatureScheme,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use super::{Certificate, Identity, Peer, Role};
use crate::{FacilityClock, LinkError};

/// Trusts control members under the CA with this fingerprint. A joiner has no `identity`.
pub fn connector(
    ca: Digest,
    identity: Option<&Identity>,
    clock: FacilityClock,
) -> Result<TlsConnector, LinkError> {
    let verifier = Verifier::new(ca, clock);
    let builder = ClientConfig::builder_with_provider(verifier.provider.clone())
        .with_protocol_versions(&[&TLS13])
        .map_err(LinkError::certificate)?
        .dangerous()
        .with_custom_certificate_verifier(verifier);
    let mut config = match identity {
        Some(identity) => builder
            .with_client_auth_cert(identity.tls_chain(), identity.tls_key()?)
            .map_err(LinkError::certificate)?,
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![b"h2".to_vec()];
    // A resumed session would skip the check of the certificate.
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config).into())
}

/// Accepts the facility's certificates, and callers with none, who may only join.
pub fn acceptor(identity: &Identity, clock: FacilityClock) -> Result<TlsAcceptor, LinkError> {
    let verifier = Verifier::new(identity.ca().fingerprint(), clock);
    let mut config = ServerConfig::builder_with_provider(verifier.provider.clone())
        .with_protocol_versions(&[&TLS13])
        .map_err(LinkError::certificate)?
        .with_client_cert_verifier(verifier)
        .with_single_cert(identity.tls_chain(), identity.tls_key()?)
        .map_err(LinkError::certificate)?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config).into())
}

/// Whom a finished handshake proved, if the other side showed a certificate.
pub fn peer(session: &CommonState) -> Result<Option<Peer>, LinkError> {
    let shown = session.peer_certificates().and_then(<[_]>::first);
    shown
        .map(|der| Certificate::from_der(der)?.holder())
        .transpose()
}

#[derive(Debug)]
struct Verifier {
    ca: Digest,
    clock: FacilityClock,
    provider: Arc<CryptoProvider>,
}

impl Verifier {
    fn new(ca: Digest, clock: FacilityClock) -> Arc<Self> {
        #[allow(deprecated, reason = "ring is the one provider of the whole tree")]
        let provider = Arc::new(ring::default_provider());
        Arc::new(Self {
            ca,
            clock,
            provider,
        })
    }

    fn roots(&self, chain: &[CertificateDer<'_>]) -> Result<RootCertStore, Error> {
        let ca = chain.iter().find(|der| Digest::of_bytes(der) == self.ca);
        let mut roots = RootCertStore::empty();
        roots.add(ca.ok_or(CertificateError::UnknownIssuer)?.clone())?;
        Ok(roots)
    }

    /// The holder's role, and the time to check its certificate at. Our time is a lower bound, and
    /// so is the time of issue under the CA's signature: the later one is nearer the truth.
    fn claims(&self, der: &CertificateDer<'_>) -> Result<(Role, UnixTime), Error> {
        let certificate = Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)?;
        let holder = certificate.holder();
        let role = holder.map_err(|_| CertificateError::BadEncoding)?.role;
        let now = Duration::from_millis(self.clock.now().max(certificate.issued_at).as_ms());
        Ok((role, UnixTime::since_unix_epoch(now)))
    }
}

/// The methods that rustls asks of both kinds of verifier.
macro_rules! handshake_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            certificate: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &self.provider.signature_verification_algorithms;
            verify_tls13_signature(message, certificate, signature, algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _host: &ServerName<'_>,
        _ocsp: &[u8],
        _host_time: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let roots = self.roots(chain)?;
        let (Role::Control, now) = self.claims(certificate)? else {
            return Err(CertificateError::InvalidPurpose.into());
        };
        let algorithms = self.provider.signature_verification_algorithms.all;
        let parsed = ParsedCertificate::try_from(certificate)?;
        verify_server_cert_signed_by_trust_anchor(&parsed, &roots, &[], now, algorithms)?;
        Ok(ServerCertVerified::assertion())
    }

    handshake_signatures!();
}

impl ClientCertVerifier for Verifier {
    fn client_auth_mandatory(&self) -> bool {
        false
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        _host_time: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let roots = self.roots(chain)?;
        let (_, now) = self.claims(certificate)?;
        WebPkiClientVerifier::builder_with_provider(roots.into(), self.provider.clone())
            .build()
            .map_err(|error| Error::General(error.to_string()))?
            .verify_client_cert(certificate, &[], now)
    }

    handshake_signatures!();
}

#[cfg(test)]
mod tests {
    use fabric_schemas::{Name, Timestamp};

    use super::*;
    use crate::Authority;

    #[test]
    fn showing_our_ca_beside_a_certificate_that_it_did_not_sign_proves_nothing() {
        let (name, now) = (Name::literal("lab"), Timestamp::now());
        let member = || {
            let authority = Authority::create(&name, now).unwrap();
            authority.enrol(Role::Control, &name, now).unwrap()
        };
        let (ours, theirs) = (member(), member());
        let verifier = Verifier::new(ours.ca().fingerprint(), FacilityClock::new(now));
        let chain = [theirs.ca().der.clone(), ours.ca().der.clone()];
        let (host, host_time) = (ServerName::try_from("any").unwrap(), UnixTime::now());
        for (identity, trusted) in [(&ours, true), (&theirs, false)] {
            let shown = &identity.tls_chain()[0];
            let as_server = verifier.verify_server_cert(shown, &chain, &host, &[], host_time);
            let as_client = verifier.verify_client_cert(shown, &chain, host_time);
            assert_eq!((as_server.is_ok(), as_client.is_ok()), (trusted, trusted));
        }
    }
}
