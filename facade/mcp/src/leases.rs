//! `mhs__lease`. A capability's tool has no argument for a lease, so the projection adds it.

use std::collections::{BTreeMap, BTreeSet};

use fabric_access::session::MAX_TTL_S;
use fabric_schemas::{Code, DeviceId, LeaseId, MhsError};
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;

use super::Projection;
use super::reply::{Answer, Reply};
use super::sessions::Scope;
use fabric_facade::invalid_param;
use fabric_facade::methods::{AcquireLease, LeaseView, ListLeases, ReleaseLease, RenewLease};
use fabric_facade::{Document, IntoRequest, parse_param};

const USUAL_TTL_S: u64 = 600;
/// What a session is sure to have left.
const LONGEST_TTL_S: u64 = MAX_TTL_S / 3;

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "snake_case")]
pub enum Action {
    Acquire {
        device_ids: Vec<String>,
        ttl_s: Option<u64>,
        reason: Option<String>,
    },
    Renew {
        lease: LeaseId,
    },
    Release {
        lease: LeaseId,
    },
    List {},
}

/// Each device's lease, and the session that it lives in. One that has ended stays until it is
/// released or replaced: its former holder is then refused, and does not act unawares.
#[derive(Default)]
pub struct Leases(Mutex<BTreeMap<DeviceId, (LeaseId, Scope)>>);

impl Leases {
    pub fn on(&self, device: &DeviceId) -> Option<LeaseId> {
        self.0.lock().get(device).map(|(lease, _)| lease.clone())
    }

    pub fn live_in(&self, scope: &Scope) -> bool {
        self.0.lock().values().any(|(_, it)| it == scope)
    }

    fn scope_of(&self, lease: &LeaseId) -> Option<Scope> {
        let held = self.0.lock();
        held.values()
            .find(|(id, _)| id == lease)
            .map(|(_, scope)| scope.clone())
    }

    fn remember(&self, granted: Document<LeaseView>, scope: &Scope) -> Reply {
        let entry = |device: &DeviceId| (device.clone(), (granted.lease.clone(), scope.clone()));
        self.0.lock().extend(granted.device_ids.iter().map(entry));
        Reply::of(granted)
    }
}

impl Projection {
    pub(super) async fn lease(&self, action: Action) -> Answer {
        let leases = &self.memory.leases;
        match action {
            Action::Acquire {
                device_ids,
                ttl_s,
                reason,
            } => {
                let ttl_s = ttl_s.unwrap_or(USUAL_TTL_S);
                if ttl_s > LONGEST_TTL_S {
                    return Err(invalid_param(
                        "ttl_s",
                        &format!("at most {LONGEST_TTL_S}; renew it for longer"),
                    ));
                }
                let ids = device_ids.iter().map(|name| self.device_id(name));
                let ids: BTreeSet<_> = ids.collect::<Result<_, _>>()?;
                let scope = Scope::reserving(ids.clone());
                let acquire = AcquireLease {
                    device_ids: ids,
                    ttl_s,
                    reason: parse_param("reason", reason)?,
                };
                let granted = self.call_within(&scope, acquire.verbatim()).await?;
                Ok(leases.remember(granted, &scope))
            }
            Action::Renew { lease } => {
                let scope = self.scope_for(&lease).await?;
                let granted = self
                    .call_within(&scope, RenewLease { lease }.verbatim())
                    .await?;
                Ok(leases.remember(granted, &scope))
            }
            Action::Release { lease } => self.release(lease).await,
            Action::List {} => self.call(ListLeases {}.verbatim()).await.map(Reply::of),
        }
    }

    async fn release(&self, lease: LeaseId) -> Answer {
        let leases = &self.memory.leases;
        let release = ReleaseLease {
            lease: lease.clone(),
            additions: None,
        };
        self.check_none_on(&lease).await?;
        let scope = self.scope_for(&lease).await?;
        let result = match self.call_within(&scope, release.verbatim()).await {
            Err(error)
                if error.code == Code::LeaseConflict && leases.scope_of(&lease).is_some() =>
            {
                json!({"had_ended": true})
            }
            result => result?.json,
        };
        leases.0.lock().retain(|_, (id, _)| *id != lease);
        Ok(Reply::of(result))
    }

    /// A release leaves on what was switched on under the lease, and only a hand-over may do that.
    async fn check_none_on(&self, lease: &LeaseId) -> Result<(), MhsError> {
        let listed = self.call(ListLeases {}).await?;
        let Some(meant) = listed.leases.iter().find(|it| it.lease == *lease) else {
            return Ok(());
        };
        for device in &meant.device_ids {
            let leased = self.output(device).await?.filter(|it| it.is_leased);
            if self.owner_of(leased.as_ref()).is_some() {
                let message = format!(
                    "the lease was not released, because that would leave {} on with no owner",
                    device.path()
                );
                return Err(MhsError::new(Code::PreconditionUnmet, message)
                    .reason("output_on")
                    .remedy(
                        "First switch it off with mhs__safe, or hand it over with mhs__keep_on.",
                    ));
            }
        }
        Ok(())
    }

    /// A lease that was acquired through another member is reached from any session.
    async fn scope_for(&self, lease: &LeaseId) -> Result<Scope, MhsError> {
        match self.memory.leases.scope_of(lease) {
            Some(scope) => Ok(scope),
            None => self.any_scope(false).await,
        }
    }
}
