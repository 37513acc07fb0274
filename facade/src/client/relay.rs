//! Calls that a client makes on behalf of another program.

use std::time::Duration;

use bytes::Bytes;
use fabric_schemas::{CommandId, MhsError, Object, RawJson, SessionId};
use futures::stream::FuturesUnordered;
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::time::{Instant, timeout};

use super::failover::{Failover, Repeat};
use super::{BULK_PATIENCE, Client, Member, PATIENCE};
use crate::rpc::{STOP_METHOD, crashed};

const CLOSING_AT_ONCE: usize = 16;

impl Client {
    /// A client for passing on a message that came at `first_seen`. The facility counts its age
    /// from then, so a stop that overtakes it in the relay is known to have.
    pub fn for_message_of(&self, first_seen: Instant) -> Self {
        let mut members = self.members.to_vec();
        (members.iter_mut()).for_each(|it| it.first_seen = Some(first_seen));
        Self {
            members: members.into(),
            preferred: self.preferred.clone(),
        }
    }

    /// [`Self::call`], with the result exactly as the endpoint wrote it.
    pub async fn pass_on(&self, method: &str, params: Object) -> Result<RawJson, MhsError> {
        match method {
            STOP_METHOD => self.stop(params).await,
            "mhs.evidence.export" | "mhs.evidence.verify" => {
                self.call_raw(method, params.into(), BULK_PATIENCE).await
            }
            _ => self.call_as(method, params.into()).await,
        }
    }

    /// Goes to every address at once, so that one that has fallen silent holds nothing up.
    async fn stop(&self, mut params: Object) -> Result<RawJson, MhsError> {
        (params.entry("command_id")).or_insert_with(|| CommandId::generate().to_string().into());
        let send = |member: &Member| {
            let (members, preferred) = ([member.clone()].into(), Default::default());
            let (alone, params) = (Self { members, preferred }, Value::from(params.clone()));
            tokio::spawn(async move { alone.call_as(STOP_METHOD, params).await })
        };
        let mut attempts: FuturesUnordered<_> = self.members.iter().map(send).collect();
        let mut errors = Vec::new();
        while let Some(outcome) = attempts.next().await {
            match outcome.unwrap_or_else(|error| Err(crashed(error))) {
                Err(error) if error.details.get("estop_served") != Some(&true.into()) => {
                    errors.push(error);
                }
                served => return served,
            }
        }
        // A member's own word is worth more than the news that another is down.
        let telling = errors
            .into_iter()
            .min_by_key(|it| it.code.area() == "TRANSPORT");
        Err(telling.expect("a client has an address"))
    }

    /// Abandons the sessions of a program that has gone. One that cannot be closed will expire.
    pub async fn close_sessions(&self, sessions: impl IntoIterator<Item = SessionId>) {
        let closed = stream::iter(sessions).for_each_concurrent(CLOSING_AT_ONCE, |id| async move {
            let abandon = json!({"abandon": "its program has gone"});
            let params = json!({"session_id": id, "x-fabric": abandon});
            match self.call("mhs.session.close", params).await {
                Err(error) if error.code.area() != "SESSION" => {
                    tracing::warn!(%error, "a session could not be closed");
                }
                _ => {}
            }
        });
        if timeout(PATIENCE, closed).await.is_err() {
            tracing::warn!("some sessions could not be closed in time");
        }
    }

    /// Sends a message as it is, and never twice if it may have arrived. Empty: it has no answer.
    pub async fn relay(&self, message: Bytes, wait: Duration) -> Result<Vec<u8>, MhsError> {
        let failover = Failover::new(Repeat::Never, &Value::Null);
        let attempt = |member| Member::post(member, message.clone(), wait + BULK_PATIENCE);
        self.fail_over(failover, attempt, |_| None).await
    }
}
