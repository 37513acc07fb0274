//! Trading a join token for a certificate: the joiner's side, and the member's.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use fabric_schemas::{Code, Digest, MhsError, Name};
use tokio::sync::{Mutex, mpsc};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use crate::find::{Finder, Found};
use crate::token::Secret;
use crate::trust::{Admitted, Certificate};
use crate::wire::joining_client::JoiningClient;
use crate::wire::joining_server::Joining;
use crate::wire::{self, Admission, Application, JOIN_TIMEOUT};
use crate::{
    Authority, Discovery, Identity, JoinRequest, JoinToken, LinkError, MemberService, Role,
};

/// Waits for a member, spends the token and saves the identity in `dir`; for a control member,
/// the [`Authority`] too. If it is interrupted, the same token or a new one works with the same `dir`.
pub async fn join(
    dir: &Path,
    token: &JoinToken,
    discovery: &Discovery,
    cancel: &CancellationToken,
) -> Result<Identity, LinkError> {
    match join_as(Identity::lasting_key(dir)?, dir, token, discovery, cancel).await {
        // An earlier token admitted this key, and the answer was never saved. A member's key is
        // admitted once, so it takes its own name over with another.
        Err(LinkError::Refused(why)) if why.has_reason("key_reused") => {
            join_as(Identity::fresh_key(dir)?, dir, token, discovery, cancel).await
        }
        joined => joined,
    }
}

/// Spends the token on a key that `dir` has already. A bench then keeps its chain.
pub async fn join_as(
    key: SigningKey,
    dir: &Path,
    token: &JoinToken,
    discovery: &Discovery,
    cancel: &CancellationToken,
) -> Result<Identity, LinkError> {
    let finder = Arc::new(Finder::for_joiner(token, discovery)?);
    let (verdicts, mut verdict) = mpsc::channel(1);
    let applicant = Arc::new(Applicant {
        application: Mutex::new(Application::signed(token, &key)),
        verdicts,
    });
    let admission = tokio::select! {
        Some(verdict) = verdict.recv() => verdict.map_err(LinkError::Refused)?,
        () = finder.keep_linked(move |found| applicant.clone().apply(found)) => {
            return Err(LinkError::Cancelled);
        }
        () = cancel.cancelled() => return Err(LinkError::Cancelled),
    };
    let (certificate_pem, ca_pem) = (&admission.certificate_pem, &admission.ca_pem);
    let admitted = Admitted {
        seeds: token.seeds.clone(),
        invited_at: token.issued_at,
    };
    let identity = Identity::assemble(key, certificate_pem, ca_pem, admitted)?;
    if !identity.is_named_by(token) {
        return Err(LinkError::certificate(
            "it is not the one that the token names",
        ));
    }
    if token.role == Role::Control {
        Authority::from_pem(ca_pem, admission.ca_key_pem())?.save(dir)?;
    }
    identity.save(dir)?;
    Ok(identity)
}

struct Applicant {
    /// Locked while a member is asked, so that they are asked in turn.
    application: Mutex<Application>,
    verdicts: mpsc::Sender<Result<Admission, MhsError>>,
}

impl Applicant {
    /// Returns only if this member could not decide.
    async fn apply(self: Arc<Self>, found: Found) -> String {
        let application = self.application.lock().await;
        let mut client = JoiningClient::new(found.channel);
        let verdict = match timeout(JOIN_TIMEOUT, client.join(application.clone())).await {
            Err(_) => return "it did not answer the join token in time".to_owned(),
            Ok(Ok(admission)) => Ok(admission.into_inner()),
            Ok(Err(status)) => match wire::refusal(&status) {
                Some(error) if !error.retryable => Err(error),
                _ => return wire::explain(&status),
            },
        };
        self.verdicts.send(verdict).await.ok();
        std::future::pending().await
    }
}

impl Application {
    pub(crate) fn signed(token: &JoinToken, key: &SigningKey) -> Self {
        Self::of(token.role, &token.name, &token.secret.0, token.ca, key)
    }

    pub(crate) fn for_renewal(own: &Identity) -> Self {
        Self::of(
            own.role(),
            own.name(),
            "",
            own.ca().fingerprint(),
            own.signing_key(),
        )
    }

    fn of(role: Role, name: &Name, secret: &str, ca: Digest, key: &SigningKey) -> Self {
        let mut application = Self {
            role: role.to_string(),
            name: name.to_string(),
            secret: secret.to_owned(),
            public_key: Bytes::copy_from_slice(key.verifying_key().as_bytes()),
            proof: Bytes::new(),
        };
        let proof = key.sign(application.statement(ca).as_bytes());
        application.proof = Bytes::copy_from_slice(&proof.to_bytes());
        application
    }

    /// Its first line keeps it apart from seals and TLS transcripts, which the same key signs.
    fn statement(&self, ca: Digest) -> String {
        let (role, name, secret) = (&self.role, &self.name, &self.secret);
        format!("labfabric join\n{ca}\n{role}\n{name}\n{secret}")
    }

    fn verified(self, ca: Digest) -> Option<JoinRequest> {
        let key = VerifyingKey::try_from(&self.public_key[..]).ok()?;
        let proof = Signature::from_slice(&self.proof).ok()?;
        let statement = self.statement(ca);
        key.verify_strict(statement.as_bytes(), &proof).ok()?;
        Some(JoinRequest {
            role: self.role.parse().ok()?,
            name: self.name.parse().ok()?,
            secret_digest: Secret(self.secret).digest(),
            key,
        })
    }
}

/// What a member serves to a caller with no certificate.
#[derive(Clone)]
pub(crate) struct ForJoiner {
    pub authority: Authority,
    pub service: Arc<dyn MemberService>,
}

impl ForJoiner {
    fn verify(&self, request: Request<Application>) -> Result<JoinRequest, Status> {
        let request = request.into_inner().verified(self.authority.fingerprint());
        request.ok_or_else(|| {
            let message = "the application is malformed or not signed by its own key";
            wire::refuse(MhsError::new(Code::Unauthenticated, message))
        })
    }
}

#[async_trait]
impl Joining for ForJoiner {
    async fn renew(&self, request: Request<Application>) -> Result<Response<Admission>, Status> {
        let JoinRequest { name, key, .. } = self.verify(request)?;
        Ok(Response::new(Admission {
            certificate_pem: self
                .service
                .renew(&name, &key)
                .await
                .map_err(wire::refuse)?,
            ..Admission::default()
        }))
    }

    async fn join(&self, request: Request<Application>) -> Result<Response<Admission>, Status> {
        let request = self.verify(request)?;
        let certificate_pem = self.service.join(request).await.map_err(wire::refuse)?;
        // The CA's key follows the role that was certified, not the one that was claimed.
        let holder = Certificate::from_pem(&certificate_pem)
            .and_then(|certificate| certificate.holder())
            .map_err(|error| Status::internal(error.to_string()))?;
        Ok(Response::new(Admission {
            certificate_pem,
            ca_pem: self.authority.ca_pem().to_owned(),
            ca_key_pem: (holder.role == Role::Control).then(|| self.authority.key_pem()),
        }))
    }
}
