//! A client of one facility, through whichever of its members answers.

mod backup;
#[cfg(test)]
mod certificate_tests;
mod data;
mod events;
mod export;
mod failover;
mod member;
mod relay;
mod search;
mod survey;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use fabric_schemas::{Code, DeviceId, Digest, MhsError, RawJson};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::backup::Backup;
pub use self::data::DataPages;
pub use self::events::Events;
pub use self::export::{Export, Page};
use self::failover::{Attempt, Failover};
use self::member::Member;
pub use self::member::request;
pub use self::member::{DEFAULT_PORT, base_url};
use crate::document::unreadable;
use crate::methods::{MethodId, Retry};
use crate::sign_in::{Progress, SIGN_IN_PATH, Step};
use crate::{IntoRequest, Readable, decode_raw};

/// How many addresses a client takes.
pub const MAX_ENDPOINTS: usize = 64;
/// The largest artifact that a client fetches.
pub const MAX_ARTIFACT_BYTES: usize = 256 * 1024 * 1024;
const MAX_DESCRIPTOR_BYTES: usize = 4 * 1024 * 1024;

/// How long past its `deadline_ms` an answer may arrive.
const GRACE: Duration = Duration::from_secs(5);
/// How long a call without a deadline may take. It covers an election.
const PATIENCE: Duration = Duration::from_secs(15);
/// How long a page of evidence or an artifact may take.
const BULK_PATIENCE: Duration = Duration::from_secs(120);

/// Cheap to clone. Clones share connections, and remember which member answered last.
#[derive(Clone)]
pub struct Client {
    members: Arc<[Member]>,
    preferred: Arc<AtomicUsize>,
}

impl Client {
    /// `urls` are `http://`, `https://` or `mhs://` addresses of one facility.
    /// With `ca_pem`, HTTPS trusts that CA alone; without, the system's.
    pub fn new(
        urls: impl IntoIterator<Item = impl AsRef<str>>,
        token: Option<&str>,
        ca_pem: Option<&str>,
    ) -> Result<Self, MhsError> {
        let members = (urls.into_iter().take(MAX_ENDPOINTS + 1))
            .map(|url| Member::new(url.as_ref(), token, ca_pem))
            .collect::<Result<Arc<[Member]>, _>>()?;
        if !(1..=MAX_ENDPOINTS).contains(&members.len()) {
            let message = format!("a client needs from 1 to {MAX_ENDPOINTS} addresses");
            return Err(MhsError::new(Code::InvalidParams, message));
        }
        let preferred = Arc::default();
        Ok(Self { members, preferred })
    }

    /// Calls a method, on one member after another until one can serve it.
    ///
    /// A receipt of any status is `Ok`. A call that acts is sent again only if its `command_id`
    /// makes that harmless. Once an attempt may have acted, a later failure is
    /// `MHS.OUTCOME.UNKNOWN`, never an error that says that nothing happened.
    ///
    /// It does not wait for a bench that is away: the error is then `retryable`.
    pub async fn call(&self, method: &str, params: Value) -> Result<Value, MhsError> {
        self.call_as(method, params).await
    }

    /// [`Self::call`], with the result read as a `T`.
    pub async fn call_as<T: DeserializeOwned>(
        &self,
        method: &str,
        params: Value,
    ) -> Result<T, MhsError> {
        let result = self.call_raw(method, params).await?;
        serde_json::from_str(result.get()).map_err(unreadable)
    }

    /// [`Self::call`], for one of the [`methods`](crate::methods) by its type.
    pub async fn send<R: Readable>(
        &self,
        request: impl IntoRequest<Result = R>,
    ) -> Result<R, MhsError> {
        let request = request.into_request();
        decode_raw(
            &self
                .call_raw(request.method.name(), request.params.into())
                .await?,
        )
    }

    async fn call_raw(&self, method: &str, params: Value) -> Result<RawJson, MhsError> {
        use MethodId::{ExportEvidence, SearchEvidence, VerifyEvidence};
        let patience = match (MethodId::from_name(method), params["deadline_ms"].as_u64()) {
            (Some(ExportEvidence | VerifyEvidence | SearchEvidence), _) => BULK_PATIENCE,
            (_, Some(ms)) => Duration::from_millis(ms.min(u32::MAX.into())) + GRACE,
            (_, None) => PATIENCE,
        };
        let failover = Failover::new(failover::retry_class(method, &params), &params);
        let request = request(method, params);
        let attempt = |member| Member::call(member, request.clone(), patience);
        self.fail_over(failover, attempt, failover::passing_refusal)
            .await
    }

    /// Posts any bytes to the first address, once, and gives the body of whatever comes back.
    pub async fn exchange(&self, body: Vec<u8>, patience: Duration) -> Result<Vec<u8>, MhsError> {
        let member = &self.members[0];
        let mut failover = Failover::new(Retry::Harmless, &Value::Null);
        let outcome = member.exchange(body.into(), patience).await;
        (failover.record(member.address(), outcome, |_| None))
            .unwrap_or_else(|| Err(failover.give_up()))
    }

    /// `/.well-known/mhs.json`. No token is sent with it.
    pub async fn descriptor(&self, patience: Duration) -> Result<Value, MhsError> {
        let attempt = |member: &Member| {
            let request = member.get_anonymously("/.well-known/mhs.json");
            member::fetch(request.timeout(patience), MAX_DESCRIPTOR_BYTES)
        };
        let text = self.read(attempt).await?;
        serde_json::from_slice(&text).map_err(unreadable)
    }

    /// One step of signing in or out.
    pub async fn sign_in(&self, step: &Step) -> Result<Progress, MhsError> {
        let body = fabric_schemas::json::to_raw(step).get().to_owned();
        let attempt = |member: &Member| {
            let request = member.posting_to(SIGN_IN_PATH, body.clone().into(), BULK_PATIENCE);
            member::fetch(request, MAX_DESCRIPTOR_BYTES)
        };
        serde_json::from_slice(&self.read(attempt).await?).map_err(unreadable)
    }

    /// Whether the first address answers `/readyz` with 200: it can take commands.
    pub async fn is_ready(&self) -> bool {
        let request = self.members[0].get_anonymously("/readyz").timeout(GRACE);
        matches!(member::open(request).await, Attempt::Answered(_))
    }

    /// An artifact that a receipt of `device` names, checked against its digest.
    pub async fn artifact(&self, device: &DeviceId, digest: Digest) -> Result<Vec<u8>, MhsError> {
        self.save_artifact(device, digest, || Ok(Vec::new())).await
    }

    /// The same, written as it comes to what `begin` makes. If a member fails on the way, `begin`
    /// is called again for the next.
    pub async fn save_artifact<W: io::Write>(
        &self,
        device: &DeviceId,
        digest: Digest,
        begin: impl Fn() -> io::Result<W>,
    ) -> Result<W, MhsError> {
        let (path, begin) = (format!("/mhs/v1/artifacts/{digest}"), &begin);
        let attempt = |member: &Member| {
            let request = member.get(&path, &[("device_id", device.as_str())]);
            member::save(request.timeout(BULK_PATIENCE), MAX_ARTIFACT_BYTES, begin)
        };
        let (saved, came) = self.read(attempt).await?;
        if came != digest {
            let message = format!("the bytes that came are not {digest}");
            return Err(MhsError::new(Code::ChainBroken, message)
                .reason("artifact_digest_mismatch")
                .remedy("Fetch it again. If that fails too, treat the stored copy as damaged."));
        }
        Ok(saved)
    }

    /// Fails over a request that changes nothing.
    async fn read<'a, T, F: Future<Output = Attempt<T>>>(
        &'a self,
        attempt: impl Fn(&'a Member) -> F,
    ) -> Result<T, MhsError> {
        let failover = Failover::new(Retry::Harmless, &Value::Null);
        self.fail_over(failover, attempt, |_| None).await
    }

    async fn fail_over<'a, T, F: Future<Output = Attempt<T>>>(
        &'a self,
        mut failover: Failover,
        attempt: impl Fn(&'a Member) -> F,
        passing_refusal: fn(&T) -> Option<MhsError>,
    ) -> Result<T, MhsError> {
        let count = self.members.len();
        let first = self.preferred.load(Ordering::Relaxed);
        let mut turns: VecDeque<_> = (0..count).map(|n| ((first + n) % count, true)).collect();
        while let Some((index, is_first_turn)) = turns.pop_front() {
            let member = &self.members[index];
            let outcome = attempt(member).await;
            // A pooled connection may have gone stale while its member stayed well.
            if is_first_turn && matches!(outcome, Attempt::Dropped(_)) {
                turns.push_back((index, false));
            }
            if let Some(result) = failover.record(member.address(), outcome, passing_refusal) {
                self.preferred.store(index, Ordering::Relaxed);
                return result;
            }
        }
        Err(failover.give_up())
    }
}
