//! TLS 1.3 that checks a certificate's CA and role against the facility's time, and no host name.

use std::sync::Arc;
use std::time::Duration;

use fabric_proto::Role;
use fabric_schemas::{Digest, Timestamp};
use fabric_trust::{Certificate, Identity, Peer, TrustError};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, Resumption, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::{CryptoProvider, ring, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SigningKey};
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, CommonState, DigitallySignedStruct, DistinguishedName, Error,
    PeerIncompatible, RootCertStore, ServerConfig, SignatureScheme,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{FacilityClock, version};

/// Trusts control members under the CA with this fingerprint. A joiner has no `identity`.
pub fn connector(
    ca: Digest,
    identity: Option<&Identity>,
    clock: FacilityClock,
) -> Result<TlsConnector, TrustError> {
    let verifier = Verifier::new(ca, identity.cloned(), clock);
    let shown = identity.map(|identity| OwnCertificate::of(identity, &verifier.provider));
    let builder = ClientConfig::builder_with_provider(verifier.provider.clone())
        .with_protocol_versions(&[&TLS13])
        .map_err(TrustError::certificate)?
        .dangerous()
        .with_custom_certificate_verifier(verifier);
    let mut config = match shown.transpose()? {
        Some(shown) => builder.with_client_cert_resolver(shown),
        None => builder.with_no_client_auth(),
    };
    config.alpn_protocols = vec![version::protocol()];
    // A resumed session would skip the check of the certificate.
    config.resumption = Resumption::disabled();
    Ok(Arc::new(config).into())
}

/// Accepts the facility's certificates, and callers with none, who may only join.
pub fn acceptor(identity: &Identity, clock: FacilityClock) -> Result<TlsAcceptor, TrustError> {
    let verifier = Verifier::new(identity.ca().fingerprint(), Some(identity.clone()), clock);
    let shown = OwnCertificate::of(identity, &verifier.provider)?;
    let mut config = ServerConfig::builder_with_provider(verifier.provider.clone())
        .with_protocol_versions(&[&TLS13])
        .map_err(TrustError::certificate)?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(shown);
    config.alpn_protocols = vec![version::protocol()];
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config).into())
}

/// Who is at the other end of a finished handshake, if they showed a certificate.
pub fn peer(session: &CommonState) -> Result<Option<Peer>, TrustError> {
    let shown = session.peer_certificates().and_then(<[_]>::first);
    shown
        .map(|der| Certificate::from_der(der)?.holder())
        .transpose()
}

/// The generation that the member at the other end has proved.
pub fn generation(session: &CommonState) -> Timestamp {
    let shown = session.peer_certificates().and_then(<[_]>::first);
    let shown = shown.and_then(|der| Certificate::from_der(der).ok());
    shown
        .map(|certificate| certificate.generation)
        .unwrap_or_default()
}

/// Whichever certificate the identity has at the time of a handshake.
#[derive(Debug)]
struct OwnCertificate(Identity, Arc<dyn SigningKey>);

impl OwnCertificate {
    fn of(identity: &Identity, provider: &CryptoProvider) -> Result<Arc<Self>, TrustError> {
        let key = provider.key_provider.load_private_key(identity.tls_key()?);
        Ok(Arc::new(Self(
            identity.clone(),
            key.map_err(TrustError::certificate)?,
        )))
    }

    fn current(&self) -> Option<Arc<CertifiedKey>> {
        Some(Arc::new(CertifiedKey::new(
            self.0.tls_chain(),
            self.1.clone(),
        )))
    }
}

impl ResolvesServerCert for OwnCertificate {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.current()
    }
}

impl ResolvesClientCert for OwnCertificate {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.current()
    }

    fn has_certs(&self) -> bool {
        true
    }
}

#[derive(Debug)]
struct Verifier {
    ca: Digest,
    /// This process's identity. A joiner has none yet.
    own: Option<Identity>,
    clock: FacilityClock,
    provider: Arc<CryptoProvider>,
}

impl Verifier {
    fn new(ca: Digest, own: Option<Identity>, clock: FacilityClock) -> Arc<Self> {
        #[allow(deprecated, reason = "ring is the one provider of the whole tree")]
        let provider = Arc::new(ring::default_provider());
        Arc::new(Self {
            ca,
            own,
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
        let now = self.clock.read().max(certificate.issued()).time;
        // One from before the time was set back is dated ahead, and must still reach its renewal.
        let now = Duration::from_millis(now.max(certificate.issued_at).as_ms());
        Ok((role, UnixTime::since_unix_epoch(now)))
    }

    /// Takes the time and the generation from a valid certificate. A process that was long switched
    /// off learns from the date that its own certificate is due. A member of an older generation
    /// than one seen before is refused.
    fn learn_from(&self, der: &CertificateDer<'_>, role: Role) -> Result<(), Error> {
        let certificate = Certificate::from_der(der).map_err(|_| CertificateError::BadEncoding)?;
        let own = self.own.as_ref().filter(|_| role == Role::Control);
        if own.is_some_and(|own| !own.accept_generation(certificate.generation)) {
            return Err(CertificateError::Revoked.into());
        }
        self.clock.advance_to(certificate.issued());
        Ok(())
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
        self.learn_from(certificate, Role::Control)?;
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
        let (role, now) = self.claims(certificate)?;
        let verified =
            WebPkiClientVerifier::builder_with_provider(roots.into(), self.provider.clone())
                .build()
                .map_err(|error| Error::General(error.to_string()))?
                .verify_client_cert(certificate, &[], now)?;
        self.learn_from(certificate, role).map(|()| verified)
    }

    handshake_signatures!();
}

#[cfg(test)]
mod tests {
    use fabric_schemas::Name;

    use super::*;
    use fabric_trust::Authority;

    #[test]
    fn showing_our_ca_beside_a_certificate_that_it_did_not_sign_proves_nothing() {
        let (name, now) = (Name::literal("lab"), Timestamp::now());
        let member = || {
            let authority = Authority::create(&name, now).unwrap();
            authority.enrol(Role::Control, &name, now).unwrap()
        };
        let (ours, theirs) = (member(), member());
        let verifier = Verifier::new(ours.ca().fingerprint(), None, FacilityClock::new(now));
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
