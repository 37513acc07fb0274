//! The facility's certificate authority.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ed25519_dalek::VerifyingKey;
use fabric_proto::Role;
use fabric_schemas::ids::random_bytes;
use fabric_schemas::time::FacilityTime;
use fabric_schemas::{Digest, Name, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, PublicKeyData, SerialNumber, SignatureAlgorithm,
};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use crate::identity::{self, Invitation};
use crate::{Certificate, Identity, TrustError, key_file};

const YEAR_S: u64 = 31_557_600;
const CA_LIFE: Duration = Duration::from_secs(50 * YEAR_S);
const CERTIFICATE_LIFE: Duration = Duration::from_secs(YEAR_S);
const DN_QUALIFIER: [u64; 4] = [2, 5, 4, 46];
const GENERATION_QUALIFIER: [u64; 4] = [2, 5, 4, 44];
/// The start of 2025. A facility founded on an unset clock would expire when the clock is set.
const EARLIEST_FOUNDING_MS: u64 = 1_735_689_600_000;

/// Every control member holds it. Its key is P-256, which every X.509 library verifies.
#[derive(Clone)]
pub struct Authority {
    certificate: Arc<Certificate>,
    issuer: Arc<Issuer<'static, KeyPair>>,
    generation: Timestamp,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    certificate_pem: String,
    key_pem: String,
}

impl Authority {
    pub const FILE: &str = "authority.json";

    pub fn create(facility: &Name, now: Timestamp) -> Result<Self, TrustError> {
        if now.as_ms() < EARLIEST_FOUNDING_MS {
            return Err(TrustError::ClockUnset(now));
        }
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256);
        let key = key.map_err(TrustError::certificate)?;
        let mut params = params(facility, "Labfabric facility CA", now, CA_LIFE)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let certificate = params.self_signed(&key).map_err(TrustError::certificate)?;
        Self::from_pem(&certificate.pem(), &key.serialize_pem())
    }

    pub fn from_pem(certificate_pem: &str, key_pem: &str) -> Result<Self, TrustError> {
        let issuer = KeyPair::from_pem(key_pem)
            .and_then(|key| Issuer::from_ca_cert_pem(certificate_pem, key))
            .map_err(TrustError::certificate)?;
        Ok(Self {
            certificate: Arc::new(Certificate::from_pem(certificate_pem)?),
            issuer: Arc::new(issuer),
            generation: Timestamp::default(),
        })
    }

    /// The same authority, certifying members of this generation.
    pub fn in_generation(self, generation: Timestamp) -> Self {
        Self { generation, ..self }
    }

    pub fn load(dir: &Path) -> Result<Option<Self>, TrustError> {
        let path = dir.join(Self::FILE);
        key_file::read_json(&path)?
            .map(|stored: Stored| Self::from_pem(&stored.certificate_pem, &stored.key_pem))
            .transpose()
            .map_err(key_file::damaged(&path))
    }

    pub fn save(&self, dir: &Path) -> Result<(), TrustError> {
        let stored = Stored {
            certificate_pem: self.ca_pem().to_owned(),
            key_pem: self.key_pem(),
        };
        key_file::write_json(dir, Self::FILE, &stored)
    }

    pub fn ca_pem(&self) -> &str {
        &self.certificate.pem
    }

    pub fn key_pem(&self) -> String {
        self.issuer.key().serialize_pem()
    }

    /// The SHA-256 of the CA's certificate.
    pub fn fingerprint(&self) -> Digest {
        self.certificate.fingerprint()
    }

    pub fn facility(&self) -> &Name {
        &self.certificate.facility
    }

    /// A certificate for `key`, as PEM.
    pub fn issue(
        &self,
        role: Role,
        name: &Name,
        key: &VerifyingKey,
        now: impl Into<FacilityTime>,
    ) -> Result<String, TrustError> {
        let FacilityTime { era, time } = now.into();
        let mut params = params(self.facility(), name.as_str(), time, CERTIFICATE_LIFE)?;
        let subject = &mut params.distinguished_name;
        subject.push(DnType::OrganizationalUnitName, role.to_string());
        if role == Role::Control && self.generation != Timestamp::default() {
            subject.push(DnType::from_oid(&DN_QUALIFIER), self.generation.to_string());
        }
        if era > 0 {
            subject.push(DnType::from_oid(&GENERATION_QUALIFIER), era.to_string());
        }
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.insert_extended_key_usage(ExtendedKeyUsagePurpose::ClientAuth);
        if role == Role::Control {
            params.insert_extended_key_usage(ExtendedKeyUsagePurpose::ServerAuth);
        }
        let issued = params.signed_by(&SubjectKey(key), &self.issuer);
        Ok(issued.map_err(TrustError::certificate)?.pem())
    }

    /// A successor of this certificate, if it is due for one.
    pub fn renew(
        &self,
        certificate_pem: &str,
        now: FacilityTime,
    ) -> Result<Option<String>, TrustError> {
        let certificate = Certificate::from_pem(certificate_pem)?;
        if !certificate.is_due(now) {
            return Ok(None);
        }
        let holder = certificate.holder()?;
        self.issue(holder.role, &holder.name, &holder.key, now)
            .map(Some)
    }

    /// A new key and its certificate, for a holder on the CA's own host.
    pub fn enrol(
        &self,
        role: Role,
        name: &Name,
        now: impl Into<FacilityTime>,
    ) -> Result<Identity, TrustError> {
        let key = identity::new_key();
        let certificate_pem = self.issue(role, name, &key.verifying_key(), now)?;
        Identity::assemble(key, &certificate_pem, self.ca_pem(), Invitation::default())
    }
}

fn params(
    facility: &Name,
    common_name: &str,
    now: Timestamp,
    life: Duration,
) -> Result<CertificateParams, TrustError> {
    let date = |time: Timestamp| {
        OffsetDateTime::from_unix_timestamp((time.as_ms() / 1000).cast_signed())
            .map_err(TrustError::certificate)
    };
    let mut params = CertificateParams::default();
    let subject = &mut params.distinguished_name;
    subject.push(DnType::CommonName, common_name);
    subject.push(DnType::OrganizationName, facility.as_str());
    params.serial_number = Some(SerialNumber::from_slice(&random_bytes::<16>()));
    params.not_before = date(now)?;
    params.not_after = date(now.plus(life))?;
    Ok(params)
}

struct SubjectKey<'a>(&'a VerifyingKey);

impl PublicKeyData for SubjectKey<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ED25519
    }
}
