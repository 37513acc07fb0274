//! What a certificate says. The subject's O is the facility, OU the role and CN the name.
//! A member's dnQualifier is its generation. The generationQualifier is the era of the facility's
//! time in which it was issued, unless that is 0.

use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ed25519_dalek::VerifyingKey;
use ed25519_dalek::pkcs8::DecodePublicKey;
use fabric_proto::Role;
use fabric_schemas::time::FacilityTime;
use fabric_schemas::{Digest, Name, Timestamp};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::oid_registry::{OID_X509_DN_QUALIFIER, OID_X509_GENERATION_QUALIFIER};
use x509_parser::prelude::{ASN1Time, AttributeTypeAndValue, X509Certificate};

use crate::TrustError;

/// The holder of a certificate from this facility's CA.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub name: Name,
    pub role: Role,
    pub key: VerifyingKey,
    pub certificate_pem: String,
}

/// A certificate of the facility: the CA's or a holder's. Parsing one verifies nothing.
#[derive(Clone, Debug)]
pub struct Certificate {
    pub der: CertificateDer<'static>,
    pub pem: String,
    pub facility: Name,
    pub issued_at: Timestamp,
    pub expires_at: Timestamp,
    era: u64,
    /// Of a member: when its cluster was restored from a backup. Zero if it never was.
    pub generation: Timestamp,
}

impl Certificate {
    pub fn from_pem(pem: &str) -> Result<Self, TrustError> {
        let der = CertificateDer::from_pem_slice(pem.as_bytes());
        Self::from_der(&der.map_err(TrustError::certificate)?)
    }

    pub fn from_der(der: &CertificateDer<'_>) -> Result<Self, TrustError> {
        let parsed = parse(der)?;
        let time = |time: ASN1Time| {
            let seconds = u64::try_from(time.timestamp()).unwrap_or(0);
            Timestamp::from_ms(seconds.saturating_mul(1000))
        };
        let generation = parsed.subject().iter_by_oid(&OID_X509_DN_QUALIFIER);
        let era = (parsed.subject()).iter_by_oid(&OID_X509_GENERATION_QUALIFIER);
        Ok(Self {
            era: attribute(era, "era").unwrap_or_default(),
            facility: attribute(parsed.subject().iter_organization(), "facility")?,
            issued_at: time(parsed.validity().not_before),
            expires_at: time(parsed.validity().not_after),
            generation: attribute(generation, "generation").unwrap_or_default(),
            pem: to_pem(der),
            der: der.clone().into_owned(),
        })
    }

    pub fn fingerprint(&self) -> Digest {
        Digest::of_bytes(&self.der)
    }

    /// A time that the facility is known to have reached.
    pub fn issued(&self) -> FacilityTime {
        FacilityTime {
            era: self.era,
            time: self.issued_at,
        }
    }

    /// A third of its life has passed, which leaves the rest for whatever goes wrong. Or the
    /// facility's time has been set since, so its dates may be wrong.
    pub fn is_due(&self, now: impl Into<FacilityTime>) -> bool {
        let third = self.expires_at.since(self.issued_at) / 3;
        let due = FacilityTime {
            era: self.era,
            time: self.issued_at.plus(third),
        };
        now.into() >= due
    }

    pub fn holder(&self) -> Result<Peer, TrustError> {
        let parsed = parse(&self.der)?;
        let key = VerifyingKey::from_public_key_der(parsed.public_key().raw);
        Ok(Peer {
            name: attribute(parsed.subject().iter_common_name(), "name")?,
            role: attribute(parsed.subject().iter_organizational_unit(), "role")?,
            key: key.map_err(TrustError::certificate)?,
            certificate_pem: self.pem.clone(),
        })
    }

    pub fn check_issued_by(&self, ca: &Self) -> Result<(), TrustError> {
        parse(&self.der)?
            .verify_signature(Some(parse(&ca.der)?.public_key()))
            .map_err(|_| TrustError::certificate("the facility's CA did not issue it"))
    }
}

fn parse(der: &[u8]) -> Result<X509Certificate<'_>, TrustError> {
    let (_, parsed) = x509_parser::parse_x509_certificate(der).map_err(TrustError::certificate)?;
    Ok(parsed)
}

fn attribute<'a, T: FromStr>(
    mut values: impl Iterator<Item = &'a AttributeTypeAndValue<'a>>,
    meaning: &str,
) -> Result<T, TrustError> {
    values
        .next()
        .and_then(|value| value.as_str().ok()?.parse().ok())
        .ok_or_else(|| TrustError::certificate(format!("its subject has no {meaning}")))
}

fn to_pem(der: &[u8]) -> String {
    // 48 bytes make one line of 64 characters.
    let lines: Vec<String> = der.chunks(48).map(|line| BASE64.encode(line)).collect();
    let body = lines.join("\n");
    format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n")
}
