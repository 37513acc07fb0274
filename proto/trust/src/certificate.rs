//! What a certificate says. The subject's O is the facility, OU the role and CN the name. Its
//! dnQualifier is the date before which issuing keys are revoked. The generationQualifier is the era
//! of the facility's time in which it was issued, unless that is 0. A member's serialNumber is the
//! key under which the roster lists it, if it certifies another.

use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use ed25519_dalek::VerifyingKey;
use ed25519_dalek::pkcs8::DecodePublicKey;
use fabric_evidence::{Issuance, certified_key, is_issuer_under, signer::Signer};
use fabric_proto::Role;
use fabric_schemas::time::FacilityTime;
use fabric_schemas::{Digest, Name, Timestamp};
use rustls::SignatureScheme;
use rustls::crypto::ring;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::extensions::ParsedExtension;
use x509_parser::oid_registry::{OID_X509_GENERATION_QUALIFIER, OID_X509_SERIALNUMBER};
use x509_parser::prelude::{ASN1Time, AttributeTypeAndValue, X509Certificate};

use crate::TrustError;

/// The holder of a certificate from this facility's CA.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    pub name: Name,
    pub role: Role,
    /// The key under which the roster lists it.
    pub key: VerifyingKey,
    pub certificate_pem: String,
}

/// A certificate of the facility: the root's, an issuing key's or a holder's. Parsing one verifies nothing.
#[derive(Clone, Debug)]
pub struct Certificate {
    pub der: CertificateDer<'static>,
    /// Its issuing key's, unless the root key issued it.
    pub issuer: Option<CertificateDer<'static>>,
    /// Both of these. For the root, all of `ca.pem`.
    pub pem: String,
    pub facility: Name,
    pub issued_at: Timestamp,
    pub expires_at: Timestamp,
    era: u64,
    /// The date of its issuing key.
    pub generation: Timestamp,
    /// It says that earlier generations are revoked.
    pub revoked_before: Timestamp,
}

impl Certificate {
    pub fn from_pem(pem: &str) -> Result<Self, TrustError> {
        match &decode(pem)?[..] {
            [der] => Self::from_der(der, None),
            [der, issuer] => Self::from_der(der, Some(issuer)),
            _ => Err(TrustError::certificate("it is not one or two certificates")),
        }
    }

    /// The root's certificate is the last in `ca.pem`.
    pub fn root_in(ca_pem: &str) -> Result<Self, TrustError> {
        let der = decode(ca_pem)?.pop();
        let der = der.ok_or_else(|| TrustError::certificate("it holds no certificate"))?;
        Ok(Self {
            pem: ca_pem.to_owned(),
            ..Self::from_der(&der, None)?
        })
    }

    /// `rest` is what follows the holder's certificate in a TLS handshake. It ends with the root's.
    pub fn from_tls(der: &CertificateDer, rest: &[CertificateDer]) -> Result<Self, TrustError> {
        Self::from_der(der, rest.first().filter(|_| rest.len() > 1))
    }

    fn from_der(der: &CertificateDer, issuer: Option<&CertificateDer>) -> Result<Self, TrustError> {
        let parsed = parse(der)?;
        let time = |time: ASN1Time| {
            let seconds = u64::try_from(time.timestamp()).unwrap_or(0);
            Timestamp::from_ms(seconds.saturating_mul(1000))
        };
        let issuance = match issuer {
            Some(issuer) => Issuance::of(&parsed, &parse(issuer)?),
            // In the first release members held the root key, and only a restore began a generation.
            None => Issuance {
                generation: Issuance::claimed_by(&parsed),
                revoked_before: Issuance::claimed_by(&parsed),
            },
        };
        let era = (parsed.subject()).iter_by_oid(&OID_X509_GENERATION_QUALIFIER);
        Ok(Self {
            era: attribute(era, "era").unwrap_or_default(),
            facility: attribute(parsed.subject().iter_organization(), "facility")?,
            issued_at: time(parsed.validity().not_before),
            expires_at: time(parsed.validity().not_after),
            generation: issuance.generation,
            revoked_before: issuance.revoked_before,
            pem: to_pem(der) + &issuer.map(|it| to_pem(it)).unwrap_or_default(),
            issuer: issuer.map(|it| it.clone().into_owned()),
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
        let subject = parsed.subject();
        let role = attribute(subject.iter_organizational_unit(), "role")?;
        // A bench is known by the very key that it proves, so no issuing key can pose as one.
        let key = match attribute(subject.iter_by_oid(&OID_X509_SERIALNUMBER), "listed key") {
            Ok(Signer(listed)) if role == Role::Control => listed,
            _ => self.key()?,
        };
        Ok(Peer {
            name: attribute(subject.iter_common_name(), "name")?,
            role,
            key,
            certificate_pem: self.pem.clone(),
        })
    }

    /// The key that a holder's certificate certifies.
    pub fn key(&self) -> Result<VerifyingKey, TrustError> {
        let key = VerifyingKey::from_public_key_der(parse(&self.der)?.public_key().raw);
        key.map_err(TrustError::certificate)
    }

    /// For a holder's certificate. It checks no dates.
    pub fn check_issued_by(&self, ca: &Self) -> Result<(), TrustError> {
        certified_key(&self.pem, &ca.pem)
            .map(drop)
            .map_err(|_| TrustError::certificate("the facility's CA did not issue it"))
    }

    /// For the root's certificate: whether this is [`RootKey::sign`](crate::RootKey::sign) of the message.
    pub fn has_signed(&self, message: &[u8], signature: &[u8]) -> bool {
        #[allow(deprecated, reason = "ring is the one provider of the whole tree")]
        let schemes = ring::default_provider().signature_verification_algorithms;
        let mut schemes = schemes.mapping.iter();
        let p256 = schemes.find(|(it, _)| *it == SignatureScheme::ECDSA_NISTP256_SHA256);
        let algorithm = p256.and_then(|(_, algorithms)| algorithms.first());
        (algorithm.zip(self.public_key().ok()))
            .is_some_and(|(it, key)| it.verify_signature(&key, message, signature).is_ok())
    }

    pub(crate) fn public_key(&self) -> Result<Vec<u8>, TrustError> {
        let parsed = parse(&self.der)?;
        Ok(parsed.public_key().subject_public_key.data.to_vec())
    }

    /// For an issuing key's certificate under this root: its date, and its comment.
    pub(crate) fn as_issuer_under(&self, root: &Self) -> Result<(Timestamp, String), TrustError> {
        let parsed = parse(&self.der)?;
        if !is_issuer_under(&parsed, &parse(&root.der)?) {
            let cause = "this facility's root key did not certify the issuing key";
            return Err(TrustError::certificate(cause));
        }
        let mut extensions = parsed.extensions().iter();
        let comment = extensions.find_map(|it| match it.parsed_extension() {
            ParsedExtension::NsCertComment(comment) => Some(*comment),
            _ => None,
        });
        let comment = comment.unwrap_or_default().to_owned();
        Ok((Issuance::date_of(&parsed), comment))
    }
}

fn decode(pem: &str) -> Result<Vec<CertificateDer<'static>>, TrustError> {
    let all: Result<_, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    all.map_err(TrustError::certificate)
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
