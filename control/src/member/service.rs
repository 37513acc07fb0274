//! What a member answers to benches, to other members, and to processes that want to join.

use std::collections::BTreeMap;

use async_trait::async_trait;
use ed25519_dalek::VerifyingKey;
use fabric_control_core::acts::{self, ClusterAct};
use fabric_control_core::state::{
    Admission, Change, Outcome, Proposal, PublicKey, RequestId, State,
};
use fabric_evidence::{SealedBatch, key_id};
use fabric_fault_points::{CrashPoint, reach};
use fabric_link::{BenchLink, MemberService};
use fabric_proto::pb::cluster as pb;
use fabric_proto::reply::MemberReply;
use fabric_proto::wire::{Wire, field};
use fabric_proto::{Appended, Hello, Question, Welcome};
use fabric_schemas::chain::Head;
use fabric_schemas::owner::SessionState;
use fabric_schemas::{Code, MhsError, Name, SessionId};
use fabric_trust::{JoinRequest, Peer};
use tokio::time::Instant;

use super::roster::uncertified;
use super::{CATCH_UP_WITHIN, Member, unexpected_outcome};
use crate::peer::{Chunk, Reply, Request};

impl Member {
    /// The end of a bench's chain in this member's copy. A new bench's hello may be under way.
    async fn chain_head(&self, peer: &Peer) -> Result<Head, MhsError> {
        let head = |state: &State| Some(state.chain_of(&peer.name)?.head);
        let (cluster, deadline) = (&self.cluster, Instant::now() + CATCH_UP_WITHIN);
        cluster
            .until(deadline, |view| head(&view.state).is_some())
            .await;
        let state = cluster.state();
        let head = head(&state).ok_or_else(|| {
            let message = format!(
                "the cluster has not yet registered the chain of {}",
                peer.name
            );
            MhsError::new(Code::Unavailable, message)
        })?;
        state
            .registered(&peer.name, PublicKey::from(&peer.key))
            .map(|_| head)
    }
}

#[async_trait]
impl MemberService for Member {
    async fn join(&self, request: JoinRequest) -> Result<String, MhsError> {
        let (role, name) = (request.role, &request.name);
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        let mut admission = Admission {
            token_hash: request.secret_digest,
            role,
            name: name.clone(),
            key: PublicKey::from(&request.key),
            certificate_pem: String::new(),
            version: request.version,
        };
        // Anyone can ask to join. Only a good token gets as far as the log.
        if self.cluster.state().check_admission(&admission)? {
            self.check_absent(role, name)?;
        }
        let issued = self
            .authority
            .issue(role, name, &request.key, self.cluster.now());
        let certificate = issued.map_err(uncertified)?;
        admission.certificate_pem = certificate.clone();

        let key_id = key_id(&request.key);
        let receipt = self.receipt(
            ClusterAct::Joined { role, name, key_id },
            acts::process(role, name),
        );
        let proposal = Proposal::recorded(Change::Admit(admission), &receipt);
        self.cluster.write_everywhere(&proposal).await?;
        tracing::info!(%role, %name, "joined the facility");
        Ok(certificate)
    }

    async fn renew(&self, bench: &Name, key: &VerifyingKey) -> Result<String, MhsError> {
        self.certify_bench(bench, key).await
    }

    async fn consult(&self, bench: &Peer, question: Question) -> Result<MemberReply, MhsError> {
        self.answer_bench(bench, question).await
    }

    async fn hello(&self, link: BenchLink, hello: Hello) -> Result<Welcome, MhsError> {
        self.accept_version(&link, hello.version)?;
        let welcome = self.benches.welcome(link.clone(), hello).await?;
        if !welcome.is_retired {
            self.detach(|member| async move { member.withdraw_when_linked(&link).await });
        }
        Ok(welcome)
    }

    async fn recorded(&self, bench: &Peer) -> Result<Head, MhsError> {
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        self.cluster
            .state()
            .registered(&bench.name, PublicKey::from(&bench.key))?;
        self.chain_head(bench).await
    }

    async fn append(&self, bench: &Peer, batch: SealedBatch) -> Result<Appended, MhsError> {
        self.chain_head(bench).await?;
        let (bench, chain) = (bench.name.clone(), batch.chain);
        let checking = tokio::task::spawn_blocking(|| Change::append(bench, batch));
        let change = checking
            .await
            .map_err(|error| MhsError::new(Code::Internal, error.to_string()))??;
        let proposal = Proposal::new(RequestId::generate(), change);
        reach(CrashPoint::BeforeCommit);
        let outcome = self.cluster.write(&proposal).await?;
        reach(CrashPoint::AfterCommit);
        Ok(match outcome {
            Outcome::Recorded(head) => Appended::Recorded(head),
            Outcome::Gap(head) => Appended::Gap(head),
            Outcome::Fork(head) => Appended::Fork(head),
            Outcome::Earlier { end, head } => {
                self.cluster.catch_up(CATCH_UP_WITHIN).await?;
                let cluster = &self.cluster;
                match cluster
                    .with_record(move |record| record.passes(Some(chain), end))
                    .await?
                {
                    true => Appended::Recorded(head),
                    false => Appended::Fork(head),
                }
            }
            _ => return Err(unexpected_outcome()),
        })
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
        self.check_colleague(&from.name, PublicKey::from(&from.key).node_id())?;
        let request: Request = field("request", message.request)?;
        // A stop is taken from a member of any version.
        if !request.is_stop() {
            let versions = self.cluster.state().versions;
            versions.check(&from.name, message.version)?;
        }
        Ok(self.answer_member(request).await?.to_wire())
    }
}

impl Member {
    async fn answer_member(&self, request: Request) -> Result<Reply, MhsError> {
        let cluster = &self.cluster;
        Ok(match request {
            Request::Raft { to, call } if to == cluster.id => {
                Reply::Raft(cluster.raft_server.answer(call).await?)
            }
            Request::Raft { .. } => {
                let message = format!("this is not the {} that raft addressed", self.name());
                return Err(MhsError::new(Code::Unavailable, message));
            }
            Request::Backfill(floor, runs) => {
                let end = cluster.with_record(move |record| record.backfill(floor, &runs));
                Reply::RecordEnd(end.await?)
            }
            Request::Propose(encoded) => Reply::Committed(cluster.propose(encoded).await?),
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
            Request::Holdings => Reply::Holdings(self.holdings_of(self.name()).await?),
            Request::Read(file, offset) => {
                let chunk = self.read_shelved(file, offset).await?;
                Reply::Chunk(chunk.map(|(size, data)| Chunk { size, data }))
            }
            Request::Fingerprints => Reply::Fingerprints(cluster.fingerprints().await?),
            Request::Benches => Reply::Benches(self.benches.ready()),
        })
    }
}
