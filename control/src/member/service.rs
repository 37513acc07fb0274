//! What a member answers to benches, to other members, and to processes that want to join.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use ed25519_dalek::VerifyingKey;
use fabric_control_core::state::{Proposal, PublicKey};
use fabric_evidence::SealedBatch;
use fabric_link::{BenchLink, MemberService};
use fabric_proto::pb::{Admission, cluster as pb};
use fabric_proto::reply::MemberReply;
use fabric_proto::wire::{Wire, WireError, field};
use fabric_proto::{Appended, Hello, Question, Tail, Welcome};
use fabric_schemas::chain::Head;
use fabric_schemas::owner::SessionState;
use fabric_schemas::{Code, MhsError, Name, SessionId};
use fabric_trust::{JoinRequest, Peer};

use super::admissions::Admissions;
use super::benches::Benches;
use super::chains::Chains;
use super::dismissal::check_not_dismissed;
use super::repair::readmit;
use super::rotation::Rotations;
use super::tasks::Tasks;
use super::transfers::Transfers;
use super::versions::accept_version;
use super::withdrawal::Withdrawals;
use crate::cluster::{CATCH_UP_WITHIN, Cluster};
use crate::peer::{Chunk, Reply, Request};

pub struct LinkService {
    pub(super) cluster: Arc<Cluster>,
    pub(super) tasks: Tasks,
    pub(super) benches: Benches,
    pub(super) admissions: Admissions,
    pub(super) rotations: Rotations,
    pub(super) chains: Chains,
    pub(super) transfers: Transfers,
    pub(super) withdrawals: Withdrawals,
    /// The members whose messages a test drops.
    #[cfg(test)]
    pub deaf_to: parking_lot::RwLock<Vec<Name>>,
}

#[async_trait]
impl MemberService for LinkService {
    fn record_seq(&self) -> u64 {
        self.cluster.state().facility.map_or(0, |it| it.head.seq)
    }

    async fn join(&self, request: JoinRequest) -> Result<Admission, MhsError> {
        self.admissions.join(request).await
    }

    async fn renew(&self, bench: &Name, key: &VerifyingKey) -> Result<String, MhsError> {
        self.admissions.certify_bench(bench, key).await
    }

    fn lists(&self, bench: &Peer) -> bool {
        let (state, key) = (self.cluster.state(), PublicKey::from(&bench.key));
        state.holders(&bench.name).any(|holder| holder.key == key)
    }

    async fn consult(&self, bench: &Peer, question: Question) -> Result<MemberReply, MhsError> {
        self.cluster.check_copy()?;
        self.chains.answer(bench, question).await
    }

    async fn hello(&self, link: BenchLink, hello: Hello) -> Result<Welcome, MhsError> {
        accept_version(&self.cluster, &self.tasks, &link, hello.version)?;
        let welcome = self.benches.welcome(link.clone(), hello).await?;
        if !welcome.is_retired {
            let withdrawals = self.withdrawals.clone();
            self.tasks
                .spawn(async move { withdrawals.withdraw_when_linked(&link).await });
        }
        Ok(welcome)
    }

    async fn recorded(&self, bench: &Peer) -> Result<Head, MhsError> {
        self.chains.recorded(bench).await
    }

    async fn append(&self, bench: &Peer, batch: SealedBatch) -> Result<Appended, MhsError> {
        self.cluster.check_copy()?;
        self.chains.append(bench, batch).await
    }

    fn hold(&self, bench: &Peer, tail: Tail) {
        self.benches.hold(bench, tail);
    }

    async fn sessions(
        &self,
        bench: &Peer,
        ids: Vec<SessionId>,
    ) -> Result<BTreeMap<SessionId, SessionState>, MhsError> {
        // From a stale copy a renewed session would look ended, and its work would be stopped.
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        let (state, now) = (self.cluster.state(), self.cluster.now());
        state.registered(&bench.name, PublicKey::from(&bench.key))?;
        Ok(state.session_states(ids, now))
    }

    async fn peer(&self, from: &Peer, message: pb::PeerRequest) -> Result<pb::Reply, MhsError> {
        #[cfg(test)]
        if self.deaf_to.read().contains(&from.name) {
            return std::future::pending().await;
        }
        let request: Request = field("request", message.request)?;
        // A member whose answer was lost asks again under its old key, which has been replaced.
        if !matches!(request, Request::Readmit { .. } | Request::Condition) {
            let id = PublicKey::from(&from.key).node_id();
            check_not_dismissed(&self.cluster, &from.name, id)?;
        }
        // A stop is taken from a member of any version.
        if !request.is_stop() {
            let versions = self.cluster.state().versions;
            versions.check(&from.name, message.version)?;
        }
        Ok(self.answer_member(from, request).await?.to_wire())
    }
}

impl LinkService {
    async fn answer_member(&self, from: &Peer, request: Request) -> Result<Reply, MhsError> {
        let cluster = &self.cluster;
        Ok(match request {
            Request::Raft { to, call } if to == cluster.id => {
                cluster.check_log()?;
                Reply::Raft(cluster.raft_server.answer(call).await?)
            }
            Request::Raft { .. } => {
                let message = format!("this is not the {} that raft addressed", cluster.name);
                return Err(MhsError::new(Code::Unavailable, message));
            }
            Request::Backfill(floor, runs) => {
                cluster.check_log()?;
                let end = cluster.with_record(move |record| record.backfill(floor, &runs));
                Reply::RecordEnd(end.await?)
            }
            Request::Propose(encoded) => {
                // Once in the log, an entry stops every member that cannot read it.
                Proposal::decode(encoded.clone())
                    .map_err(|cause| not_understood(&cluster.name, &cause))?;
                Reply::Committed(cluster.propose(encoded).await?)
            }
            Request::Confirm => Reply::Confirmed(cluster.confirm().await?),
            Request::AwaitApplied(index) => {
                // A member that is far behind takes no commands, so no write waits for it.
                if cluster.authority().is_ok() {
                    cluster.await_applied(index).await;
                }
                Reply::Done
            }
            Request::Offer(stop) => {
                self.benches.take_offer(*stop).await;
                Reply::Done
            }
            Request::StopBench(bench, order) => {
                Reply::Stopped(self.benches.relay_stop(bench, order).await?)
            }
            Request::Archives => Reply::Files(self.transfers.own_archives().await?),
            Request::Files { after } => Reply::Files(self.transfers.own_files(after).await?),
            Request::Read(file, offset) => {
                let chunk = self.transfers.read_file(file, offset).await?;
                Reply::Chunk(chunk.map(|(size, data)| Chunk { size, data }))
            }
            Request::Fingerprints => Reply::Fingerprints(cluster.fingerprints().await?),
            Request::Condition => Reply::Condition(cluster.condition()),
            Request::Readmit { key, cause } => {
                readmit(cluster, from, key, &cause).await?;
                Reply::Done
            }
            Request::TakeKey {
                certificate_pem,
                key_pem,
            } => Reply::Benches(self.rotations.take_key(&certificate_pem, &key_pem).await?),
            Request::Revoke(before) => Reply::Benches(self.rotations.revoke(before).await?),
            Request::RecordTails => {
                self.benches.record_tails().await?;
                Reply::Done
            }
            Request::Clock => Reply::Clock(cluster.clock_report()),
            Request::Benches => Reply::Benches(self.benches.ready()),
        })
    }
}

fn not_understood(leader: &Name, cause: &WireError) -> MhsError {
    let message = format!("{leader} leads, and does not understand this change: {cause}");
    MhsError::new(Code::UnsupportedFeature, message)
        .reason("feature_unavailable")
        .remedy("Finish upgrading the members, and try again.")
}
