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

use crate::{Authority, Certificate, JoinToken, Peer, TrustError, key_file, spare};

const SAVE_AGAIN_AFTER: Duration = Duration::from_secs(60);

/// The roster lists a process by one Ed25519 key, which never leaves its holder. A bench opens links
/// and seals evidence with it.
///
/// A member's raft id comes from that key, but it links and signs with one that it replaces with
/// each certificate. Certificates are public, so the thief of a lasting key could use the new one too.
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
    /// The key that it certifies.
    key: SigningKey,
    /// By the newest member's certificate seen. Members under an issuing key of an earlier date were
    /// left behind by a rotation or a restore, and are refused.
    revoked_before: Timestamp,
}

impl Current {
    fn is_outdated(&self) -> bool {
        self.certificate.revoked_before < self.revoked_before
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    certificate_pem: String,
    /// Absent if the certificate is for the listed key.
    certified_key: Option<[u8; 32]>,
    ca_pem: String,
    #[serde(rename = "generation")]
    revoked_before: Timestamp,
    #[serde(flatten)]
    invitation: Invitation,
}

impl Identity {
    pub const KEY_FILE: &str = "identity.key";
    /// Written last: a folder that has it has joined.
    pub const FILE: &str = "identity.json";

    pub(crate) fn assemble(
        key: SigningKey,
        certified_key: Option<SigningKey>,
        certificate_pem: &str,
        ca_pem: &str,
        invitation: Invitation,
    ) -> Result<Self, TrustError> {
        let ca = Certificate::root_in(ca_pem)?;
        let certified_key = certified_key.unwrap_or_else(|| key.clone());
        let certificate = check_certificate(&key, &certified_key, certificate_pem, &ca)?;
        Ok(Self(Arc::new(Inner {
            holder: certificate.holder()?,
            current: watch::Sender::new(Current {
                revoked_before: certificate.revoked_before,
                certificate,
                key: certified_key,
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
            None,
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
            stored.certified_key.map(SigningKey::from),
            &stored.certificate_pem,
            &stored.ca_pem,
            stored.invitation,
        );
        let identity = identity.map_err(key_file::damaged(&path))?;
        identity.revoke_before(stored.revoked_before);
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
        let (key, certificate_pem) = self.signer();
        let stored = Stored {
            certificate_pem,
            certified_key: (key != self.0.key).then(|| key.to_bytes()),
            ca_pem: self.ca_pem().to_owned(),
            revoked_before: self.revoked_before(),
            invitation: self.0.invitation.clone(),
        };
        key_file::write_json(dir, Self::FILE, &stored)
    }

    /// Saves each new certificate and revocation from the moment of this call. It never ends.
    pub fn keep_saved(&self, dir: &Path) -> impl Future<Output = ()> + use<> {
        let (identity, dir, mut changes) =
            (self.clone(), dir.to_owned(), self.0.current.subscribe());
        async move {
            while changes.changed().await.is_ok() {
                let (identity, dir) = (identity.clone(), dir.clone());
                if let Ok(Err(error)) = spawn_blocking(move || identity.save_current(&dir)).await {
                    tracing::error!(%error, "a new certificate or revocation could not be saved");
                    sleep(SAVE_AGAIN_AFTER).await;
                    changes.mark_changed();
                }
            }
        }
    }

    /// A bench uses this certificate from now on, if it is newer.
    pub fn adopt(&self, certificate_pem: &str) -> Result<(), TrustError> {
        let key = &self.0.key;
        let certificate = check_certificate(key, key, certificate_pem, &self.0.ca)?;
        if certificate.revoked_before < self.revoked_before() {
            let cause = "it is from before the latest issuing key was revoked";
            return Err(TrustError::certificate(cause));
        }
        let rank = |it: &Certificate| (it.revoked_before, it.generation, it.issued());
        if rank(&certificate) > rank(&self.certificate()) {
            self.replace(certificate, key.clone());
        }
        Ok(())
    }

    /// A member certifies a new key for itself, if its certificate needs renewing. False if not.
    pub fn renew(&self, authority: &Authority, now: FacilityTime) -> Result<bool, TrustError> {
        if !authority.would_renew(&self.certificate(), now) {
            return Ok(false);
        }
        let (listed, key) = (self.0.key.verifying_key(), new_key());
        let pem = authority.issue_as(self.role(), self.name(), &listed, &key.verifying_key(), now);
        self.replace(Certificate::from_pem(&pem?)?, key);
        Ok(true)
    }

    fn replace(&self, certificate: Certificate, key: SigningKey) {
        tracing::info!(until = %certificate.expires_at, "the certificate has been renewed");
        self.0.current.send_modify(|current| {
            current.revoked_before = current.revoked_before.max(certificate.revoked_before);
            (current.certificate, current.key) = (certificate, key);
        });
    }

    /// Refuses, for good, members under issuing keys of an earlier date.
    pub fn revoke_before(&self, date: Timestamp) {
        self.0.current.send_if_modified(|current| {
            let is_news = date > current.revoked_before;
            current.revoked_before = current.revoked_before.max(date);
            is_news
        });
    }

    pub fn revoked_before(&self) -> Timestamp {
        self.0.current.borrow().revoked_before
    }

    /// Learns what a member's verified certificate says is revoked. False if that certificate is.
    pub fn accept_member(&self, certificate: &Certificate) -> bool {
        self.revoke_before(certificate.revoked_before);
        certificate.generation >= self.revoked_before()
    }

    /// Waits until the generation that a peer has proved is revoked, and gives the date of its successor.
    pub async fn await_revocation(&self, generation: impl Fn() -> Timestamp) -> Timestamp {
        self.until(|it| it.revoked_before > generation()).await
    }

    /// The same for its own certificate.
    pub async fn await_own_revocation(&self) -> Timestamp {
        self.until(|it| it.revoked_before > it.certificate.generation)
            .await
    }

    /// Waits until its certificate tells of the latest revocation.
    pub async fn await_renewal(&self) {
        self.until(|it| !it.is_outdated()).await;
    }

    async fn until(&self, holds: impl FnMut(&Current) -> bool) -> Timestamp {
        // It cannot fail, because `self` holds the sender.
        drop(self.0.current.subscribe().wait_for(holds).await);
        self.revoked_before()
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

    /// The key that its certificate certifies now, and that certificate as PEM.
    pub fn signer(&self) -> (SigningKey, String) {
        let current = self.0.current.borrow();
        (current.key.clone(), current.certificate.pem.clone())
    }

    /// The key under which the roster lists it. A member signs with [`Self::signer`] instead.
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
        let current = self.0.current.borrow();
        current.is_outdated() || current.certificate.is_due(now)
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

    pub fn certificate(&self) -> Certificate {
        self.0.current.borrow().certificate.clone()
    }

    pub fn ca(&self) -> &Certificate {
        &self.0.ca
    }

    /// The addresses that its join token named.
    pub fn seeds(&self) -> &[String] {
        &self.0.invitation.seeds
    }

    /// The chain ends with the root, of which a joiner has only the fingerprint.
    pub fn tls_chain_and_key(
        &self,
    ) -> Result<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>), TrustError> {
        let current = self.0.current.borrow();
        let mut chain = vec![current.certificate.der.clone()];
        chain.extend(current.certificate.issuer.clone());
        chain.push(self.0.ca.der.clone());
        let der = current
            .key
            .to_pkcs8_der()
            .map_err(TrustError::certificate)?;
        let key = PrivatePkcs8KeyDer::from(der.as_bytes().to_vec());
        Ok((chain, key.into()))
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} of {}", self.role(), self.name(), self.facility())
    }
}

fn check_certificate(
    listed: &SigningKey,
    certified: &SigningKey,
    pem: &str,
    ca: &Certificate,
) -> Result<Certificate, TrustError> {
    let certificate = Certificate::from_pem(pem)?;
    certificate.check_issued_by(ca)?;
    if certificate.holder()?.key != listed.verifying_key()
        || certificate.key()? != certified.verifying_key()
    {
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
