//! A process's own key and certificate.

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ed25519_dalek::SigningKey;
use ed25519_dalek::pkcs8::{DecodePrivateKey, EncodePrivateKey};
use fabric_proto::Role;
use fabric_schemas::ids::random_bytes;
use fabric_schemas::{EndpointId, Name, Timestamp};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::{Certificate, JoinToken, Peer, TrustError, key_file};

const KEY_FILE: &str = "identity.key";
/// Written last: a folder that has it has joined.
const FILE: &str = "identity.json";
const SAVE_AGAIN_AFTER: Duration = Duration::from_secs(60);

/// One Ed25519 key opens links and seals evidence. It never leaves its holder.
#[derive(Clone)]
pub struct Identity(Arc<Parts>);

struct Parts {
    key: SigningKey,
    holder: Peer,
    ca: Certificate,
    admitted: Admitted,
    standing: watch::Sender<Standing>,
}

/// What it keeps of its join token.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Admitted {
    pub seeds: Vec<String>,
    pub invited_at: Timestamp,
}

/// The part that changes while the process runs.
struct Standing {
    certificate: Certificate,
    /// The newest that any member's certificate has shown. Members of older ones are shut out.
    generation: Timestamp,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    certificate_pem: String,
    ca_pem: String,
    generation: Timestamp,
    #[serde(flatten)]
    admitted: Admitted,
}

impl Identity {
    pub(crate) fn assemble(
        key: SigningKey,
        certificate_pem: &str,
        ca_pem: &str,
        admitted: Admitted,
    ) -> Result<Self, TrustError> {
        let ca = Certificate::from_pem(ca_pem)?;
        let certificate = certifying(&key, certificate_pem, &ca)?;
        Ok(Self(Arc::new(Parts {
            holder: certificate.holder()?,
            standing: watch::Sender::new(Standing {
                generation: certificate.generation,
                certificate,
            }),
            key,
            ca,
            admitted,
        })))
    }

    /// `None` if the folder has not joined a facility.
    pub fn load(dir: &Path) -> Result<Option<Self>, TrustError> {
        let path = dir.join(FILE);
        let Some(stored) = key_file::read_json::<Stored>(&path)? else {
            return Ok(None);
        };
        let key = load_key(dir)?.ok_or("it is missing");
        let key = key.map_err(key_file::damaged(&dir.join(KEY_FILE)))?;
        let identity = Self::assemble(
            key,
            &stored.certificate_pem,
            &stored.ca_pem,
            stored.admitted,
        );
        let identity = identity.map_err(key_file::damaged(&path))?;
        identity.meet(stored.generation);
        Ok(Some(identity))
    }

    pub fn save(&self, dir: &Path) -> Result<(), TrustError> {
        save_key(dir, &self.0.key)?;
        self.save_standing(dir)
    }

    fn save_standing(&self, dir: &Path) -> Result<(), TrustError> {
        let generation = self.0.standing.borrow().generation;
        let stored = Stored {
            certificate_pem: self.certificate_pem(),
            ca_pem: self.ca_pem().to_owned(),
            generation,
            admitted: self.0.admitted.clone(),
        };
        key_file::write_json(dir, FILE, &stored)
    }

    /// Saves each new certificate and generation from the moment of this call. It never ends.
    pub fn keep_saved(&self, dir: &Path) -> impl Future<Output = ()> + use<> {
        let (identity, dir, mut changes) =
            (self.clone(), dir.to_owned(), self.0.standing.subscribe());
        async move {
            while changes.changed().await.is_ok() {
                let (identity, dir) = (identity.clone(), dir.clone());
                if let Ok(Err(error)) = spawn_blocking(move || identity.save_standing(&dir)).await {
                    tracing::error!(%error, "a new certificate or generation could not be saved");
                    sleep(SAVE_AGAIN_AFTER).await;
                    changes.mark_changed();
                }
            }
        }
    }

    /// Shows this certificate from now on, if it is newer. The key stays, and so does its chain.
    pub fn adopt(&self, certificate_pem: &str) -> Result<(), TrustError> {
        let certificate = certifying(&self.0.key, certificate_pem, &self.0.ca)?;
        if certificate.issued_at > self.issued_at() {
            tracing::info!(until = %certificate.expires_at, "the certificate has been renewed");
            self.0
                .standing
                .send_modify(|standing| standing.certificate = certificate);
        }
        Ok(())
    }

    /// Takes note of a member's generation. False if that member is shut out.
    pub fn meet(&self, generation: Timestamp) -> bool {
        self.0.standing.send_if_modified(|standing| {
            let is_newer = generation > standing.generation;
            standing.generation = standing.generation.max(generation);
            is_newer
        });
        generation >= self.0.standing.borrow().generation
    }

    /// Waits until a member shows a later generation than this one, and gives that.
    pub async fn outranked(&self, generation: Timestamp) -> Timestamp {
        let mut changes = self.0.standing.subscribe();
        let later = changes
            .wait_for(|standing| standing.generation > generation)
            .await;
        later.map_or(generation, |standing| standing.generation)
    }

    /// The folder's key, made durable before anyone hears of it.
    pub fn lasting_key(dir: &Path) -> Result<SigningKey, TrustError> {
        load_key(dir)?.map_or_else(|| Self::fresh_key(dir), Ok)
    }

    /// Replaces the key of a folder that has no identity.
    pub fn fresh_key(dir: &Path) -> Result<SigningKey, TrustError> {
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

    pub fn expires_at(&self) -> Timestamp {
        self.certificate().expires_at
    }

    pub fn is_due(&self, now: Timestamp) -> bool {
        self.certificate().is_due(now)
    }

    /// A member's own.
    pub fn generation(&self) -> Timestamp {
        self.certificate().generation
    }

    /// Whether the token names this facility, role and name.
    pub fn is_named_by(&self, token: &JoinToken) -> bool {
        (token.ca, token.role, &token.name) == (self.ca().fingerprint(), self.role(), self.name())
    }

    /// When the token that it joined with was issued.
    pub fn invited_at(&self) -> Timestamp {
        self.0.admitted.invited_at
    }

    fn certificate(&self) -> Certificate {
        self.0.standing.borrow().certificate.clone()
    }

    pub fn ca(&self) -> &Certificate {
        &self.0.ca
    }

    /// The addresses that its join token named.
    pub fn seeds(&self) -> &[String] {
        &self.0.admitted.seeds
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

fn certifying(key: &SigningKey, pem: &str, ca: &Certificate) -> Result<Certificate, TrustError> {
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
    let path = dir.join(KEY_FILE);
    key_file::read(&path)?
        .map(|pem| SigningKey::from_pkcs8_pem(&pem).map_err(key_file::damaged(&path)))
        .transpose()
}

fn save_key(dir: &Path, key: &SigningKey) -> Result<(), TrustError> {
    let pem = key.to_pkcs8_pem(Default::default());
    key_file::write(dir, KEY_FILE, &pem.map_err(TrustError::certificate)?)
}
