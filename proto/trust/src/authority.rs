//! The issuing key, with which members certify each other and the benches.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ed25519_dalek::VerifyingKey;
use fabric_evidence::signer::Signer;
use fabric_proto::Role;
use fabric_schemas::ids::random_bytes;
use fabric_schemas::time::FacilityTime;
use fabric_schemas::{Digest, Name, Timestamp};
use rcgen::{
    CertificateParams, DnType, ExtendedKeyUsagePurpose, Issuer, KeyPair, KeyUsagePurpose,
    PublicKeyData, SerialNumber, SignatureAlgorithm,
};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use crate::identity::{self, Invitation};
use crate::{BackupRecipient, Certificate, Identity, RootKey, TrustError, key_file};

pub(crate) const YEAR_S: u64 = 31_557_600;
const CERTIFICATE_LIFE: Duration = Duration::from_secs(YEAR_S);
const DN_QUALIFIER: [u64; 4] = [2, 5, 4, 46];
const GENERATION_QUALIFIER: [u64; 4] = [2, 5, 4, 44];
const SERIAL_NUMBER: [u64; 4] = [2, 5, 4, 5];

/// Every control member holds it. In a facility from the first release it is the root key itself,
/// until the first rotation.
#[derive(Clone)]
pub struct Authority {
    key: Arc<IssuingKey>,
    revoked_before: Timestamp,
}

struct IssuingKey {
    ca: Certificate,
    certificate: Certificate,
    issuer: Issuer<'static, KeyPair>,
    generation: Timestamp,
    /// None if it is the root key.
    recipient: Option<BackupRecipient>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    /// The first release wrote none: `certificate_pem` was the root's.
    ca_pem: Option<String>,
    certificate_pem: String,
    key_pem: String,
}

impl Authority {
    pub const FILE: &str = "authority.json";

    /// The issuing key of a facility whose root key nobody keeps.
    pub fn create(facility: &Name, now: Timestamp) -> Result<Self, TrustError> {
        RootKey::create(facility, now).map(|(_, authority)| authority)
    }

    /// Checks that the root certified the key, or that it is the root key.
    pub fn from_pem(
        ca_pem: &str,
        certificate_pem: &str,
        key_pem: &str,
    ) -> Result<Self, TrustError> {
        let ca = Certificate::root_in(ca_pem)?;
        let certificate = Certificate::from_pem(certificate_pem)?;
        let (generation, recipient) = if certificate.der == ca.der {
            (Timestamp::default(), None)
        } else {
            let (date, comment) = certificate.as_issuer_under(&ca)?;
            (date, Some(BackupRecipient::parse(&comment)?))
        };
        let key = IssuingKey {
            issuer: issuer_of(&certificate, key_pem)?,
            ca,
            certificate,
            generation,
            recipient,
        };
        Ok(Self {
            key: Arc::new(key),
            revoked_before: Timestamp::default(),
        })
    }

    /// The same key, whose certificates say that issuing keys of an earlier date are revoked.
    pub fn revoking_before(self, revoked_before: Timestamp) -> Self {
        Self {
            revoked_before,
            ..self
        }
    }

    pub fn load(dir: &Path) -> Result<Option<Self>, TrustError> {
        let path = dir.join(Self::FILE);
        let read = |stored: Stored| {
            let ca_pem = stored.ca_pem.as_ref().unwrap_or(&stored.certificate_pem);
            Self::from_pem(ca_pem, &stored.certificate_pem, &stored.key_pem)
        };
        let authority = key_file::read_json(&path)?.map(read).transpose();
        authority.map_err(key_file::damaged(&path))
    }

    pub fn save(&self, dir: &Path) -> Result<(), TrustError> {
        let stored = Stored {
            ca_pem: Some(self.ca_pem().to_owned()),
            certificate_pem: self.certificate_pem().to_owned(),
            key_pem: self.key_pem(),
        };
        key_file::write_json(dir, Self::FILE, &stored)
    }

    pub fn ca_pem(&self) -> &str {
        &self.key.ca.pem
    }

    pub fn certificate_pem(&self) -> &str {
        &self.key.certificate.pem
    }

    pub fn key_pem(&self) -> String {
        self.key.issuer.key().serialize_pem()
    }

    /// The SHA-256 of the root's certificate.
    pub fn fingerprint(&self) -> Digest {
        self.key.ca.fingerprint()
    }

    pub fn facility(&self) -> &Name {
        &self.key.ca.facility
    }

    /// The key's date. A later one outranks an earlier one.
    pub fn generation(&self) -> Timestamp {
        self.key.generation
    }

    pub fn revoked_before(&self) -> Timestamp {
        self.revoked_before
    }

    /// None while the members hold the root key, since nobody else could open a backup.
    pub fn backup_recipient(&self) -> Option<&BackupRecipient> {
        self.key.recipient.as_ref()
    }

    pub fn is_root(&self) -> bool {
        self.key.recipient.is_none()
    }

    /// A certificate for `key`, followed by the issuing key's, as PEM.
    pub fn issue(
        &self,
        role: Role,
        name: &Name,
        key: &VerifyingKey,
        now: impl Into<FacilityTime>,
    ) -> Result<String, TrustError> {
        self.issue_as(role, name, key, key, now.into())
    }

    /// `listed` is the key under which the roster has the holder.
    pub(crate) fn issue_as(
        &self,
        role: Role,
        name: &Name,
        listed: &VerifyingKey,
        key: &VerifyingKey,
        FacilityTime { era, time }: FacilityTime,
    ) -> Result<String, TrustError> {
        let mut params = params(self.facility(), name.as_str(), time, CERTIFICATE_LIFE)?;
        let subject = &mut params.distinguished_name;
        subject.push(DnType::OrganizationalUnitName, role.to_string());
        if self.revoked_before != Timestamp::default() {
            let date = self.revoked_before.to_string();
            subject.push(DnType::from_oid(&DN_QUALIFIER), date);
        }
        if era > 0 {
            subject.push(DnType::from_oid(&GENERATION_QUALIFIER), era.to_string());
        }
        if listed != key {
            let listed = Signer(*listed).to_string();
            subject.push(DnType::from_oid(&SERIAL_NUMBER), listed);
        }
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.insert_extended_key_usage(ExtendedKeyUsagePurpose::ClientAuth);
        if role == Role::Control {
            params.insert_extended_key_usage(ExtendedKeyUsagePurpose::ServerAuth);
        }
        let issued = params.signed_by(&SubjectKey(key), &self.key.issuer);
        let issued = issued.map_err(TrustError::certificate)?.pem();
        Ok(match self.is_root() {
            true => issued,
            false => issued + self.certificate_pem(),
        })
    }

    /// Whether the certificate is due, is from an earlier key, or does not tell of the latest revocation.
    pub(crate) fn would_renew(&self, certificate: &Certificate, now: FacilityTime) -> bool {
        certificate.is_due(now)
            || certificate.generation < self.generation()
            || certificate.revoked_before < self.revoked_before
    }

    /// A successor of a bench's certificate, if it needs one. The key stays, and so does its chain.
    pub fn renew(
        &self,
        certificate_pem: &str,
        now: FacilityTime,
    ) -> Result<Option<String>, TrustError> {
        let certificate = Certificate::from_pem(certificate_pem)?;
        if !self.would_renew(&certificate, now) {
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
        let invitation = Invitation::default();
        Identity::assemble(key, None, &certificate_pem, self.ca_pem(), invitation)
    }
}

pub(crate) fn issuer_of(
    certificate: &Certificate,
    key_pem: &str,
) -> Result<Issuer<'static, KeyPair>, TrustError> {
    let key = KeyPair::from_pem(key_pem).map_err(TrustError::certificate)?;
    if key.public_key_raw() != certificate.public_key()? {
        return Err(TrustError::certificate("it certifies another key"));
    }
    Issuer::from_ca_cert_der(&certificate.der, key).map_err(TrustError::certificate)
}

pub(crate) fn params(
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
