//! A process's own key and certificate.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ed25519_dalek::SigningKey;
use ed25519_dalek::pkcs8::{DecodePrivateKey, EncodePrivateKey};
use fabric_proto::Role;
use fabric_schemas::ids::random_bytes;
use fabric_schemas::time::FacilityTime;
use fabric_schemas::{EndpointId, Name, Timestamp};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::{Certificate, JoinToken, Peer, TrustError, key_file, spare};

const SAVE_AGAIN_AFTER: Duration = Duration::from_secs(60);

/// One Ed25519 key opens links and seals evidence. It never leaves its holder.
#[derive(Clone)]
pub struct Identity(Arc<Inner>);

struct Inner {
    key: SigningKey,
    holder: Peer,
    ca: Certificate,
    invitation: Invitation,
    current: watch::Sender<Current>,
}

/// What a process keeps of its join token.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Invitation {
    pub seeds: Vec<String>,
    pub invited_at: Timestamp,
}

/// The part of an identity that changes while the process runs.
struct Current {
    certificate: Certificate,
    /// When the facility was last restored from a backup, by the newest member's certificate seen.
    /// Members of older generations were left behind by that restore, and are refused.
    generation: Timestamp,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    certificate_pem: String,
    ca_pem: String,
    generation: Timestamp,
    #[serde(flatten)]
    invitation: Invitation,
}

impl Identity {
    pub const KEY_FILE: &str = "identity.key";
    /// Written last: a folder that has it has joined.
    pub const FILE: &str = "identity.json";

    pub(crate) fn assemble(
        key: SigningKey,
        certificate_pem: &str,
        ca_pem: &str,
        invitation: Invitation,
    ) -> Result<Self, TrustError> {
        let ca = Certificate::from_pem(ca_pem)?;
        let certificate = check_certificate(&key, certificate_pem, &ca)?;
        Ok(Self(Arc::new(Inner {
            holder: certificate.holder()?,
            current: watch::Sender::new(Current {
                generation: certificate.generation,
                certificate,
            }),
            key,
            ca,
            invitation,
        })))
    }

    /// The same process under another key.
    pub fn with_key(&self, key: SigningKey, certificate_pem: &str) -> Result<Self, TrustError> {
        Self::assemble(
            key,
            certificate_pem,
            self.ca_pem(),
            self.0.invitation.clone(),
        )
    }

    /// `None` if the folder has not joined a facility.
    pub fn load(dir: &Path) -> Result<Option<Self>, TrustError> {
        let path = dir.join(Self::FILE);
        let Some(stored) = key_file::read_json::<Stored>(&path)? else {
            return Ok(None);
        };
        let key = load_key(dir)?.ok_or("it is missing");
        let key = key.map_err(key_file::damaged(&dir.join(Self::KEY_FILE)))?;
        let identity = Self::assemble(
            key,
            &stored.certificate_pem,
            &stored.ca_pem,
            stored.invitation,
        );
        let identity = identity.map_err(key_file::damaged(&path))?;
        identity.accept_generation(stored.generation);
        Ok(Some(identity))
    }

    pub fn save(&self, dir: &Path) -> Result<(), TrustError> {
        save_key(dir, &self.0.key)?;
        self.save_current(dir)
    }

    /// Repairs its files in `dir`, or their spare copies.
    pub fn mend_files(&self, dir: &Path) -> Result<(), TrustError> {
        let files = [Self::KEY_FILE, Self::FILE];
        spare::mend_key(dir, &files, Self::load, |to| self.save(to))
    }

    fn save_current(&self, dir: &Path) -> Result<(), TrustError> {
        let generation = self.0.current.borrow().generation;
        let stored = Stored {
            certificate_pem: self.certificate_pem(),
            ca_pem: self.ca_pem().to_owned(),
            generation,
            invitation: self.0.invitation.clone(),
        };
        key_file::write_json(dir, Self::FILE, &stored)
    }

    /// Saves each new certificate and generation from the moment of this call. It never ends.
    pub fn keep_saved(&self, dir: &Path) -> impl Future<Output = ()> + use<> {
        let (identity, dir, mut changes) =
            (self.clone(), dir.to_owned(), self.0.current.subscribe());
        async move {
            while changes.changed().await.is_ok() {
                let (identity, dir) = (identity.clone(), dir.clone());
                if let Ok(Err(error)) = spawn_blocking(move || identity.save_current(&dir)).await {
                    tracing::error!(%error, "a new certificate or generation could not be saved");
                    sleep(SAVE_AGAIN_AFTER).await;
                    changes.mark_changed();
                }
            }
        }
    }

    /// Uses this certificate from now on, if it is newer. The key stays, and so does its chain.
    pub fn adopt(&self, certificate_pem: &str) -> Result<(), TrustError> {
        let certificate = check_certificate(&self.0.key, certificate_pem, &self.0.ca)?;
        if certificate.issued() > self.issued() {
            tracing::info!(until = %certificate.expires_at, "the certificate has been renewed");
            self.0
                .current
                .send_modify(|current| current.certificate = certificate);
        }
        Ok(())
    }

    /// Remembers a member's generation if it is the newest. False if it is older than one seen.
    pub fn accept_generation(&self, generation: Timestamp) -> bool {
        self.0.current.send_if_modified(|current| {
            let is_newer = generation > current.generation;
            current.generation = current.generation.max(generation);
            is_newer
        });
        generation >= self.0.current.borrow().generation
    }

    /// Waits until a member shows a later generation than this one, and gives that.
    pub async fn await_later_generation(&self, generation: Timestamp) -> Timestamp {
        let mut changes = self.0.current.subscribe();
        let later = changes
            .wait_for(|current| current.generation > generation)
            .await;
        later.map_or(generation, |current| current.generation)
    }

    /// The key is on disk before a member certifies it, so an interrupted join can be repeated.
    pub fn load_or_create_key(dir: &Path) -> Result<SigningKey, TrustError> {
        load_key(dir)?.map_or_else(|| Self::create_key(dir), Ok)
    }

    /// Replaces the key of a folder that has no identity.
    pub fn create_key(dir: &Path) -> Result<SigningKey, TrustError> {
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

    pub fn certificate_pem(&self) -> String {
        self.certificate().pem
    }

    pub fn ca_pem(&self) -> &str {
        &self.0.ca.pem
    }

    pub fn issued_at(&self) -> Timestamp {
        self.certificate().issued_at
    }

    /// A time that the facility is known to have reached.
    pub fn issued(&self) -> FacilityTime {
        self.certificate().issued()
    }

    pub fn expires_at(&self) -> Timestamp {
        self.certificate().expires_at
    }

    pub fn is_due(&self, now: impl Into<FacilityTime>) -> bool {
        self.certificate().is_due(now)
    }

    /// The generation in a member's own certificate.
    pub fn generation(&self) -> Timestamp {
        self.certificate().generation
    }

    /// Whether the token names this facility, role and name.
    pub fn is_named_by(&self, token: &JoinToken) -> bool {
        (token.ca, token.role, &token.name) == (self.ca().fingerprint(), self.role(), self.name())
    }

    /// Whether the token was issued after the one that it joined with. The facility's time may have
    /// been set back since that one, and its certificate is then the earlier of the two.
    pub fn predates(&self, token: &JoinToken) -> bool {
        token.issued_at != self.invited_at()
            && (token.issued_at > self.invited_at()
                || self.issued().era > 0 && token.issued_at > self.issued_at())
    }

    /// When the token that it joined with was issued.
    pub fn invited_at(&self) -> Timestamp {
        self.0.invitation.invited_at
    }

    fn certificate(&self) -> Certificate {
        self.0.current.borrow().certificate.clone()
    }

    pub fn ca(&self) -> &Certificate {
        &self.0.ca
    }

    /// The addresses that its join token named.
    pub fn seeds(&self) -> &[String] {
        &self.0.invitation.seeds
    }

    /// The chain includes the CA, of which a joiner has only the fingerprint.
    pub fn tls_chain(&self) -> Vec<CertificateDer<'static>> {
        vec![self.certificate().der, self.0.ca.der.clone()]
    }

    pub fn tls_key(&self) -> Result<PrivateKeyDer<'static>, TrustError> {
        let der = self.0.key.to_pkcs8_der().map_err(TrustError::certificate)?;
        Ok(PrivatePkcs8KeyDer::from(der.as_bytes().to_vec()).into())
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} of {}", self.role(), self.name(), self.facility())
    }
}

fn check_certificate(
    key: &SigningKey,
    pem: &str,
    ca: &Certificate,
) -> Result<Certificate, TrustError> {
    let certificate = Certificate::from_pem(pem)?;
    certificate.check_issued_by(ca)?;
    if certificate.holder()?.key != key.verifying_key() {
        return Err(TrustError::certificate("it certifies another key"));
    }
    Ok(certificate)
}

pub(super) fn new_key() -> SigningKey {
    SigningKey::from_bytes(&random_bytes())
}

fn load_key(dir: &Path) -> Result<Option<SigningKey>, TrustError> {
    let path = dir.join(Identity::KEY_FILE);
    key_file::read(&path)?
        .map(|pem| SigningKey::from_pkcs8_pem(&pem).map_err(key_file::damaged(&path)))
        .transpose()
}

fn save_key(dir: &Path, key: &SigningKey) -> Result<(), TrustError> {
    let pem = key.to_pkcs8_pem(Default::default());
    key_file::write(
        dir,
        Identity::KEY_FILE,
        &pem.map_err(TrustError::certificate)?,
    )
}
