//! Calls that a client makes on behalf of another program.

use std::time::Duration;

use bytes::Bytes;
use fabric_schemas::{CommandId, MhsError, Object, RawJson, SessionId};
use futures::stream::FuturesUnordered;
use futures::{StreamExt, stream};
use serde_json::Value;
use tokio::time::{Instant, timeout};

use super::failover::Failover;
use super::{BULK_PATIENCE, Client, Member, PATIENCE};
use crate::IntoRequest;
use crate::methods::{CloseSession, Retry};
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
            _ => self.call_raw(method, params.into()).await,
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
            let close = CloseSession::abandoning("its program has gone").in_session(&id);
            match self.send(close).await {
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
        let failover = Failover::new(Retry::Never, &Value::Null);
        let attempt = |member| Member::post(member, message.clone(), wait + BULK_PATIENCE);
        self.fail_over(failover, attempt, |_| None).await
    }
}
