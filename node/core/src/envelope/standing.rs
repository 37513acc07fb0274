//! Standing orders as one device keeps them: arming, lockouts and the lease.

use fabric_proto::bench::{Actor, Command};
use fabric_proto::orders::{LeaseHolder, Orders, lease_ended};
use fabric_schemas::custody::DeviceControls;
use fabric_schemas::owner::{End, EndedLease};
use fabric_schemas::status::LeaseStatus;
use fabric_schemas::{Code, DeviceId, LeaseId, MhsError, SessionId};
use serde::{Deserialize, Serialize};

use super::{Ledger, Rules};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    version: u64,
    pub custody: DeviceControls,
    /// With its end, on the bench's running-time clock.
    lease: Option<(LeaseHolder, u64)>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    fence: Option<Fence>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    ended: Option<EndedLease>,
}

/// Which steps of a plan that holds `lease` are still taken.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Fence {
    lease: LeaseId,
    /// The latest in which a leader sent one.
    term: u64,
    /// The device has been stopped. A reset resumes nothing, however soon it comes.
    is_barred: bool,
}

impl Standing {
    /// Takes orders that were sent at `sent_ms`, unless they are older than those it has.
    ///
    /// The same version is taken again: the running-time clock stands still while the bench is
    /// down, so only the cluster knows what remains of a lease after a restart. But it can only
    /// shorten a lease: a member that has just restarted is behind the time, and overstates the rest.
    pub fn obey(&mut self, device: &DeviceId, orders: &Orders, sent_ms: u64) -> bool {
        let is_current = orders.version >= self.version;
        if is_current {
            let ends_by_ms = match &self.lease {
                _ if orders.version > self.version => u64::MAX,
                Some((_, ends_ms)) => *ends_ms,
                None => 0,
            };
            let ends_ms = |left_ms| sent_ms.saturating_add(left_ms).min(ends_by_ms);
            let lease = orders.leases.get(device).cloned();
            let mut custody = orders.custody.get(device).cloned().unwrap_or_default();
            if self.custody.is_news_to(Some(&custody)) {
                custody.merge(&self.custody);
            }
            *self = Self {
                version: orders.version,
                custody,
                ended: orders.ended.get(device).cloned(),
                lease: lease.map(|(holder, left_ms)| (holder, ends_ms(left_ms))),
                fence: self.fence.take(),
            };
        }
        is_current
    }

    /// The fence of the lease that it holds.
    fn fence(&mut self) -> Option<&mut Fence> {
        let (LeaseHolder { lease, .. }, _) = self.lease.as_ref()?;
        self.fence.take_if(|fence| fence.lease != *lease);
        Some(self.fence.get_or_insert_with(|| Fence {
            lease: lease.clone(),
            term: 0,
            is_barred: false,
        }))
    }

    /// Once a leader has sent a step, whatever came of it, an earlier leader's copy must not act.
    /// True if that is a change.
    pub fn note_term(&mut self, command: &Command) -> bool {
        let (Some(term), Some(lease)) = (command.clearance.term, command.lease.as_deref()) else {
            return false;
        };
        let behind = self
            .fence()
            .filter(|it| it.lease == lease && it.term < term);
        behind.map(|fence| fence.term = term).is_some()
    }

    pub fn bar_plan(&mut self) {
        if let Some(fence) = self.fence() {
            fence.is_barred = true;
        }
    }

    pub fn check_term(&self, command: &Command) -> Result<(), MhsError> {
        let is_its = |fence: &&Fence| command.lease.as_deref() == Some(fence.lease.as_str());
        match (command.clearance.term, self.fence.as_ref().filter(is_its)) {
            (Some(_), Some(fence)) if fence.is_barred => {
                let message = "the device has been stopped since the plan began";
                Err(MhsError::new(Code::EstopEngaged, message).reason("stopped_during_plan"))
            }
            (Some(term), Some(fence)) if term < fence.term => {
                let message = "a later leader has taken this plan over";
                Err(MhsError::new(Code::LeaseConflict, message).reason("term_superseded"))
            }
            _ => Ok(()),
        }
    }

    /// The live lease, and the milliseconds that remain of it.
    fn holder(&self, now_ms: u64) -> Option<(&LeaseHolder, u64)> {
        let (holder, ends_ms) = self.lease.as_ref()?;
        (now_ms < *ends_ms).then(|| (holder, ends_ms - now_ms))
    }

    pub fn remaining_ms(&self, lease: &LeaseId, now_ms: u64) -> Option<u64> {
        let (holder, remaining_ms) = self.holder(now_ms)?;
        (holder.lease == *lease).then_some(remaining_ms)
    }

    pub fn lease_of(&self, session: &SessionId) -> Option<&LeaseId> {
        let (holder, _) = self.lease.as_ref()?;
        (holder.session_id == *session).then_some(&holder.lease)
    }

    /// How a lease was ended, if that happened before its time.
    pub fn end_of(&self, lease: &LeaseId) -> Option<&End> {
        let ended = self.ended.as_ref().filter(|it| it.lease == *lease);
        ended.map(|it| &it.end)
    }

    /// Whoever holds the lease may make the device safe from any of its sessions.
    pub fn check_holder(&self, by: &Actor, now_ms: u64) -> Result<(), MhsError> {
        let held = self.holder(now_ms).map(|(holder, _)| holder.lease.as_str());
        self.check_lease(by, held, false, now_ms).map(drop)
    }

    pub fn lease_status(&self, now_ms: u64) -> Option<LeaseStatus> {
        self.holder(now_ms)
            .map(|(holder, remaining_ms)| LeaseStatus {
                principal: holder.principal.clone(),
                epoch: holder.epoch,
                remaining_ms,
            })
    }

    /// The lease that `by` acts under, if the device has one. The session that holds it need
    /// not name it; another session of the same principal must. A plan's lease admits only its steps.
    pub fn check_lease(
        &self,
        by: &Actor,
        named: Option<&str>,
        is_step: bool,
        now_ms: u64,
    ) -> Result<Option<&LeaseHolder>, MhsError> {
        let held = self.holder(now_ms);
        if named.is_some_and(|named| held.is_none_or(|(holder, _)| holder.lease != named)) {
            return Err(lease_ended("the lease"));
        }
        let Some((holder, remaining_ms)) = held else {
            return Ok(None);
        };
        let is_its_session = holder.session_id == by.session_id;
        let has_key = match holder.is_plan {
            true => is_step && is_its_session,
            false => named.is_some() || is_its_session,
        };
        if has_key && holder.principal == by.principal.id {
            return Ok(Some(holder));
        }
        let principal = &holder.principal;
        let seconds = remaining_ms.div_ceil(1000);
        let message = match holder.is_plan {
            true => format!("a plan of {principal} has the device until it ends"),
            false => format!("{principal} has leased the device for another {seconds} s"),
        };
        Err(MhsError::new(Code::LeaseConflict, message)
            .reason("leased")
            .detail("holder", principal)
            .detail("epoch", holder.epoch)
            .detail("retry_after_ms", remaining_ms))
    }
}

impl Ledger {
    pub fn is_armed(&self, rules: &Rules) -> bool {
        let served = self.instance.map(|(_, instance_id)| instance_id);
        match &self.standing.custody.arming {
            Some(arming) if !arming.armed || served == Some(arming.instance_id) => arming.armed,
            _ => rules.armed,
        }
    }

    /// Whether anything may move the device.
    pub fn check_custody(&self, rules: &Rules) -> Result<(), MhsError> {
        let custody = &self.standing.custody;
        if let Some(first) = custody.lockouts.first() {
            let message = format!("the device was locked out {first}");
            return Err(MhsError::new(Code::HardwareDisabled, message)
                .reason("locked_out")
                .detail("lockouts", &custody.lockouts)
                .remedy("Ask that operator. A reset does not lift a lockout."));
        }
        if self.is_armed(rules) {
            return Ok(());
        }
        let message = match custody.arming.as_ref().filter(|arming| !arming.armed) {
            Some(arming) => format!("the device was disarmed {}", arming.tag),
            None => "the device is not armed, so nothing may move it".to_owned(),
        };
        Err(MhsError::new(Code::HardwareDisabled, message)
            .reason("not_armed")
            .remedy("Ask an operator to arm it with `labfabric arm`."))
    }
}
