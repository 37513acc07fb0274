//! The benches' chains in the record: taking their batches, and answering their questions.

use std::sync::Arc;
use std::time::Duration;

use fabric_control_core::coordinator::propose_fork;
use fabric_control_core::state::{
    BenchDescription, Chain, Change, HandOver, Maintenance, Outcome, Proposal, PublicKey,
    RequestId, State,
};
use fabric_evidence::{MAX_BATCH_BYTES, SealedBatch};
use fabric_fault_points::{CrashPoint, reach};
use fabric_proto::reply::MemberReply;
use fabric_proto::{Appended, FormerChain, LineageCursor, LineagePage, Question, Role};
use fabric_schemas::alarm::AlarmStatus;
use fabric_schemas::chain::Head;
use fabric_schemas::ids::IdSource;
use fabric_schemas::{Code, MhsError, Name};
use fabric_trust::{Certificate, Peer};
use tokio::time::Instant;

use super::benches::Benches;
use super::collector::Collector;
use super::recorder::{unexpected_outcome, with_context};
use crate::cluster::{CATCH_UP_WITHIN, Cluster};
use crate::store::{Record, StoreError};

const HELLO_WITHIN: Duration = Duration::from_secs(2);

pub struct Chains {
    cluster: Arc<Cluster>,
    benches: Benches,
    collector: Collector,
    ca: Certificate,
}

impl Chains {
    pub fn new(
        cluster: &Arc<Cluster>,
        benches: &Benches,
        collector: &Collector,
        ca: &Certificate,
    ) -> Self {
        Self {
            cluster: cluster.clone(),
            benches: benches.clone(),
            collector: collector.clone(),
            ca: ca.clone(),
        }
    }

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

    pub async fn recorded(&self, bench: &Peer) -> Result<Head, MhsError> {
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        self.cluster
            .state()
            .registered(&bench.name, PublicKey::from(&bench.key))?;
        self.chain_head(bench).await
    }

    pub async fn append(&self, bench: &Peer, batch: SealedBatch) -> Result<Appended, MhsError> {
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

    async fn raise_fork(&self, bench: &Peer, reason: &str) -> Result<(), MhsError> {
        let key = PublicKey::from(&bench.key);
        let fork = with_context(&self.cluster, |cx| {
            propose_fork(&bench.name, key, reason, cx, &mut IdSource::random())
        });
        match fork? {
            Some(fork) => self.cluster.write(&fork).await.map(drop),
            None => Ok(()),
        }
    }

    /// Registers the devices of a bench that has been reloaded.
    async fn redescribe(&self, bench: &Name) -> Result<(), MhsError> {
        let link = self.benches.link_to(bench)?.link;
        let hello = link.hello(Instant::now() + HELLO_WITHIN).await?;
        let description = BenchDescription::of_hello(bench.clone(), hello);
        self.cluster.state().check_description(&description)?;
        let change = Change::Describe(Box::new(description));
        let proposal = Proposal::new(RequestId::generate(), change);
        self.cluster.write_everywhere(&proposal).await.map(drop)
    }

    /// The bench proves that it has the former key by the seals of the batches that it then ships.
    async fn take_over(&self, bench: &Peer, former: FormerChain) -> Result<Head, MhsError> {
        let certificate = Certificate::from_pem(&former.certificate_pem);
        let holder = certificate.and_then(|it| it.check_issued_by(&self.ca).and(it.holder()));
        let is_former =
            |it: &Peer| (it.role, &it.name) == (Role::Bench, &bench.name) && it.key != bench.key;
        let holder = holder.ok().filter(is_former).ok_or_else(|| {
            let message = format!("the certificate is not that of an earlier {}", bench.name);
            MhsError::new(Code::Forbidden, message)
        })?;
        let genesis = former.genesis.head();
        let change = Change::Maintenance(Maintenance::HandOver(Box::new(HandOver {
            bench: holder.name,
            key: PublicKey::from(&holder.key),
            former,
            is_from_journal: true,
        })));
        let proposal = Proposal::new(RequestId::generate(), change);
        self.cluster.write_everywhere(&proposal).await?;
        let state = self.cluster.state();
        let recorded = state.holder_of(&bench.name, genesis.digest);
        Ok(recorded.map_or(genesis, |(_, chain)| chain.head))
    }

    /// A member that is cut off may hold the only copy of a receipt that it gave. A bench that went
    /// on from the record without that receipt could let its command act again.
    async fn await_tails(&self, bench: &Name, question: &Question) -> Result<(), MhsError> {
        let begins_reading = match question {
            Question::Inherit(from) if self.cluster.state().retired.contains_key(bench) => {
                *from == LineageCursor::default()
            }
            Question::Recall(from) => *from == LineageCursor::default(),
            _ => false,
        };
        if !begins_reading {
            return Ok(());
        }
        if let Some(member) = self.collector.collect_from_members().await.first() {
            let message = format!(
                "the member {member} does not answer, and may hold the last receipts of {bench}"
            );
            tracing::warn!("{message}; start it, or remove it if it is gone for good");
            return Err(MhsError::new(Code::Unavailable, message)
                .reason("member_silent")
                .remedy("Start that member, or remove it if it is gone for good."));
        }
        self.cluster.catch_up(CATCH_UP_WITHIN).await
    }

    pub async fn answer(&self, bench: &Peer, question: Question) -> Result<MemberReply, MhsError> {
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        self.await_tails(&bench.name, &question).await?;
        let state = self.cluster.state();
        let own = state
            .registered(&bench.name, PublicKey::from(&bench.key))?
            .chain
            .clone();
        match question {
            Question::Forked(reason) => self.raise_fork(bench, &reason).await.map(Into::into),
            Question::Redescribe => self.redescribe(&bench.name).await.map(Into::into),
            Question::HandOver(former) => self.take_over(bench, *former).await.map(Into::into),
            Question::Alarms => {
                let alarms = state.alarms.values().map(|it| AlarmStatus::clone(it));
                let own = alarms.filter(|it| it.process == bench.name && it.device_id.is_some());
                Ok(MemberReply::Alarms(own.collect()))
            }
            Question::Archived => {
                let start =
                    move |record: &Record| own.map(|chain| record.start_of(&chain)).transpose();
                let start = self.cluster.with_record(start).await?;
                Ok(MemberReply::Archived(start.map_or(0, |start| start.seq)))
            }
            Question::Inherit(from) | Question::Recall(from) => {
                let former = state.retired.get(&bench.name).into_iter().flatten();
                let mut chains: Vec<_> = former.filter_map(|it| it.chain.clone()).collect();
                chains.extend(own.filter(|_| matches!(question, Question::Recall(_))));
                let page = move |record: &Record| inheritance(record, &chains, from);
                Ok(MemberReply::Inherited(
                    self.cluster.with_record(page).await?,
                ))
            }
        }
    }
}

/// The next receipts of the former chains. The first page is given even if they have none left.
fn inheritance(
    record: &Record,
    chains: &[Chain],
    from: LineageCursor,
) -> Result<Option<LineagePage>, StoreError> {
    let Some(chain) = chains.get(from.holder) else {
        return Ok(None);
    };
    let (mut receipts, mut bytes, mut next) = (Vec::new(), 0, from);
    while bytes < MAX_BATCH_BYTES {
        let Some(run) = record.run_after(Some(chain.id), next.seq)? else {
            next = LineageCursor {
                holder: from.holder + 1,
                seq: 0,
            };
            break;
        };
        let mut head = run.start(Some(chain.id));
        for (_, body) in &run.receipts {
            receipts.push(head.append(body).attach(body)?);
            bytes += body.len();
        }
        next.seq = head.seq;
    }
    let ended_at = chains
        .iter()
        .map(|chain| chain.heard_at)
        .max()
        .unwrap_or_default();
    Ok(Some(LineagePage {
        receipts,
        ended_at,
        next,
    }))
}
