//! TLS 1.3 that checks a certificate's CA and role against the facility's time, and no host name.

use std::sync::Arc;
use std::time::Duration;

use fabric_proto::Role;
use fabric_schemas::Digest;
use fabric_trust::{Certificate, Identity, TrustError};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{ResolvesClientCert, Resumption, verify_server_cert_signed_by_trust_anchor};
use rustls::crypto::{CryptoProvider, ring, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{ClientHello, ParsedCertificate, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, CommonState, DigitallySignedStruct, DistinguishedName, Error,
    PeerIncompatible, RootCertStore, ServerConfig, SignatureScheme,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::{FacilityClock, version};

pub const REVOKED: &str = "its issuing key was revoked, by a rotation or a restore without it";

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
    let mut config = match shown {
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
    let shown = OwnCertificate::of(identity, &verifier.provider);
    let mut config = ServerConfig::builder_with_provider(verifier.provider.clone())
        .with_protocol_versions(&[&TLS13])
        .map_err(TrustError::certificate)?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(shown);
    config.alpn_protocols = vec![version::protocol()];
    config.send_tls13_tickets = 0;
    Ok(Arc::new(config).into())
}

/// What the other end of a finished handshake has proved, if it showed a certificate.
pub fn shown(session: &CommonState) -> Result<Option<Certificate>, TrustError> {
    let shown = session.peer_certificates().and_then(<[_]>::split_first);
    shown
        .map(|(der, rest)| Certificate::from_tls(der, rest))
        .transpose()
}

/// Whichever certificate and key the identity has at the time of a handshake.
#[derive(Debug)]
struct OwnCertificate(Identity, Arc<CryptoProvider>);

impl OwnCertificate {
    fn of(identity: &Identity, provider: &Arc<CryptoProvider>) -> Arc<Self> {
        Arc::new(Self(identity.clone(), provider.clone()))
    }

    fn current(&self) -> Option<Arc<CertifiedKey>> {
        let (chain, key) = self.0.tls_chain_and_key().ok()?;
        let key = self.1.key_provider.load_private_key(key).ok()?;
        Some(Arc::new(CertifiedKey::new(chain, key)))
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
    /// This process's identity. A joiner has none yet, and a bench renews its certificate without.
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

    /// A certificate that leads to our root, and its issuer, as the one anchor for the check of its
    /// dates and its purpose. Issuing keys end by revocation, so their own dates do not count.
    fn read(
        &self,
        der: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
    ) -> Result<(Certificate, RootCertStore), Error> {
        let root = rest.last().filter(|it| Digest::of_bytes(it) == self.ca);
        let root = root.ok_or(CertificateError::UnknownIssuer)?;
        let certificate = Certificate::from_tls(der, rest);
        let certificate = certificate.map_err(|_| CertificateError::BadEncoding)?;
        Certificate::from_tls(root, &[])
            .and_then(|root| certificate.check_issued_by(&root))
            .map_err(|_| CertificateError::BadSignature)?;
        let mut anchors = RootCertStore::empty();
        anchors.add(match &certificate.issuer {
            Some(issuer) => issuer.clone(),
            None => root.clone().into_owned(),
        })?;
        Ok((certificate, anchors))
    }

    /// The holder's role, and the time to check its certificate at. Our time is a lower bound, and
    /// so is the time of issue under the CA's signature: the later one is nearer the truth.
    fn claims(&self, certificate: &Certificate) -> Result<(Role, UnixTime), Error> {
        let holder = certificate.holder();
        let role = holder.map_err(|_| CertificateError::BadEncoding)?.role;
        let now = self.clock.read().max(certificate.issued()).time;
        // One from before the time was set back is dated ahead, and must still reach its renewal.
        let now = Duration::from_millis(now.max(certificate.issued_at).as_ms());
        Ok((role, UnixTime::since_unix_epoch(now)))
    }

    /// Takes the time and the revocations from a valid certificate. A process that was long switched
    /// off learns from them that its own certificate is due.
    ///
    /// A member under a revoked issuing key is refused. A bench is not, because one that was away
    /// must get its stops even while no quorum can renew its certificate. That certificate counts
    /// for nothing, though: a member serves a bench only if the roster has the key that it proved.
    fn learn_from(&self, certificate: &Certificate, role: Role) -> Result<(), Error> {
        // Without an identity it cannot tell a revoked key, whose thief could set its clock for good.
        let Some(own) = &self.own else {
            return Ok(());
        };
        let is_revoked = match role {
            Role::Control => !own.accept_member(certificate),
            Role::Bench => certificate.generation < own.revoked_before(),
        };
        match (is_revoked, role) {
            (true, Role::Control) => return Err(CertificateError::Revoked.into()),
            (true, Role::Bench) => {}
            (false, _) => {
                self.clock.advance_to(certificate.issued());
            }
        }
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
        let (shown, roots) = self.read(certificate, chain)?;
        let (Role::Control, now) = self.claims(&shown)? else {
            return Err(CertificateError::InvalidPurpose.into());
        };
        let algorithms = self.provider.signature_verification_algorithms.all;
        let parsed = ParsedCertificate::try_from(certificate)?;
        verify_server_cert_signed_by_trust_anchor(&parsed, &roots, &[], now, algorithms)?;
        self.learn_from(&shown, Role::Control)?;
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
        let (shown, roots) = self.read(certificate, chain)?;
        let (role, now) = self.claims(&shown)?;
        let verified =
            WebPkiClientVerifier::builder_with_provider(roots.into(), self.provider.clone())
                .build()
                .map_err(|error| Error::General(error.to_string()))?
                .verify_client_cert(certificate, &[], now)?;
        self.learn_from(&shown, role).map(|()| verified)
    }

    handshake_signatures!();
}

#[cfg(test)]
mod tests {
    use fabric_schemas::{Name, Timestamp};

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
        let (host, host_time) = (ServerName::try_from("any").unwrap(), UnixTime::now());
        for (identity, trusted) in [(&ours, true), (&theirs, false)] {
            let (own, _) = identity.tls_chain_and_key().unwrap();
            let (shown, chain) = (&own[0], [own[1].clone(), ours.ca().der.clone()]);
            let as_server = verifier.verify_server_cert(shown, &chain, &host, &[], host_time);
            let as_client = verifier.verify_client_cert(shown, &chain, host_time);
            assert_eq!((as_server.is_ok(), as_client.is_ok()), (trusted, trusted));
        }
    }
}
