//! A process's own key and certificate.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use ed25519_dalek::SigningKey;
use ed25519_dalek::pkcs8::{DecodePrivateKey, EncodePrivateKey};
use fabric_schemas::ids::random_bytes;
use fabric_schemas::{EndpointId, Name, Timestamp};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};

use super::{Certificate, Peer, Role, key_file};
use crate::LinkError;

const KEY_FILE: &str = "identity.key";
/// Written last: a folder that has it has joined.
const FILE: &str = "identity.json";

/// One Ed25519 key opens links and seals evidence. It never leaves its holder.
#[derive(Clone)]
pub struct Identity(Arc<Parts>);

struct Parts {
    key: SigningKey,
    holder: Peer,
    certificate: Certificate,
    ca: Certificate,
    seeds: Vec<String>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    certificate_pem: String,
    ca_pem: String,
    seeds: Vec<String>,
}

impl Identity {
    pub(crate) fn assemble(
        key: SigningKey,
        certificate_pem: &str,
        ca_pem: &str,
        seeds: Vec<String>,
    ) -> Result<Self, LinkError> {
        let certificate = Certificate::from_pem(certificate_pem)?;
        let ca = Certificate::from_pem(ca_pem)?;
        certificate.check_issued_by(&ca)?;
        let holder = certificate.holder()?;
        if holder.key != key.verifying_key() {
            return Err(LinkError::certificate("it certifies another key"));
        }
        Ok(Self(Arc::new(Parts {
            key,
            holder,
            certificate,
            ca,
            seeds,
        })))
    }

    /// `None` if the folder has not joined a facility.
    pub fn load(dir: &Path) -> Result<Option<Self>, LinkError> {
        let path = dir.join(FILE);
        let Some(stored) = key_file::read_json::<Stored>(&path)? else {
            return Ok(None);
        };
        let key = load_key(dir)?.ok_or("it is missing");
        let key = key.map_err(key_file::damaged(&dir.join(KEY_FILE)))?;
        Self::assemble(key, &stored.certificate_pem, &stored.ca_pem, stored.seeds)
            .map(Some)
            .map_err(key_file::damaged(&path))
    }

    pub fn save(&self, dir: &Path) -> Result<(), LinkError> {
        save_key(dir, &self.0.key)?;
        let stored = Stored {
            certificate_pem: self.certificate_pem().to_owned(),
            ca_pem: self.ca_pem().to_owned(),
            seeds: self.0.seeds.clone(),
        };
        key_file::write_json(dir, FILE, &stored)
    }

    /// The folder's key, made durable before anyone hears of it.
    pub(crate) fn lasting_key(dir: &Path) -> Result<SigningKey, LinkError> {
        load_key(dir)?.map_or_else(|| Self::fresh_key(dir), Ok)
    }

    /// Replaces the key of a folder that has no identity.
    pub(crate) fn fresh_key(dir: &Path) -> Result<SigningKey, LinkError> {
        let key = new_key();
        save_key(dir, &key)?;
        Ok(key)
    }

    pub fn name(&self) -> &Name {
        &self.0.holder.name
    }

    pub fn role(&self) -> Role {
        self.0.holder.role
    }

    pub fn facility(&self) -> &Name {
        &self.0.ca.facility
    }

    pub fn endpoint_id(&self) -> EndpointId {
        EndpointId::of(self.facility())
    }

    pub fn signing_key(&self) -> &SigningKey {
        &self.0.key
    }

    pub fn certificate_pem(&self) -> &str {
        &self.0.certificate.pem
    }

    pub fn ca_pem(&self) -> &str {
        &self.0.ca.pem
    }

    pub fn issued_at(&self) -> Timestamp {
        self.0.certificate.issued_at
    }

    pub fn expires_at(&self) -> Timestamp {
        self.0.certificate.expires_at
    }

    pub(crate) fn ca(&self) -> &Certificate {
        &self.0.ca
    }

    /// The addresses that its join token named.
    pub(crate) fn seeds(&self) -> &[String] {
        &self.0.seeds
    }

    /// The chain includes the CA, of which a joiner has only the fingerprint.
    pub(super) fn tls_chain(&self) -> Vec<CertificateDer<'static>> {
        vec![self.0.certificate.der.clone(), self.0.ca.der.clone()]
    }

    pub(super) fn tls_key(&self) -> Result<PrivateKeyDer<'static>, LinkError> {
        let der = self.0.key.to_pkcs8_der().map_err(LinkError::certificate)?;
        Ok(PrivatePkcs8KeyDer::from(der.as_bytes().to_vec()).into())
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} of {}", self.role(), self.name(), self.facility())
    }
}

pub(super) fn new_key() -> SigningKey {
    SigningKey::from_bytes(&random_bytes())
}

fn load_key(dir: &Path) -> Result<Option<SigningKey>, LinkError> {
    let path = dir.join(KEY_FILE);
    key_file::read(&path)?
        .map(|pem| SigningKey::from_pkcs8_pem(&pem).map_err(key_file::damaged(&path)))
        .transpose()
}

fn save_key(dir: &Path, key: &SigningKey) -> Result<(), LinkError> {
    let pem = key.to_pkcs8_pem(Default::default());
    key_file::write(dir, KEY_FILE, &pem.map_err(LinkError::certificate)?)
}
