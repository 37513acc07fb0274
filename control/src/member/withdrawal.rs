//! Ends what a principal began under a right that it has since lost: its leases, its running work
//! and its outputs. Its sessions stay, for the rights that it still has.
//!
//! It holds what is under way against the present grants, and not against a change. So the same
//! pass serves after a change, and when a bench that missed one links again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fabric_schemas::access::{Caller, Principal, PrincipalKind, Reason};
use fabric_schemas::bench::{Actor, BenchCall, OperationSummary, SafetyStatus};
use fabric_schemas::contract::Purpose;
use fabric_schemas::manifest::{Binding, Manifest, WhenAbandoned};
use fabric_schemas::orders::Tag;
use fabric_schemas::owner::OutputState;
use fabric_schemas::session::Session;
use fabric_schemas::time::millis;
use fabric_schemas::{CapabilityId, CommandId, DeviceId, Labels, MhsError, Name};
use fabric_schemas::{SessionId, Timestamp};
use futures::future::join_all;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::json;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::leases::BROKEN;
use super::links::{Linked, offline};
use super::plans::CANCELLED;
use super::{CATCH_UP_WITHIN, Member};
use crate::state::{Command, PlanChange, State};

const WHY: &str = "the grant that allowed it was withdrawn";
const ANSWER_WITHIN: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// What a live session could do on one bench when it opened, and may no longer.
struct Loss {
    session: Arc<Session>,
    capabilities: BTreeMap<DeviceId, Vec<CapabilityId>>,
    /// The devices on which nothing is left to it that has an effect.
    devices: BTreeSet<DeviceId>,
    caller: Caller,
}

fn losses(state: &State, only: Option<&Name>, now: Timestamp) -> BTreeMap<Name, Vec<Loss>> {
    let mut all = BTreeMap::<Name, Vec<Loss>>::new();
    for session in state.sessions.iter().filter(|it| it.ends_at() > now) {
        let (grants, directory) = (state.access.grants.clone(), state.directory.clone());
        let caller = Caller::new(session.principal.clone(), grants, directory);
        let mut own = BTreeMap::new();
        for (id, listed) in &session.devices {
            let bench = id.bench().filter(|it| only.is_none_or(|only| only == it));
            let (Some(bench), Some(device)) = (bench, state.directory.get(id)) else {
                continue;
            };
            let may = |it: &&Binding| caller.may(it.required_right(), id, &it.capability_id);
            let (kept, mut lost): (Vec<_>, Vec<_>) = effects(device).partition(may);
            lost.retain(|it| listed.iter().any(|(class, _)| *class == it.capability_id));
            if lost.is_empty() {
                continue;
            }
            let loss = own.entry(bench).or_insert_with(|| Loss {
                session: session.clone(),
                capabilities: BTreeMap::new(),
                devices: BTreeSet::new(),
                caller: caller.clone(),
            });
            let lost = lost.iter().map(|it| it.capability_id.clone());
            loss.capabilities.insert(id.clone(), lost.collect());
            loss.devices.extend(kept.is_empty().then(|| id.clone()));
        }
        for (bench, loss) in own {
            all.entry(bench).or_default().push(loss);
        }
    }
    all
}

fn effects(device: &Manifest) -> impl Iterator<Item = &Binding> {
    let description = &device.description;
    let bindings = description.capabilities.iter();
    bindings.filter(|it| Purpose::of(description, &it.capability_id) == Purpose::Effect)
}

fn why() -> Reason {
    Reason::try_from(WHY.to_owned()).unwrap_or_default()
}

impl Member {
    /// After `by` has changed the grants. The result is the benches that have yet to hear.
    pub(super) async fn withdraw(&self, by: &Principal) -> Vec<Name> {
        let passes = self
            .losses(None)
            .await
            .into_iter()
            .map(async |(bench, losses)| {
                let outcome = self.withdraw_at(&bench, &losses, by).await;
                outcome.is_err().then_some(bench)
            });
        join_all(passes).await.into_iter().flatten().collect()
    }

    pub(super) async fn withdraw_when_linked(&self, linked: &Linked) {
        let bench = linked.link.name();
        let pass = async || {
            self.cluster.authority()?;
            if self.losses(Some(bench)).await.is_empty() {
                return Ok(());
            }
            // A member that is behind may have missed a grant that gave the right back.
            self.cluster.catch_up(CATCH_UP_WITHIN).await?;
            let losses = self.losses(Some(bench)).await.remove(bench);
            (self.withdraw_at(bench, &losses.unwrap_or_default(), &self.principal())).await
        };
        while linked.link.ready().await && pass().await.is_err() {
            sleep(RETRY_AFTER).await;
        }
    }

    async fn losses(&self, only: Option<&Name>) -> BTreeMap<Name, Vec<Loss>> {
        let (state, only, now) = (self.cluster.state(), only.cloned(), self.cluster.now());
        let found = spawn_blocking(move || losses(&state, only.as_ref(), now));
        found.await.unwrap_or_default()
    }

    /// One failure does not spare the others.
    async fn withdraw_at(
        &self,
        bench: &Name,
        losses: &[Loss],
        by: &Principal,
    ) -> Result<(), MhsError> {
        let mut outcome = Ok(());
        for loss in losses {
            outcome = outcome.and(self.break_leases(loss, by).await);
            outcome = outcome.and(self.cancel_work(bench, loss).await);
            outcome = outcome.and(self.switch_off(bench, loss, by).await);
        }
        outcome
    }

    /// A plan keeps its lease until it meets the refusal of a step.
    async fn break_leases(&self, loss: &Loss, by: &Principal) -> Result<(), MhsError> {
        let is_lost = |id| loss.capabilities.contains_key(id) && !loss.caller.may_write(id);
        let (state, now) = (self.cluster.state(), self.cluster.now());
        for lease in state.live_leases(now) {
            let tenant = &lease.tenant;
            if tenant.session_id == loss.session.id
                && !tenant.is_plan
                && lease.asked.iter().any(is_lost)
                && let Err(error) = self.end_lease(by, None, BROKEN, lease, Some(why())).await
                // The pass for another of its benches may have come first.
                && self.cluster.state().lease(&tenant.lease, now).is_ok()
            {
                return Err(error);
            }
        }
        Ok(())
    }

    async fn cancel_work(&self, bench: &Name, loss: &Loss) -> Result<(), MhsError> {
        let session_id = loss.session.id.clone();
        let listed = self.ask_bench(bench, BenchCall::ListOperations { session_id });
        let operations: Vec<OperationSummary> = listed.await?;
        for operation in operations {
            let lost = loss.capabilities.get(&operation.device_id);
            if operation.state.is_in_progress()
                && lost.is_some_and(|lost| lost.contains(&operation.capability_id))
            {
                let cancel = BenchCall::CancelOperation {
                    principal: Principal::new(self.principal().id, PrincipalKind::Operator),
                    operation_id: operation.operation_id,
                    reason: Some(WHY.to_owned()),
                };
                self.ask_bench::<IgnoredAny>(bench, cancel).await?;
            }
        }
        Ok(())
    }

    /// Its owner could no longer do so itself. As with any owner that has gone, `hold` exempts it.
    async fn switch_off(&self, bench: &Name, loss: &Loss, by: &Principal) -> Result<(), MhsError> {
        let directory = self.cluster.state().directory;
        let goes_off = |id: &&DeviceId| {
            let fabric = directory.get(*id).map(|it| &it.description.fabric);
            fabric.is_some_and(|it| it.when_abandoned == WhenAbandoned::Safe)
        };
        let device_ids = Vec::from_iter(loss.devices.iter().filter(goes_off).cloned());
        if device_ids.is_empty() {
            return Ok(());
        }
        let permits = Vec::new();
        let asked = self.ask_bench(
            bench,
            BenchCall::SafetyStatus {
                device_ids,
                permits,
            },
        );
        let statuses: Vec<SafetyStatus> = asked.await?;
        for SafetyStatus {
            device_id, output, ..
        } in statuses
        {
            let Some(output) = output.filter(|it| {
                it.state == OutputState::Owned
                    && it.principal.as_ref() == Some(&loss.session.principal.id)
            }) else {
                continue;
            };
            if output.is_plan {
                self.cancel_plan_of(&loss.session.id, by).await?;
                continue;
            }
            let safe = BenchCall::Safe {
                device_id,
                by: Actor {
                    principal: by.clone(),
                    session_id: SessionId::transient(),
                    session_remaining_ms: millis(ANSWER_WITHIN),
                    labels: Labels::default(),
                    client: None,
                },
                command_id: CommandId::generate(),
            };
            self.ask_bench::<IgnoredAny>(bench, safe).await?;
        }
        Ok(())
    }

    /// Only the plan's own end passes its lease.
    async fn cancel_plan_of(&self, session: &SessionId, by: &Principal) -> Result<(), MhsError> {
        let state = self.cluster.state();
        let mut running = state
            .plans
            .values()
            .filter(|it| it.course.verdict.is_none());
        let Some(held) = running.find(|it| it.charter.session.id == *session) else {
            return Ok(());
        };
        let tag = Tag {
            by: by.id.clone(),
            at: self.cluster.now(),
            reason: why(),
        };
        let receipt = self.on_plan(&held.charter, by, CANCELLED, json!({"reason": WHY}));
        let cancel = Command::Plan(PlanChange::Cancel(held.charter.id, tag));
        self.enact(cancel, &receipt).await.map(drop)
    }

    async fn ask_bench<T: DeserializeOwned>(
        &self,
        bench: &Name,
        call: BenchCall,
    ) -> Result<T, MhsError> {
        let answer = self.call_bench(bench, &call, Instant::now() + ANSWER_WITHIN);
        serde_json::from_str(answer.await?.get()).map_err(|_| offline(bench))
    }
}
