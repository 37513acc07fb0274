//! The facility's time in the state: the leader's stamps, and an operator's correction.

use std::sync::Arc;
use std::time::Duration;

use fabric_access::session::Session;
use fabric_schemas::Timestamp;
use fabric_schemas::time::FacilityTime;

use super::benches::date_no_later;
use super::{Bench, Effects, RowKey, State};

impl State {
    pub fn facility_time(&self) -> FacilityTime {
        FacilityTime {
            era: self.era,
            time: self.time,
        }
    }

    /// An entry may follow a correction in the log, and have been stamped before it. Its era shows that.
    pub(super) fn advance_time(&mut self, stamp: FacilityTime, effects: &mut Effects) {
        if stamp.era > self.era {
            effects.changed.insert(RowKey::Era);
        }
        FacilityTime {
            era: self.era,
            time: self.time,
        } = stamp.max(self.facility_time());
        effects.changed.insert(RowKey::Time);
    }

    pub(super) fn set_time(&mut self, time: Timestamp, effects: &mut Effects) {
        let (back_by, era) = (self.time.since(time), self.era + 1);
        self.advance_time(FacilityTime { era, time }, effects);
        if !back_by.is_zero() {
            self.move_deadlines_back(back_by, effects);
            self.move_bench_dates_back(back_by, effects);
        }
    }

    /// An arming that stayed in the future would outrank every later decision after a restore, and
    /// a chain that was last heard of in the future would drain the budgets that are inherited.
    fn move_bench_dates_back(&mut self, by: Duration, effects: &mut Effects) {
        let now = self.time;
        let correct = |holder: &mut Arc<Bench>| {
            let holder = Arc::make_mut(holder);
            for chain in holder.chain.iter_mut().filter(|it| it.heard_at > now) {
                chain.heard_at = chain.heard_at.minus(by);
            }
            for controls in holder.custody.values_mut() {
                date_no_later(controls, now);
            }
            // The bench keeps a copy of its controls.
            holder.orders_version += 1;
        };
        for (name, bench) in Arc::make_mut(&mut self.benches).iter_mut() {
            correct(bench);
            effects.changed.insert(RowKey::Bench(name.clone()));
        }
        for (name, holders) in Arc::make_mut(&mut self.retired).iter_mut() {
            holders.iter_mut().for_each(correct);
            effects.changed.insert(RowKey::Retired(name.clone()));
        }
    }

    /// Whatever runs for a while keeps the time that it had left, and whatever has ended stays
    /// ended. Only a token from before the wrong time keeps its date, and so may be valid again.
    fn move_deadlines_back(&mut self, by: Duration, effects: &mut Effects) {
        let now = self.time;
        let back = |time: &mut Timestamp| *time = time.minus(by);

        let access = Arc::make_mut(&mut self.access);
        for token in access.tokens.values_mut().filter(|it| it.created_at > now) {
            back(&mut token.created_at);
            token.expires_at.iter_mut().for_each(back);
        }
        for sign_in in (access.tokens.values_mut()).filter_map(|it| it.sign_in.as_mut()) {
            sign_in.move_back(by);
        }
        for exception in &mut access.overrides {
            back(&mut exception.expires_at);
        }
        let move_session = |session: &mut Session| {
            back(&mut session.expires_at);
            session.closed_at.iter_mut().for_each(back);
            let credential = &mut session.opened_with;
            if let Some(Ok(token)) = credential.token_id.as_ref().map(|id| access.token(id)) {
                credential.expires_at = token.expires_at;
            }
        };
        let sessions = self.sessions.iter().map(|session| {
            let mut session = Session::clone(session);
            move_session(&mut session);
            effects.changed.insert(RowKey::Session(session.id.clone()));
            session
        });
        self.sessions = Arc::new(sessions.collect());

        for (id, entry) in Arc::make_mut(&mut self.plans) {
            let spec = Arc::make_mut(&mut entry.spec);
            back(&mut spec.submitted_at);
            move_session(&mut spec.session);
            let progress = Arc::make_mut(&mut entry.progress);
            progress.started_at.iter_mut().for_each(back);
            progress.ended_at.iter_mut().for_each(back);
            for attempt in &mut progress.attempts {
                back(&mut attempt.started_at);
                attempt.ended_at.iter_mut().for_each(back);
            }
            (effects.changed).extend([RowKey::Plan(*id), RowKey::Progress(*id)]);
        }
        for lease in Arc::make_mut(&mut self.leases).values_mut() {
            back(&mut lease.expires_at);
            lease.renewed_at.iter_mut().for_each(back);
        }
        for permit in Arc::make_mut(&mut self.permits) {
            back(&mut permit.expires_at);
        }
        for (id, approval) in Arc::make_mut(&mut self.approvals) {
            let approval = Arc::make_mut(approval);
            back(&mut approval.requested_at);
            back(&mut approval.expires_at);
            effects.changed.insert(RowKey::Approval(id.clone()));
        }
        for invitation in Arc::make_mut(&mut self.roster).invitations.values_mut() {
            back(&mut invitation.expires_at);
        }
        let rows = [
            RowKey::Access,
            RowKey::Leases,
            RowKey::Permits,
            RowKey::Roster,
        ];
        effects.changed.extend(rows);
    }
}
