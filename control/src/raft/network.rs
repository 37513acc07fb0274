//! Raft's messages, over the links between members.

use std::time::Duration;

use bytes::Bytes;
use fabric_control_core::state::NodeId;
use fabric_link::Peers;
use fabric_schemas::{Code, MhsError, Name};
use openraft::error::{
    Fatal, InstallSnapshotError, RPCError, RaftError, RemoteError, ReplicationClosed,
    StreamingError, Unreachable,
};
use openraft::network::snapshot_transport::{Chunked, SnapshotTransport};
use openraft::network::{Backoff, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendEntriesResponse, InstallSnapshotRequest, InstallSnapshotResponse,
    SnapshotResponse, VoteRequest, VoteResponse,
};
use openraft::{RaftNetwork, RaftNetworkFactory, Snapshot};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use super::{LogId, Raft, Types, Vote};
use crate::peer::{self, Request};
use crate::store::{Record, blocking};

const TRANSFER_WITHIN: Duration = Duration::from_secs(10);
const HEARTBEAT_WITHIN: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_millis(100);
/// One message of a backfill takes no further run once it holds this many bytes.
const BACKFILL_BYTES: usize = 512 * 1024;

type CallError<E = openraft::error::Infallible> = RPCError<NodeId, String, RaftError<NodeId, E>>;

#[derive(Serialize, Deserialize)]
pub enum RaftCall {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<NodeId>),
    Snapshot(InstallSnapshotRequest<Types>),
}

impl RaftCall {
    pub async fn answer(self, raft: &Raft) -> Result<Bytes, MhsError> {
        fn ended(error: impl ToString) -> MhsError {
            MhsError::new(Code::Unavailable, error.to_string())
        }
        match self {
            Self::Append(call) => peer::encode(&raft.append_entries(call).await.map_err(ended)?),
            Self::Vote(call) => peer::encode(&raft.vote(call).await.map_err(ended)?),
            Self::Snapshot(call) => peer::encode(&match raft.install_snapshot(call).await {
                Ok(answer) => Ok(answer),
                Err(RaftError::APIError(mismatch)) => Err(mismatch),
                Err(RaftError::Fatal(error)) => return Err(ended(error)),
            }),
        }
    }
}

#[derive(Clone)]
pub struct Network {
    pub peers: Peers,
    pub record: Record,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Connection;

    async fn new_client(&mut self, id: NodeId, name: &String) -> Connection {
        let (network, name) = (self.clone(), name.clone());
        Connection {
            target: Target { network, id, name },
            outstanding: None,
        }
    }
}

#[derive(Clone)]
struct Target {
    network: Network,
    id: NodeId,
    name: String,
}

impl Target {
    async fn ask<T: DeserializeOwned>(
        &self,
        request: Request,
        within: Duration,
    ) -> Result<T, Unreachable> {
        let name: Name = self.name.parse().map_err(unreachable)?;
        let answer = peer::ask(&self.network.peers, &name, &request, within).await;
        answer.map_err(unreachable)
    }

    async fn call<T: DeserializeOwned>(
        &self,
        call: RaftCall,
        within: Duration,
    ) -> Result<T, Unreachable> {
        self.ask(Request::Raft { to: self.id, call }, within).await
    }

    /// Sends the runs that the member lacks. Any attempt resumes where the last one ended.
    async fn backfill(&self) -> Result<(), Unreachable> {
        let record = self.network.record.clone();
        let extent = blocking(move || Ok((record.floor()?, record.len()?)));
        let (floor, upto) = extent.await.map_err(unreachable)?;
        let mut runs = Vec::new();
        loop {
            let held: u64 = self
                .ask(Request::Backfill(floor, runs), TRANSFER_WITHIN)
                .await?;
            if held >= upto {
                return Ok(());
            }
            let record = self.network.record.clone();
            let next = blocking(move || record.runs_after(held, BACKFILL_BYTES));
            runs = next.await.map_err(unreachable)?;
            if runs.first().is_none_or(|run| run.after.seq != held) {
                let message = format!("the record of {} is not a prefix of this one", self.name);
                return Err(unreachable(MhsError::new(Code::ChainBroken, message)));
            }
        }
    }
}

fn unreachable(error: impl std::error::Error + 'static) -> Unreachable {
    Unreachable::new(&error)
}

pub struct Connection {
    target: Target,
    outstanding: Option<Outstanding>,
}

/// openraft gives an append one heartbeat interval, and then starts again. Over a slow link or
/// disk it would never finish, so the transfer runs on and the next attempt collects its answer.
struct Outstanding {
    after: Option<LogId>,
    last: LogId,
    answer: AbortOnDropHandle<Result<AppendEntriesResponse<NodeId>, Unreachable>>,
}

impl RaftNetwork<Types> for Connection {
    async fn append_entries(
        &mut self,
        call: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendEntriesResponse<NodeId>, CallError> {
        let Some(last) = call.entries.last().map(|entry| entry.log_id) else {
            // Hanging up on a busy follower would withdraw the heartbeat, and start an election.
            let (target, call) = (self.target.clone(), RaftCall::Append(call));
            let heartbeat = tokio::spawn(async move { target.call(call, HEARTBEAT_WITHIN).await });
            return Ok(heartbeat.await.map_err(unreachable)??);
        };
        let after = call.prev_log_id;
        self.outstanding
            .take_if(|sent| sent.after != after || sent.last > last);
        let sent = self.outstanding.get_or_insert_with(|| {
            let target = self.target.clone();
            let transfer =
                async move { target.call(RaftCall::Append(call), TRANSFER_WITHIN).await };
            let answer = AbortOnDropHandle::new(tokio::spawn(transfer));
            Outstanding {
                after,
                last,
                answer,
            }
        });
        let (answer, reached) = ((&mut sent.answer).await, sent.last);
        self.outstanding = None;
        Ok(match answer.map_err(unreachable)?? {
            AppendEntriesResponse::Success => AppendEntriesResponse::PartialSuccess(Some(reached)),
            other => other,
        })
    }

    async fn vote(
        &mut self,
        call: VoteRequest<NodeId>,
        option: RPCOption,
    ) -> Result<VoteResponse<NodeId>, CallError> {
        let call = RaftCall::Vote(call);
        Ok(self.target.call(call, option.hard_ttl()).await?)
    }

    async fn install_snapshot(
        &mut self,
        call: InstallSnapshotRequest<Types>,
        option: RPCOption,
    ) -> Result<InstallSnapshotResponse<NodeId>, CallError<InstallSnapshotError>> {
        let call = RaftCall::Snapshot(call);
        let answer: Result<_, _> = self.target.call(call, option.hard_ttl()).await?;
        answer.map_err(|error| RemoteError::new(self.target.id, RaftError::APIError(error)).into())
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot<Types>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        option: RPCOption,
    ) -> Result<SnapshotResponse<NodeId>, StreamingError<Types, Fatal<NodeId>>> {
        let mut cancel = Box::pin(cancel);
        tokio::select! {
            closed = &mut cancel => return Err(closed.into()),
            sent = self.target.backfill() => sent?,
        }
        Chunked::send_snapshot(self, vote, snapshot, cancel, option).await
    }

    fn backoff(&self) -> Backoff {
        Backoff::new(std::iter::repeat(RETRY_AFTER))
    }
}
