//! Trading a join token for a certificate: the joiner's side, and the member's.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use ed25519_dalek::SigningKey;
use fabric_proto::pb::{Admission, Application};
use fabric_schemas::{Code, Digest, MhsError, Timestamp};
use fabric_trust::{Identity, JoinRequest, JoinToken, application};
use tokio::sync::{Mutex, mpsc};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::{Request, Response, Status};

use crate::find::{Finder, Found};
use crate::wire::JOIN_TIMEOUT;
use crate::wire::joining_client::JoiningClient;
use crate::wire::joining_server::Joining;
use crate::{Discovery, LinkError, MemberService, tls, wire};

/// Waits for a member, spends the token and saves the identity in `dir`; for a control member,
/// the issuing key too. If it is interrupted, the same token or a new one works with the same `dir`.
pub async fn join(
    dir: &Path,
    token: &JoinToken,
    discovery: &Discovery,
    cancel: &CancellationToken,
) -> Result<Identity, LinkError> {
    match join_as(
        Identity::load_or_create_key(dir)?,
        dir,
        token,
        discovery,
        cancel,
    )
    .await
    {
        // An earlier token admitted this key, but the process ended before it saved the answer.
        // The cluster admits a key only once, so the process joins again with a new key.
        Err(LinkError::Refused(why)) if why.has_reason("key_reused") => {
            join_as(Identity::create_key(dir)?, dir, token, discovery, cancel).await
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
    let (decisions, mut decision) = mpsc::channel(1);
    let applicant = Arc::new(Applicant {
        application: Mutex::new(application::to_join(token, &key)),
        revoked_before: token.revoked_before,
        decisions,
    });
    let admission = tokio::select! {
        Some(decision) = decision.recv() => decision.map_err(LinkError::Refused)?,
        () = finder.keep_linked(move |found| applicant.clone().apply(found)) => {
            return Err(LinkError::Cancelled);
        }
        () = cancel.cancelled() => return Err(LinkError::Cancelled),
    };
    Ok(application::accept(&admission, token, key, dir)?)
}

struct Applicant {
    /// Locked while a member is asked, so that they are asked in turn.
    application: Mutex<Application>,
    revoked_before: Timestamp,
    decisions: mpsc::Sender<Result<Admission, MhsError>>,
}

impl Applicant {
    /// Returns only if this member could not decide.
    async fn apply(self: Arc<Self>, found: Found) -> String {
        if found.generation < self.revoked_before {
            return format!("not joining it: {}", tls::REVOKED);
        }
        let application = self.application.lock().await;
        let mut client = JoiningClient::new(found.channel);
        let decision = match timeout(JOIN_TIMEOUT, client.join(application.clone())).await {
            Err(_) => return "it did not answer the join token in time".to_owned(),
            Ok(Ok(admission)) => Ok(admission.into_inner()),
            Ok(Err(status)) => match wire::refusal(&status) {
                Some(error) if !error.retryable => Err(error),
                _ => return wire::explain(&status),
            },
        };
        self.decisions.send(decision).await.ok();
        std::future::pending().await
    }
}

/// What a member serves to a caller with no certificate.
#[derive(Clone)]
pub(crate) struct JoiningHandler {
    /// The fingerprint of the root's certificate.
    pub ca: Digest,
    pub service: Arc<dyn MemberService>,
}

impl JoiningHandler {
    fn verify(&self, request: Request<Application>) -> Result<JoinRequest, Status> {
        let request = application::verify(request.into_inner(), self.ca);
        request.ok_or_else(|| {
            let message = "the application is malformed or not signed by its own key";
            wire::refuse(MhsError::new(Code::Unauthenticated, message))
        })
    }
}

#[async_trait]
impl Joining for JoiningHandler {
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
        let admission = self.service.join(request).await;
        admission.map(Response::new).map_err(wire::refuse)
    }
}
