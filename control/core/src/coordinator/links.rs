//! The benches that are linked to this member, each from its hello until its link closes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use fabric_evidence::key_id;
use fabric_proto::reply::BenchReply;
use fabric_proto::{Hello, Welcome};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Code, Digest, MhsError, Name, StopId};

use super::checkpoints::CheckpointFeed;
use super::forks::{Runs, propose_fork};
use super::gate::Gate;
use super::held::{HeldStops, MAX_HELD_STOPS};
use super::protocol::{Action, Answer, CallId, CallPurpose, LinkId, Outbox, ProposalPurpose};
use super::registration::Registration;
use super::revocations::RevocationFeed;
use crate::Context;
use crate::state::{PublicKey, State, bench_offline};

/// How long a new link waits for this member to catch up. Stops pass meanwhile.
const CATCH_UP_WITHIN: Duration = Duration::from_secs(2);
const PROBE_WITHIN: Duration = Duration::from_secs(5);

/// A hello that has not been answered.
struct Greeting {
    call: CallId,
    key: PublicKey,
    hello: Hello,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The member is finding out which stops belong in the welcome that answers this call.
    Greeted(CallId),
    Welcomed,
    Ready,
}

struct Link {
    id: LinkId,
    key: PublicKey,
    /// The genesis digest of the chain that the bench keeps.
    chain: Digest,
    phase: Phase,
    gate: Gate,
    registration: Registration,
    revocations: RevocationFeed,
    checkpoints: CheckpointFeed,
}

impl Link {
    fn advance(&mut self, held: &HeldStops, cx: Context, out: &mut Outbox) {
        self.registration.advance(cx, out);
        if self.phase == Phase::Ready {
            self.gate.advance(held, cx, out);
            self.revocations.advance(&self.id, cx, out);
            self.checkpoints.advance(cx, out);
        }
    }

    /// Answers everyone who waits for this link.
    fn end(mut self, out: &mut Outbox) {
        let offline = bench_offline(&self.id.bench);
        self.gate.refuse_waiting(&offline, out);
        if let Phase::Greeted(call) = self.phase {
            out.push(Action::Answer(call, Err(offline)));
        }
    }

    fn close(self, reason: &str, out: &mut Outbox) {
        out.push(Action::CloseLink {
            link: self.id.clone(),
            reason: reason.to_owned(),
        });
        self.end(out);
    }
}

#[derive(Default)]
pub(super) struct Links {
    current: BTreeMap<Name, Link>,
    /// Links that may be from a clone. None is used until that has been checked.
    suspects: BTreeMap<LinkId, Greeting>,
    /// Links of retired benches, which close once the bench has heard so.
    retired: BTreeSet<LinkId>,
    runs: Runs,
}

impl Links {
    pub fn link_to(&self, bench: &Name) -> Option<&LinkId> {
        self.current.get(bench).map(|link| &link.id)
    }

    pub fn benches(&self) -> impl Iterator<Item = &Name> {
        self.current.keys()
    }

    pub fn ready_benches(&self, state: &State) -> BTreeSet<Name> {
        let links = self.current.iter();
        let ready = links.filter(|(name, link)| {
            link.phase == Phase::Ready && state.chain_of(name).is_some_and(|it| it.id == link.chain)
        });
        ready.map(|(name, _)| name.clone()).collect()
    }

    pub fn cleared(&self, bench: &Name, held: &HeldStops, cx: Context) -> Option<&LinkId> {
        let link = self.current.get(bench)?;
        (link.phase == Phase::Ready && link.gate.is_open(held, cx)).then_some(&link.id)
    }

    /// None if the link has closed, or a later one has replaced it.
    fn get(&mut self, id: &LinkId) -> Option<&mut Link> {
        let link = self.current.get_mut(&id.bench);
        link.filter(|link| link.id == *id)
    }

    pub fn advance(&mut self, bench: &Name, held: &HeldStops, cx: Context, out: &mut Outbox) {
        if let Some(link) = self.current.get_mut(bench) {
            link.advance(held, cx, out);
        }
    }

    pub fn advance_all(&mut self, held: &HeldStops, cx: Context, out: &mut Outbox) {
        let is_retired = |name: &Name, link: &mut Link| cx.state.is_revoked(name, link.key);
        for (_, link) in self.current.extract_if(.., is_retired) {
            link.close("the bench has been retired", out);
        }
        for link in self.current.values_mut() {
            link.advance(held, cx, out);
        }
    }

    pub fn on_hello(
        &mut self,
        call: CallId,
        link: LinkId,
        key: PublicKey,
        hello: Hello,
        cx: Context,
        out: &mut Outbox,
    ) {
        if cx.state.is_revoked(&link.bench, key) {
            // It may share its instruments with its successor, so it must be told to latch.
            // A refusal would leave it running.
            self.retired.insert(link);
            let welcome = Welcome {
                is_retired: true,
                ..Welcome::default()
            };
            return out.push(Action::Answer(call, Ok(Answer::Welcome(welcome))));
        }
        if let Err(refusal) = check_identity(&link.bench, key, &hello, cx.state) {
            return out.push(Action::Answer(call, Err(refusal)));
        }
        let greeting = Greeting { call, key, hello };
        if self.runs.returns(&link.bench, greeting.hello.run) {
            self.suspects.insert(link.clone(), greeting);
            let deadline = cx.now + PROBE_WITHIN;
            out.push(Action::Probe { link, deadline });
        } else {
            self.accept(link, greeting, cx, out);
        }
    }

    /// A hello of an earlier run may just have been delayed. But if that run still answers, it is
    /// running beside its successor.
    pub fn on_probed(&mut self, link: LinkId, is_alive: bool, cx: Context, out: &mut Outbox) {
        let reason = "two hosts hold its key, so its disk was cloned";
        if is_alive
            && let Some(suspect) = self.suspects.get(&link)
            && let Ok(Some(fork)) = propose_fork(&link.bench, suspect.key, reason, cx, &mut out.ids)
        {
            return out.push(Action::Propose {
                purpose: ProposalPurpose::Fork(link),
                proposal: Box::new(fork),
            });
        }
        self.accept_suspect(link, cx, out);
    }

    /// A clone is linked too, because it must still get stops.
    pub fn accept_suspect(&mut self, link: LinkId, cx: Context, out: &mut Outbox) {
        if let Some(greeting) = self.suspects.remove(&link) {
            self.accept(link, greeting, cx, out);
        }
    }

    fn accept(&mut self, id: LinkId, greeting: Greeting, cx: Context, out: &mut Outbox) {
        let Greeting {
            call,
            key,
            mut hello,
        } = greeting;
        let newest_first = std::mem::take(&mut hello.stops).into_iter().rev();
        out.push(Action::SortBenchStops {
            link: id.clone(),
            stops: newest_first.take(MAX_HELD_STOPS).collect(),
            deadline: cx.now + CATCH_UP_WITHIN,
        });
        let link = Link {
            key,
            chain: hello.genesis.digest(),
            phase: Phase::Greeted(call),
            gate: Gate::new(id.clone(), key),
            registration: Registration::new(id.clone(), hello),
            revocations: RevocationFeed::default(),
            checkpoints: CheckpointFeed::new(id.clone()),
            id,
        };
        if let Some(former) = self.current.insert(link.id.bench.clone(), link) {
            former.close("the bench has linked again", out);
        }
    }

    /// A member that could not catch up may not know of every stop. Those that it learns of later
    /// still reach the bench before any command.
    pub fn welcome(
        &mut self,
        id: &LinkId,
        committed: Vec<StopId>,
        held: &HeldStops,
        cx: Context,
        out: &mut Outbox,
    ) {
        if let Some(link) = self.get(id)
            && let Phase::Greeted(call) = link.phase
        {
            link.phase = Phase::Welcomed;
            let welcome = Welcome {
                stops: link.gate.take_stops_for_welcome(held, cx),
                committed,
                is_retired: false,
            };
            out.push(Action::Answer(call, Ok(Answer::Welcome(welcome))));
        }
    }

    pub fn on_ready(&mut self, id: &LinkId, out: &mut Outbox) {
        if let Some(link) = self.retired.take(id) {
            let reason = format!("{} was retired, which revoked its certificate", id.bench);
            out.push(Action::CloseLink { link, reason });
        } else if let Some(link) = self.get(id).filter(|it| it.phase == Phase::Welcomed) {
            link.phase = Phase::Ready;
        }
    }

    pub fn on_closed(&mut self, id: &LinkId, out: &mut Outbox) {
        self.retired.remove(id);
        if let Some(suspect) = self.suspects.remove(id) {
            out.push(Action::Answer(suspect.call, Err(bench_offline(&id.bench))));
        }
        if self.get(id).is_some()
            && let Some(link) = self.current.remove(&id.bench)
        {
            tracing::info!(bench = %id.bench, "a bench is no longer linked");
            link.end(out);
        }
    }

    pub fn clear(&mut self, call: CallId, bench: &Name, cx: Context, out: &mut Outbox) {
        match self.current.get_mut(bench) {
            Some(link) => link.gate.wait(call, cx, out),
            None => out.push(Action::Answer(call, Err(bench_offline(bench)))),
        }
    }

    /// Sends a stop for `call`. False if the bench is not linked.
    pub fn send_stop(
        &mut self,
        call: CallId,
        bench: &Name,
        order: &StopOrder,
        deadline: Instant,
        out: &mut Outbox,
    ) -> bool {
        let Some(link) = self.current.get_mut(bench) else {
            return false;
        };
        link.gate.send_stop(order, Some(call), deadline, out);
        true
    }

    pub fn gate(&mut self, id: &LinkId) -> Option<&mut Gate> {
        self.get(id).map(|link| &mut link.gate)
    }

    pub fn registration(&mut self, id: &LinkId) -> Option<&mut Registration> {
        self.get(id).map(|link| &mut link.registration)
    }

    pub fn checkpoints(&mut self, id: &LinkId) -> Option<&mut CheckpointFeed> {
        self.get(id).map(|link| &mut link.checkpoints)
    }

    pub fn on_answered(
        &mut self,
        id: &LinkId,
        purpose: CallPurpose,
        answer: Option<BenchReply>,
        cx: Context,
        out: &mut Outbox,
    ) {
        let Some(link) = self.get(id) else {
            return;
        };
        match (purpose, answer) {
            (CallPurpose::Checkpoint(offer), answer) => {
                let kept = answer.and_then(|it| it.try_into().ok());
                link.checkpoints.on_answered(offer, kept, cx, out);
            }
            (CallPurpose::Revocations(tokens), Some(_)) => link.revocations.on_stored(tokens),
            (CallPurpose::Revocations(_), None) => link.revocations.on_failed(id, cx, out),
            (CallPurpose::Orders { version }, Some(_)) => link.gate.on_orders_carried(version),
            (
                CallPurpose::Comparison {
                    lineage,
                    had_authority,
                },
                Some(answer),
            ) => {
                let continues = matches!(answer, BenchReply::Continues(true));
                link.gate.on_compared(lineage, had_authority, continues);
            }
            (_, None) => link.gate.on_request_failed(cx, out),
        }
    }
}

fn check_identity(
    name: &Name,
    key: PublicKey,
    hello: &Hello,
    state: &State,
) -> Result<(), MhsError> {
    // A member that is behind may not know the bench yet. Its stops must reach it all the same.
    if state.benches.contains_key(name) {
        state.registered(name, key)?;
    }
    let own = key.verifying_key().map(|key| key_id(&key));
    if own.is_none() || hello.genesis.key_id != own {
        let message = format!("the chain of {name} was begun with another key");
        return Err(MhsError::new(Code::ChainBroken, message));
    }
    Ok(())
}
