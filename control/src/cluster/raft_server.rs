//! The answering side of raft.

use std::fs::File;
use std::io::Write;

use fabric_schemas::{Code, InstanceId, MhsError};
use parking_lot::Mutex;

use crate::raft::{InstallSnapshot, RaftCall, RaftReply, Snapshot, SnapshotChunk, Types};
use crate::store::{MachineStore, blocking, check_snapshot};

pub type Raft = openraft::Raft<Types, MachineStore>;

pub struct RaftServer {
    raft: Raft,
    machine: MachineStore,
    /// A member receives one snapshot at a time. A new transfer replaces an unfinished one.
    incoming: Mutex<Option<IncomingSnapshot>>,
}

struct IncomingSnapshot {
    transfer: InstanceId,
    size: u64,
    file: File,
}

fn unavailable(cause: impl ToString) -> MhsError {
    MhsError::new(Code::Unavailable, cause.to_string())
}

impl RaftServer {
    pub fn new(raft: Raft, machine: MachineStore) -> Self {
        Self {
            raft,
            machine,
            incoming: Mutex::default(),
        }
    }

    pub async fn answer(&self, call: RaftCall) -> Result<RaftReply, MhsError> {
        let raft = &self.raft;
        Ok(match call {
            RaftCall::Append(call) => {
                RaftReply::Appended(raft.append_entries(call).await.map_err(unavailable)?)
            }
            RaftCall::PreVote(call) => {
                RaftReply::Vote(raft.pre_vote(call).await.map_err(unavailable)?)
            }
            RaftCall::Vote(call) => RaftReply::Vote(raft.vote(call).await.map_err(unavailable)?),
            RaftCall::TransferLeader(call) => {
                let accepted = raft.handle_transfer_leader(call).await;
                accepted.map_err(unavailable)?.map_err(unavailable)?;
                RaftReply::Done
            }
            RaftCall::SnapshotChunk(chunk) => self.receive(chunk).await?,
            RaftCall::InstallSnapshot(call) => self.install(call).await?,
        })
    }

    async fn receive(&self, chunk: SnapshotChunk) -> Result<RaftReply, MhsError> {
        let started = match chunk.offset {
            0 => None,
            offset => Some(self.take_file(&chunk.transfer, offset)?),
        };
        let machine = self.machine.clone();
        let written = blocking(move || {
            let mut file = started.map_or_else(|| machine.scratch_file(), Ok)?;
            file.write_all(&chunk.data)?;
            Ok(IncomingSnapshot {
                transfer: chunk.transfer,
                size: chunk.offset + chunk.data.len() as u64,
                file,
            })
        });
        let incoming = written.await.map_err(unavailable)?;
        *self.incoming.lock() = Some(incoming);
        Ok(RaftReply::Done)
    }

    async fn install(&self, call: InstallSnapshot) -> Result<RaftReply, MhsError> {
        // An error inside raft would end it. After one here, the leader only sends the file again.
        let file = self.take_file(&call.transfer, call.size)?;
        let checked = blocking(move || check_snapshot(&file).map(|()| file));
        let snapshot = Snapshot {
            snapshot: checked.await.map_err(unavailable)?,
            meta: call.meta,
        };
        let installed = self.raft.install_full_snapshot(call.vote, snapshot).await;
        Ok(RaftReply::Installed(installed.map_err(unavailable)?.vote))
    }

    /// The file of this transfer, if exactly `size` bytes of it have arrived.
    fn take_file(&self, transfer: &InstanceId, size: u64) -> Result<File, MhsError> {
        let mut incoming = self.incoming.lock();
        let found = incoming.take_if(|held| held.transfer == *transfer && held.size == size);
        let found = found.ok_or_else(|| unavailable("the snapshot's transfer was interrupted"))?;
        Ok(found.file)
    }
}
