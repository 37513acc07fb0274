//! The calling side of raft, over the links between members.

use std::fs::File;
use std::iter;
use std::time::Duration;

use fabric_control_core::state::NodeId;
use fabric_link::Peers;
use fabric_schemas::backoff::Backoff;
use fabric_schemas::{Code, InstanceId, MhsError, Name};
use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::{self, RPCOption};
use openraft::raft::{
    AppendEntriesRequest, AppendResult, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::{RaftNetworkFactory, RaftNetworkV2};
use tokio::io::AsyncReadExt;

use crate::peer::{self, Reply, Request, unexpected_reply};
use crate::raft::{InstallSnapshot, RaftCall, RaftReply, Snapshot, SnapshotChunk, Types, Vote};
use crate::store::{Record, blocking};

// openraft suggests one heartbeat interval for each call. Over a slow link or disk no call would
// ever finish in that time, so these deadlines replace it.
const SMALL_CALL_WITHIN: Duration = Duration::from_secs(2);
const TRANSFER_WITHIN: Duration = Duration::from_secs(10);
const INSTALL_WITHIN: Duration = Duration::from_secs(60);

const FIRST_RETRY_AFTER: Duration = Duration::from_millis(25);
/// A member that returns waits up to this long for its entries. Until it is linked, a call to it
/// fails without touching the network.
const LONGEST_RETRY_AFTER: Duration = Duration::from_millis(200);
/// One message of a backfill takes no further run once it holds this many bytes.
const BACKFILL_BYTES: usize = 512 * 1024;
const SNAPSHOT_CHUNK_BYTES: u64 = 256 * 1024;

#[derive(Clone)]
pub struct Network {
    pub peers: Peers,
    pub record: Record,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Connection;

    async fn new_client(&mut self, id: NodeId, name: &String) -> Connection {
        Connection {
            network: self.clone(),
            id,
            name: name.clone(),
        }
    }
}

pub struct Connection {
    network: Network,
    id: NodeId,
    name: String,
}

type Failure = Unreachable<Types>;

fn failure(error: impl std::error::Error + 'static) -> Failure {
    Unreachable::new(&error)
}

impl Connection {
    async fn ask<T: TryFrom<Reply>>(
        &self,
        request: Request,
        within: Duration,
    ) -> Result<T, Failure> {
        let name: Name = self.name.parse().map_err(failure)?;
        let reply = peer::ask(&self.network.peers, &name, &request, within).await;
        reply.map_err(failure)
    }

    async fn call(&self, call: RaftCall, within: Duration) -> Result<RaftReply, Failure> {
        self.ask(Request::Raft { to: self.id, call }, within).await
    }

    async fn request_vote(&self, call: RaftCall) -> Result<VoteResponse<Types>, RPCError<Types>> {
        match self.call(call, SMALL_CALL_WITHIN).await? {
            RaftReply::Vote(reply) => Ok(reply),
            _ => Err(failure(unexpected_reply()).into()),
        }
    }

    /// Sends the runs of the record that the member lacks. A retry resumes where this ended.
    async fn backfill(&self) -> Result<(), Failure> {
        let record = self.network.record.clone();
        let extent = blocking(move || Ok((record.floor()?, record.len()?)));
        let (floor, own_end) = extent.await.map_err(failure)?;
        let mut runs = Vec::new();
        loop {
            let request = Request::Backfill(floor, runs);
            let end: u64 = self.ask(request, TRANSFER_WITHIN).await?;
            if end >= own_end {
                return Ok(());
            }
            let record = self.network.record.clone();
            let next = blocking(move || record.runs_after(end, BACKFILL_BYTES));
            runs = next.await.map_err(failure)?;
            if runs.first().is_none_or(|run| run.after.seq != end) {
                let message = format!("the record of {} is not a prefix of this one", self.name);
                return Err(failure(MhsError::new(Code::ChainBroken, message)));
            }
        }
    }

    /// Returns the member's vote.
    async fn send_snapshot(&self, vote: Vote, snapshot: Snapshot) -> Result<Vote, Failure> {
        self.backfill().await?;
        let transfer = InstanceId::generate();
        let mut file = tokio::fs::File::from_std(snapshot.snapshot);
        let mut offset = 0;
        loop {
            let mut data = Vec::new();
            let mut next = (&mut file).take(SNAPSHOT_CHUNK_BYTES);
            let length = next.read_to_end(&mut data).await.map_err(failure)?;
            if length == 0 {
                break;
            }
            let chunk = RaftCall::SnapshotChunk(SnapshotChunk {
                transfer,
                offset,
                data: data.into(),
            });
            self.call(chunk, TRANSFER_WITHIN).await?;
            offset += length as u64;
        }
        let install = RaftCall::InstallSnapshot(InstallSnapshot {
            transfer,
            size: offset,
            vote,
            meta: snapshot.meta,
        });
        match self.call(install, INSTALL_WITHIN).await? {
            RaftReply::Installed(vote) => Ok(vote),
            _ => Err(failure(unexpected_reply())),
        }
    }
}

impl RaftNetworkV2<Types> for Connection {
    type SnapshotData = File;

    async fn append_entries(
        &mut self,
        call: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let within = match call.entries.is_empty() {
            true => SMALL_CALL_WITHIN,
            false => TRANSFER_WITHIN,
        };
        match self.call(RaftCall::Append(call), within).await? {
            RaftReply::Appended(result) => Ok(result),
            _ => Err(failure(unexpected_reply()).into()),
        }
    }

    async fn pre_vote(
        &mut self,
        call: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.request_vote(RaftCall::PreVote(call)).await
    }

    async fn vote(
        &mut self,
        call: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        self.request_vote(RaftCall::Vote(call)).await
    }

    async fn transfer_leader(
        &mut self,
        call: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        let call = RaftCall::TransferLeader(call);
        self.call(call, SMALL_CALL_WITHIN).await?;
        Ok(Ok(()))
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: Snapshot,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        tokio::select! {
            closed = cancel => Err(closed.into()),
            sent = self.send_snapshot(vote, snapshot) => Ok(SnapshotResponse { vote: sent? }),
        }
    }

    fn backoff(&self) -> Option<network::Backoff> {
        let mut backoff = Backoff::random(FIRST_RETRY_AFTER, LONGEST_RETRY_AFTER);
        let delays = iter::repeat_with(move || backoff.next_delay());
        Some(network::Backoff::new(delays))
    }
}
