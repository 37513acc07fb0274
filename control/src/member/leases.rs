//! The methods for leases, and for the topology that widens them.

use std::collections::BTreeSet;

use fabric_access::Caller;
use fabric_access::session::{MAX_TTL_S, Session, out_of_scope};
use fabric_config::topology::Topology;
use fabric_control_core::state::{Change, Lease, OrderChange, State};
use fabric_facade::{Errand, invalid_param};
use fabric_proto::orders::{Tenant, lease_ended};
use fabric_schemas::owner::Cause;
use fabric_schemas::principal::Principal;
use fabric_schemas::reason::Reason;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, DeviceId, LeaseId, MhsError, Name, SessionId, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Answer, Member, answer, lifetime, with_reason};

const ACQUIRED: &str = "x-cap.labfabric.lease_acquired.v1";
const RENEWED: &str = "x-cap.labfabric.lease_renewed.v1";
const RELEASED: &str = "x-cap.labfabric.lease_released.v1";
pub(super) const BROKEN: &str = "x-cap.labfabric.lease_broken.v1";
const ENDED: &str = "x-cap.labfabric.leases_ended.v1";
const TOPOLOGY_SET: &str = "x-cap.labfabric.topology_set.v1";

/// A lease as one caller may see it.
#[derive(Serialize)]
struct Shown<'a> {
    lease: &'a LeaseId,
    epoch: u64,
    principal: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    session_id: Option<&'a SessionId>,
    device_ids: Vec<&'a DeviceId>,
    ttl_s: u64,
    expires_at: Timestamp,
    /// Benches that may not have heard yet.
    #[serde(skip_serializing_if = "Option::is_none")]
    pending: Option<Vec<Name>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Which {
    lease: LeaseId,
}

/// Whether the caller's token reaches as far as the one that the lease was taken with.
fn is_in_scope(lease: &Lease, state: &State, caller: &Caller) -> bool {
    let session = state.sessions.get(&lease.tenant.session_id);
    session.is_some_and(|it| caller.credential().includes(&it.opened_with))
}

fn show<'a>(lease: &'a Lease, state: &State, caller: &Caller) -> Shown<'a> {
    let (tenant, by) = (&lease.tenant, &caller.principal);
    let devices = lease.device_ids.iter();
    Shown {
        lease: &tenant.lease,
        epoch: tenant.epoch,
        principal: &tenant.principal,
        session_id: (tenant.principal == by.id && is_in_scope(lease, state, caller))
            .then_some(&tenant.session_id),
        device_ids: devices
            .filter(|id| by.is_operator() || caller.may_use(id))
            .collect(),
        ttl_s: lease.ttl_s,
        expires_at: state.lease_end(lease),
        pending: None,
    }
}

fn unreachable(bench: &Name) -> MhsError {
    let message = format!("the bench {bench} cannot store the lease, so nothing is leased");
    MhsError::new(Code::LeaseConflict, message)
        .reason("bench_unreachable")
        .detail("bench", bench)
        .remedy("Try again when the bench is online.")
}

fn held_by_plan(id: &LeaseId) -> MhsError {
    let message = format!("{id} is a plan's lease, and lasts as long as the plan");
    let mut error = MhsError::new(Code::LeaseConflict, message).reason("held_by_plan");
    error.retryable = false;
    error.remedy("Wait until the plan ends, or cancel it.")
}

fn check_leasable(caller: &Caller, session: &Session, device: &DeviceId) -> Result<(), MhsError> {
    if !caller.may_write(device) {
        let message = format!("a lease on {device} needs the right to write to it");
        return Err(MhsError::new(Code::CapabilityNotGranted, message));
    }
    if !session.devices.contains_key(device) {
        let message = format!("the session does not cover {device}");
        return Err(MhsError::new(Code::DeviceNotGranted, message));
    }
    Ok(())
}

impl Member {
    pub(super) async fn acquire_lease(&self, errand: &Errand<'_>, session: &Session) -> Answer {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Params {
            device_ids: BTreeSet<DeviceId>,
            ttl_s: u64,
            reason: Option<Reason>,
        }
        let (
            Params {
                device_ids,
                ttl_s,
                reason,
            },
            caller,
        ) = (errand.params()?, errand.caller);
        lifetime(ttl_s, MAX_TTL_S)?;
        if device_ids.is_empty() {
            return Err(invalid_param("device_ids", "name at least one device"));
        }
        (device_ids.iter()).try_for_each(|id| check_leasable(caller, session, id))?;
        let (state, id) = (self.cluster.state(), LeaseId::generate());
        let lease = Lease::new(id.clone(), session, device_ids, ttl_s, &state);
        // A caller that waits for a lease by asking again causes no writes.
        state.check_unleased(&lease.device_ids, self.cluster.now())?;
        let benches = lease.benches();
        if let Some(away) = benches.difference(&self.benches.ready()).next() {
            return Err(unreachable(away));
        }
        let input =
            json!({"lease": id, "device_ids": lease.device_ids, "ttl_s": ttl_s, "reason": reason});
        let receipt = self.account_of(errand, ACQUIRED, input);
        let pending = self
            .order(OrderChange::Acquire(lease), &receipt, benches.clone())
            .await?;
        if let Some(away) = pending.first() {
            let refusal = unreachable(away);
            let input = json!({"lease": id, "reason": refusal.message});
            let receipt = self.account_of(errand, RELEASED, input);
            // If this fails too, the lease is left to expire.
            drop(self.order(OrderChange::End(id), &receipt, benches).await);
            return Err(refusal);
        }
        self.show_lease(&id, caller, None)
    }

    pub(super) async fn renew_lease(&self, errand: &Errand<'_>) -> Answer {
        let Which { lease } = errand.params()?;
        let (lease, caller) = (self.own_lease(errand, lease)?, errand.caller);
        if let Some(device) = lease.asked.iter().find(|id| !caller.may_write(id)) {
            let message = format!("the right to write to {device}, which the lease needs, is gone");
            return Err(MhsError::new(Code::CapabilityNotGranted, message));
        }
        let id = &lease.tenant.lease;
        let receipt = self.account_of(errand, RENEWED, json!({"lease": id, "ttl_s": lease.ttl_s}));
        let pending = self.order(OrderChange::Renew(id.clone()), &receipt, lease.benches());
        self.show_lease(id, caller, Some(pending.await?))
    }

    pub(super) async fn release_lease(&self, errand: &Errand<'_>) -> Answer {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Params {
            lease: LeaseId,
        }
        #[derive(Default, Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Additions {
            abandon: Option<Reason>,
        }
        let Params { lease } = errand.params()?;
        // `Errand::params` leaves out every `x-` member.
        let given = errand.params.get("x-fabric").filter(|it| !it.is_null());
        let additions = (given.map(Additions::deserialize).transpose())
            .map_err(|error| invalid_param("x-fabric", &error.to_string()))?
            .unwrap_or_default();
        let lease = self.own_lease(errand, lease)?;
        self.end_lease(
            &errand.caller.principal,
            errand.session,
            RELEASED,
            &lease,
            additions.abandon,
        )
        .await
    }

    pub(super) async fn break_lease(&self, errand: &Errand<'_>) -> Answer {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Params {
            lease: LeaseId,
            reason: Reason,
        }
        let Params { lease, reason } = errand.params()?;
        let lease = self
            .cluster
            .state()
            .lease(&lease, self.cluster.now())?
            .clone();
        self.end_lease(
            &errand.caller.principal,
            errand.session,
            BROKEN,
            &lease,
            Some(reason),
        )
        .await
    }

    pub(super) fn list_leases(&self, errand: &Errand<'_>) -> Answer {
        let state = self.cluster.state();
        let leases = state.live_leases(self.cluster.now());
        let shown = leases.map(|lease| show(lease, &state, errand.caller));
        let leases: Vec<_> = shown.filter(|lease| !lease.device_ids.is_empty()).collect();
        answer(json!({ "leases": leases }))
    }

    pub(super) async fn set_topology(&self, errand: &Errand<'_>) -> Answer {
        let (topology, reason): (Topology, _) = with_reason(errand)?;
        let checked = topology.check(&self.cluster.state().directory);
        checked.map_err(|why| MhsError::new(Code::InvalidParams, why))?;
        let input =
            json!({"shared": topology.shared, "affects": topology.affects, "reason": reason});
        let receipt = self.account(&errand.caller.principal, TOPOLOGY_SET, input);
        let change = OrderChange::SetTopology(topology.clone());
        self.enact(Change::Orders(change), &receipt).await?;
        answer(topology)
    }

    /// The record of the leases that end because their session is closed, if it has any.
    pub(super) fn closing_receipt(&self, id: &SessionId) -> Option<Receipt> {
        let state = self.cluster.state();
        let leases = state.leases_in(std::slice::from_ref(id), self.cluster.now());
        let session = state.sessions.get(id).filter(|_| !leases.is_empty())?;
        let input = json!({"leases": leases, "reason": "their session was closed"});
        let receipt = self.account(&session.principal, ENDED, input);
        Some(session.claim(receipt))
    }

    fn account_of(&self, errand: &Errand<'_>, class: &'static str, input: Value) -> Receipt {
        let receipt = self.account(&errand.caller.principal, class, input);
        match errand.session {
            Some(session) => session.claim(receipt),
            None => receipt,
        }
    }

    fn own_lease(&self, errand: &Errand<'_>, id: LeaseId) -> Result<Lease, MhsError> {
        let state = self.cluster.state();
        let lease = state.lease(&id, self.cluster.now())?;
        if lease.tenant.principal != errand.caller.principal.id {
            return Err(lease_ended(&id));
        }
        if lease.tenant.is_plan {
            return Err(held_by_plan(&id));
        }
        (is_in_scope(lease, &state, errand.caller).then(|| lease.clone())).ok_or_else(out_of_scope)
    }

    fn show_lease(&self, id: &LeaseId, caller: &Caller, pending: Option<Vec<Name>>) -> Answer {
        let state = self.cluster.state();
        let lease = state.leases.get(id).ok_or_else(|| lease_ended(id))?;
        answer(Shown {
            pending,
            ..show(lease, &state, caller)
        })
    }

    /// With a `reason`, its outputs are abandoned: an operator breaks it, or its holder gives up.
    pub(super) async fn end_lease(
        &self,
        by: &Principal,
        session: Option<&Session>,
        class: &'static str,
        lease: &Lease,
        reason: Option<Reason>,
    ) -> Answer {
        let Tenant {
            lease: id,
            epoch,
            principal,
            ..
        } = &lease.tenant;
        let input = json!({"lease": id, "epoch": epoch, "holder": principal, "reason": reason});
        let mut receipt = self.account(by, class, input);
        if let Some(session) = session {
            receipt = session.claim(receipt);
        }
        let change = match reason {
            Some(reason) => {
                let cause = Cause::new(match class {
                    BROKEN => format!("its lease was broken: {reason}"),
                    _ => reason.to_string(),
                });
                OrderChange::Break(id.clone(), cause.by(&by.id))
            }
            None => OrderChange::End(id.clone()),
        };
        let pending = self.order(change, &receipt, lease.benches());
        answer(json!({"lease": id, "pending": pending.await?}))
    }
}
