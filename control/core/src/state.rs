//! What the cluster agrees on, as a plain function of state, change and the leader's time.
//!
//! Nothing here reads a clock, a disk or a socket, and nothing here grows with history: the
//! receipts themselves leave as [`Run`]s for the store to keep.
//!
//! Members of different versions must get the same result from each entry. So applying parses no
//! document and checks nothing against the build's own tables: the proposer does that. What remains
//! depends on the state and on `limits`. Only the wording of an error may differ between builds.

mod access;
mod alarms;
mod approvals;
mod benches;
mod change;
mod leases;
mod limits;
mod maintenance;
mod migrated;
mod people;
mod plans;
mod record;
mod restoration;
mod roster;
mod rows;
mod sign_ins;
mod succession;
mod summary;
#[cfg(test)]
mod tests;
mod time;
mod versions;
mod wire;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use fabric_access::permit::Permit;
use fabric_access::quota::Limit;
use fabric_access::rights::Directory;
use fabric_access::session::{SessionChange, Sessions};
use fabric_config::settings::{Durability, Settings};
use fabric_config::topology::Topology;
use fabric_evidence::Genesis;
use fabric_extension::Pins;
use fabric_schemas::alarm::AlarmStatus;
use fabric_schemas::chain::Head;
use fabric_schemas::owner::{Cut, SessionState};
use fabric_schemas::time::FacilityTime;
use fabric_schemas::{ApprovalId, Code, MhsError, Name, SessionId, Timestamp};
use serde::{Deserialize, Serialize};

pub use self::access::{Access, AccessChange, Token};
pub use self::alarms::{AlarmKey, AlarmUpdate, ReceiverChange, ReceiverEntry};
pub use self::alarms::{key_of, unknown_receiver};
pub use self::approvals::{APPROVAL_REQUESTED, Approval, ApprovalChange, DECIDE_WITHIN, Signoff};
pub use self::benches::{Bench, BenchDescription, Chain, Fork, bench_offline};
pub use self::change::{Change, ClusterReceipt, Foundation, Outcome, Proposal, RequestId};
pub use self::leases::{Lease, Leases, OrderChange};
use self::limits::{MAX_REMEMBERED_REQUESTS, MIN_REMEMBERED_REQUESTS, REMEMBER_REQUESTS};
pub use self::maintenance::Maintenance;
pub use self::people::signature;
pub use self::plans::{
    Attempt, Choice, Consent, Phase, Plans, Verdict, approvers_needed, final_receipt_id,
    find_binding, is_still_running, not_awaited, step_list, stopped, unknown_plan,
};
pub use self::plans::{
    AttemptResult, Decision, Pause, PlanChange, PlanEntry, PlanProgress, PlanSpec, QuestionKind,
    Transition,
};
pub use self::record::Run;
pub use self::restoration::Restoration;
pub use self::roster::{Admission, DISMISSED, Invitation, NodeId, PublicKey, Roster};
pub use self::rows::{Row, RowKey};
pub use self::sign_ins::{Confirmation, RecheckClaim, SignIn, SignInChange};
pub use self::succession::HandOver;
pub use self::summary::{Attachment, ReceiptSummary};
pub use self::versions::{Feature, Versions};

/// One consistent view. Cloning it shares every part, so readers never hold a lock.
#[derive(Clone, Default)]
pub struct State {
    /// Absent until a joining member has been sent the log's first entries.
    pub facility: Option<Arc<Facility>>,
    /// The latest time that a leader stamped on an entry.
    pub time: Timestamp,
    /// That of `time`.
    era: u64,
    pub roster: Arc<Roster>,
    pub versions: Arc<Versions>,
    pub access: Arc<Access>,
    pub sessions: Arc<Sessions>,
    pub approvals: Arc<BTreeMap<ApprovalId, Arc<Approval>>>,
    /// Oldest first.
    pub permits: Arc<Vec<Permit>>,
    pub leases: Arc<Leases>,
    /// The latest outputs that went off without their owner's asking, oldest first. Only the bench
    /// knows whether the owner has been told. This list says which benches to ask.
    pub cuts: Arc<VecDeque<Cut>>,
    /// The facility's own, and a copy of those of every device. A device's bench has the last word.
    pub alarms: Arc<BTreeMap<AlarmKey, Arc<AlarmStatus>>>,
    pub receivers: Arc<BTreeMap<Name, Arc<ReceiverEntry>>>,
    pub topology: Arc<Topology>,
    pub extensions: Arc<Pins>,
    /// The last conformance report that an operator recorded.
    pub report: Option<Arc<serde_json::Value>>,
    pub plans: Arc<Plans>,
    pub benches: Arc<BTreeMap<Name, Arc<Bench>>>,
    /// The earlier holders of each bench's name, oldest first. Their keys are revoked.
    pub retired: Arc<BTreeMap<Name, Vec<Arc<Bench>>>>,
    pub directory: Arc<Directory>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Facility {
    pub genesis: Genesis,
    /// The end of the facility chain.
    pub head: Head,
    /// The receipts up to here belong in the archive.
    pub archived: Head,
    /// The `seq` up to which the facility chain has been time-stamped.
    #[serde(default)]
    pub stamped: u64,
    pub settings: Settings,
    /// When the cluster was last restored from a backup.
    pub restored_at: Option<Timestamp>,
    /// Issuing keys of an earlier date have been revoked by a rotation.
    #[serde(default)]
    pub revoked_before: Timestamp,
    /// Added to each epoch, so that epochs after a restore exceed all that were given before it.
    epoch_offset: u64,
}

/// What one proposal did, for the store to make durable.
pub struct Applied {
    pub outcome: Outcome,
    pub effects: Effects,
}

#[derive(Default)]
pub struct Effects {
    /// The rows to write again, or to remove if they are gone.
    pub changed: BTreeSet<RowKey>,
    /// Receipts that joined the facility chain.
    pub runs: Vec<Run>,
}

/// A request that was applied, and may arrive again.
#[derive(Clone, Serialize, Deserialize)]
pub struct RememberedRequest {
    at: Timestamp,
    refusal: Option<MhsError>,
    session: Option<SessionId>,
    /// It changed nothing, and a repeat of the request must be told the same.
    #[serde(default)]
    changed_nothing: bool,
}

/// The state, with the memory of requests that only applying needs.
#[derive(Default)]
pub struct StateMachine {
    pub state: State,
    requests: BTreeMap<RequestId, RememberedRequest>,
    requests_by_age: BTreeSet<(Timestamp, RequestId)>,
}

impl StateMachine {
    /// Applies a proposal once, however often it is in the log. A refused one changes nothing.
    pub fn apply(&mut self, proposal: Proposal, leader_time: impl Into<FacilityTime>) -> Applied {
        let mut effects = Effects::default();
        self.state.advance_time(leader_time.into(), &mut effects);

        let outcome = match self.requests.get(&proposal.id) {
            Some(answered) => self.repeat(answered),
            None => {
                let (id, remember) = (proposal.id, !proposal.change.is_idempotent());
                let is_migrated = proposal.is_migrated;
                let outcome = self.state.apply(proposal, &mut effects);
                if is_migrated {
                    self.state.clear_later_additions(&mut effects);
                }
                let outcome = outcome.unwrap_or_else(Outcome::Refused);
                if remember {
                    self.remember(id, &outcome, &mut effects);
                }
                outcome
            }
        };
        Applied { outcome, effects }
    }

    fn repeat(&self, answered: &RememberedRequest) -> Outcome {
        let session = answered.session.as_ref();
        let session = session.and_then(|id| self.state.sessions.get(id));
        match (&answered.refusal, session) {
            (Some(refusal), _) => Outcome::Refused(refusal.clone()),
            (None, Some(session)) => Outcome::Session(session.clone()),
            (None, None) if answered.changed_nothing => Outcome::Unchanged,
            (None, None) => Outcome::Done,
        }
    }

    fn remember(&mut self, id: RequestId, outcome: &Outcome, effects: &mut Effects) {
        let at = self.state.time;
        // The time has been set back. These would otherwise stay for as long as it was wrong.
        let after_now = (at.plus(Duration::from_millis(1)), RequestId::from_u128(0));
        for (_, later) in self.requests_by_age.split_off(&after_now) {
            self.requests.entry(later).and_modify(|it| it.at = at);
            self.requests_by_age.insert((at, later));
            effects.changed.insert(RowKey::Request(later));
        }
        while let Some(&(then, oldest)) = self.requests_by_age.first()
            && self.requests.len() >= MIN_REMEMBERED_REQUESTS
            && (at.since(then) > REMEMBER_REQUESTS
                || self.requests.len() >= MAX_REMEMBERED_REQUESTS)
        {
            self.requests_by_age.pop_first();
            self.requests.remove(&oldest);
            effects.changed.insert(RowKey::Request(oldest));
        }
        let (refusal, session) = match outcome {
            Outcome::Refused(refusal) => (Some(refusal.clone()), None),
            Outcome::Session(session) => (None, Some(session.id.clone())),
            _ => (None, None),
        };
        let answered = RememberedRequest {
            at,
            refusal,
            session,
            changed_nothing: *outcome == Outcome::Unchanged,
        };
        self.requests_by_age.insert((at, id));
        self.requests.insert(id, answered);
        effects.changed.insert(RowKey::Request(id));
    }
}

impl State {
    pub fn facility(&self) -> Result<&Facility, MhsError> {
        self.facility.as_deref().ok_or_else(not_founded)
    }

    pub fn awaits_quorum(&self) -> bool {
        (self.facility.as_ref()).is_none_or(|it| it.settings.durability == Durability::Quorum)
    }

    /// The answer to a bench that asks about the sessions whose work it is running.
    pub fn session_states(
        &self,
        ids: Vec<SessionId>,
        now: Timestamp,
    ) -> BTreeMap<SessionId, SessionState> {
        let states = ids.into_iter().map(|id| {
            let known = self.sessions.get(&id).map(|session| session.state(now));
            (id, known.unwrap_or(SessionState::Expired))
        });
        states.collect()
    }

    fn alter_facility(&mut self, effects: &mut Effects) -> Result<&mut Facility, MhsError> {
        effects.changed.insert(RowKey::Facility);
        Ok(Arc::make_mut(
            self.facility.as_mut().ok_or_else(not_founded)?,
        ))
    }

    /// A number above all that the facility has given out. Until it is first restored, this is
    /// the `seq` of the receipt that comes with the change being applied.
    fn next_epoch(&self) -> Result<u64, MhsError> {
        let facility = self.facility()?;
        Ok(facility.epoch_offset + facility.head.seq + 1)
    }

    fn apply(&mut self, proposal: Proposal, effects: &mut Effects) -> Result<Outcome, MhsError> {
        if !matches!(proposal.change, Change::Found(_)) {
            self.facility()?;
        }
        let outcome = match proposal.change {
            Change::Found(foundation) => self.found(*foundation, effects)?,
            Change::Invite(hash, invitation) => self.invite(hash, invitation, effects)?,
            Change::Admit(admission) => self.admit(admission, effects)?,
            Change::NoteVoters(voters) => self.note_voters(voters, effects),
            Change::Describe(description) => self.describe(*description, effects)?,
            Change::Append {
                bench,
                batch,
                summaries,
            } => self.append(&bench, batch, summaries, effects)?,
            Change::Session(change) => self.change_session(change, effects)?,
            Change::Access(change) => self.change_access(change, effects)?,
            Change::Approval(change) => self.change_approval(change, effects)?,
            Change::Orders(change) => self.change_orders(change, effects)?,
            Change::Maintenance(retire @ Maintenance::Retire(..)) if !proposal.is_migrated => {
                let outcome = self.maintain(retire, effects)?;
                self.end_steps_of_retired_benches(effects);
                outcome
            }
            Change::Maintenance(maintenance) => self.maintain(maintenance, effects)?,
            Change::Restore(restoration) => self.restore(*restoration, effects)?,
            Change::Plan(change) => self.change_plan(change, effects)?,
            Change::ReportVersion {
                process,
                key,
                version,
            } => self.report_version(process, key, version, effects)?,
            Change::Alarm(update) => self.change_alarm(update, effects),
            Change::Receiver(change) => self.change_receiver(change, effects)?,
            Change::SetApiUrls { member, urls } => self.set_api_urls(member, urls, effects),
            Change::Note => Outcome::Done,
            Change::Stop { order, confirmed } => self.owe_stop(&order, &confirmed, effects),
        };
        self.raise_cluster_version(effects);
        if let (Some(receipt), Outcome::Done | Outcome::Session(_)) = (proposal.receipt, &outcome) {
            self.record_own(receipt, effects)?;
        }
        Ok(outcome)
    }

    fn found(
        &mut self,
        foundation: Foundation,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        if self.facility.is_some() {
            let message = "the facility has been founded already";
            return Err(MhsError::new(Code::Internal, message));
        }
        self.facility = Some(Arc::new(Facility {
            head: foundation.genesis.head(),
            archived: foundation.genesis.head(),
            stamped: 0,
            genesis: foundation.genesis,
            settings: Settings::default(),
            restored_at: None,
            revoked_before: Timestamp::default(),
            epoch_offset: 0,
        }));
        self.access = Arc::new(foundation.access);
        self.roster = Arc::new(Roster::founded_by(foundation.member, foundation.key));
        effects
            .changed
            .extend([RowKey::Facility, RowKey::Access, RowKey::Roster]);
        Ok(Outcome::Done)
    }

    fn change_session(
        &mut self,
        change: SessionChange,
        effects: &mut Effects,
    ) -> Result<Outcome, MhsError> {
        let change = self.close_as_plan_ended(change);
        let leased = match &change {
            SessionChange::Open(session) => {
                // Its token may have been revoked while the request was on its way.
                if let Some(id) = &session.opened_with.token_id {
                    self.access.token(id)?.check(self.time)?;
                }
                self.check_session_room(&session.principal.id)?;
                Vec::new()
            }
            SessionChange::Renew(id) | SessionChange::Close(id) | SessionChange::Abandon(id, _) => {
                self.leases_of(id)
            }
            _ => Vec::new(),
        };
        let changed = Arc::make_mut(&mut self.sessions).apply(change, self.time)?;
        if changed.session.closed_at.is_some() {
            for lease in &leased {
                self.note_end(lease, &changed.session.end(), effects);
            }
        }
        self.reissue_orders(leased.iter().flat_map(Lease::benches).collect(), effects);
        let touched = changed.forgotten.into_iter();
        let touched = touched.chain([changed.session.id.clone()]);
        effects.changed.extend(touched.map(RowKey::Session));
        Ok(Outcome::Session(changed.session))
    }

    fn check_session_room(&self, principal: &str) -> Result<(), MhsError> {
        let hard = self.access.quota(principal).threshold(Limit::Sessions).hard;
        let ends = self
            .sessions
            .live_of(principal, self.time)
            .map(|it| it.expires_at);
        let ends: Vec<_> = ends.collect();
        match ends.iter().min().filter(|_| ends.len() >= hard as usize) {
            Some(first) => Err(Limit::Sessions.refusal(principal, hard, first.since(self.time))),
            None => Ok(()),
        }
    }
}

fn not_founded() -> MhsError {
    let message = "this member has not yet received the facility's state";
    MhsError::new(Code::Unavailable, message).reason("joining")
}
