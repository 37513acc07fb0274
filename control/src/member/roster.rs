//! Members and benches that leave, and the certificates of those that stay.

use std::collections::BTreeSet;
use std::time::Duration;

use ed25519_dalek::VerifyingKey;
use fabric_control_core::acts;
use fabric_control_core::state::{Change, Maintenance, NodeId, Proposal, PublicKey};
use fabric_evidence::key_id;
use fabric_facade::methods::{RemoveMember, RemovedMember, RetireBench, RetiredBench, Retirement};
use fabric_facade::{AdminRequest, Handler};
use fabric_proto::Role;
use fabric_proto::bench::BenchCall;
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Code, MhsError, Name};
use fabric_trust::TrustError;
use futures::future::join_all;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{CATCH_UP_WITHIN, Member};
use crate::peer::{self, Holdings, Request};

const MEMBER_REMOVED: &str = "x-cap.labfabric.member_removed.v1";
const BENCH_RETIRED: &str = "x-cap.labfabric.bench_retired.v1";
const CERTIFICATE_RENEWED: &str = "x-cap.labfabric.certificate_renewed.v1";
const DISMISSED: &str = "dismissed";

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// For each of stopping a bench that retires, and copying its last artifacts.
const FAREWELL_WITHIN: Duration = Duration::from_secs(3);

pub(super) fn uncertified(error: TrustError) -> MhsError {
    MhsError::new(Code::Internal, error.to_string())
}

impl Member {
    /// A new member votes before it has copied every file, so a leaver may hold the only copy.
    async fn check_handed_over(&self, leaver: &Name, staying: &[&Name]) -> Result<(), MhsError> {
        if !self.cluster.is_online(leaver) {
            return Ok(());
        }
        let own = self.holdings_of(leaver).await?;
        let others = join_all(staying.iter().map(|name| self.holdings_of(name))).await;
        let has_all = |other: &Holdings| {
            other.archives.is_superset(&own.archives)
                && other.artifacts_wanted <= own.artifacts_wanted
        };
        if others.iter().flatten().any(has_all) {
            return Ok(());
        }
        let message = format!(
            "no other member has yet copied all of the archive files and artifacts of {leaver}"
        );
        Err(MhsError::new(Code::InvalidParams, message)
            .reason("files_not_copied")
            .remedy(
                "Try again later. Restarting a member makes it look for missing files at once.",
            ))
    }

    /// A member that was removed is heard until raft has let it go, since it may be the leader.
    pub(super) fn check_colleague(&self, name: &Name, id: NodeId) -> Result<(), MhsError> {
        let roster = self.cluster.state().roster;
        if !roster.replaced.contains(&id) {
            return Ok(());
        }
        let in_raft = self
            .cluster
            .metrics()
            .membership_config
            .membership()
            .get_node(&id)
            .is_some();
        let message = match roster.members.contains_key(name) {
            true => format!("another process has since joined as {name}"),
            false if in_raft => return Ok(()),
            false => format!("an operator has removed {name}"),
        };
        Err(MhsError::new(Code::Forbidden, message).reason(DISMISSED))
    }

    /// Waits until this member is known to have lost its place, and says how.
    pub async fn dismissal(&self) -> String {
        let cluster = &self.cluster;
        let removed = async {
            loop {
                sleep(CHECK_EVERY).await;
                if cluster.authority().is_ok()
                    && !cluster.state().roster.replaced.contains(&cluster.id)
                {
                    continue;
                }
                let others = cluster.peers.linked().borrow().clone();
                let ask = |other| {
                    peer::ask::<BTreeSet<Name>>(
                        &cluster.peers,
                        other,
                        &Request::Benches,
                        CHECK_EVERY,
                    )
                };
                let mut refusals = join_all(others.iter().map(ask))
                    .await
                    .into_iter()
                    .filter_map(Result::err);
                if let Some(refusal) = refusals.find(|refusal| refusal.has_reason(DISMISSED)) {
                    return refusal.message.clone();
                }
            }
        };
        tokio::select! {
            why = removed => why,
            at = self.identity.outranked(self.identity.generation()) => {
                format!("the facility was restored from a backup at {at}")
            }
        }
    }

    pub(super) async fn certify_bench(
        &self,
        name: &Name,
        key: &VerifyingKey,
    ) -> Result<String, MhsError> {
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        let bench = self
            .cluster
            .state()
            .registered(name, PublicKey::from(key))?
            .clone();
        let renewed = self
            .authority
            .renew(&bench.certificate_pem, self.cluster.now());
        let Some(certificate) = renewed.map_err(uncertified)? else {
            return Ok(bench.certificate_pem.clone());
        };
        let input = json!({"name": name, "key_id": key_id(key)});
        let receipt = self.account(
            &acts::process(Role::Bench, name),
            CERTIFICATE_RENEWED,
            input,
        );
        let command = Change::Maintenance(Maintenance::Certify(
            name.clone(),
            bench.key,
            certificate.clone(),
        ));
        self.cluster
            .write(&Proposal::recorded(command, &receipt))
            .await?;
        Ok(certificate)
    }

    /// A member holds the CA's key, so it needs nobody for this.
    pub(super) async fn keep_certified(&self) {
        loop {
            let renewed = self
                .authority
                .renew(&self.identity.certificate_pem(), self.cluster.now());
            if let Err(error) =
                renewed.and_then(|new| new.map_or(Ok(()), |pem| self.identity.adopt(&pem)))
            {
                tracing::error!(%error, "this member's certificate cannot be renewed");
            }
            sleep(CHECK_EVERY).await;
        }
    }
}

impl Handler<RemoveMember> for Member {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        leaver: RemoveMember,
    ) -> Result<RemovedMember, MhsError> {
        let state = self.cluster.state();
        state.check_removable(&leaver.name)?;
        let staying: Vec<_> = state.voters_without(&leaver.name).collect();
        let online = staying
            .iter()
            .filter(|name| self.cluster.is_online(name))
            .count();
        if online <= staying.len() / 2 {
            let message = format!(
                "only {online} of the {} members that would stay are online",
                staying.len()
            );
            let error = MhsError::new(Code::InvalidParams, message).reason("would_lose_quorum");
            return Err(error.remedy("Start or remove the members that are down first."));
        }
        self.check_handed_over(&leaver.name, &staying).await?;
        let receipt = self.account(&request.caller.principal, MEMBER_REMOVED, &leaver);
        self.enact(
            Change::Maintenance(Maintenance::RemoveMember(leaver.name.clone())),
            &receipt,
        )
        .await?;
        let voters = staying.into_iter().cloned().collect();
        Ok(RemovedMember {
            name: leaver.name,
            voters,
        })
    }
}

/// Facility stops will no longer reach the bench, so it is left stopped if it can be reached.
impl Handler<RetireBench> for Member {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: RetireBench,
    ) -> Result<RetiredBench, MhsError> {
        let RetireBench { name, reason } = params;
        let state = self.cluster.state();
        if !state.benches.contains_key(&name) && state.retired.contains_key(&name) {
            return Ok(RetiredBench {
                name,
                was_retired: true,
                retirement: None,
            });
        }
        let (key, by) = (state.bench(&name)?.key, &request.caller.principal);
        let order = StopOrder::new(
            by.clone(),
            "the bench is being retired",
            self.cluster.clock.now(),
        );
        let deadline = Instant::now() + FAREWELL_WITHIN;
        let stops = state.devices_of(&name).map(async |device| {
            let (device_id, order) = (device.device_id.clone(), order.clone());
            let stopped = self
                .benches
                .call(&name, &BenchCall::Stop { device_id, order }, deadline)
                .await;
            stopped.is_ok_and(|receipt| serde_json::from_str(receipt.get()).is_ok_and(is_completed))
        });
        let stopped = !join_all(stops).await.contains(&false);
        let collected = self.collect(&name).await;
        let _copied_or_not = tokio::time::timeout(FAREWELL_WITHIN, self.copy_artifacts()).await;

        let retirement = Retirement {
            reason,
            key_id: key.verifying_key().map(|key| key_id(&key)),
            stopped,
            collected,
        };
        let retired = RetiredBench {
            name: name.clone(),
            was_retired: false,
            retirement: Some(retirement),
        };
        let receipt = self.account(by, BENCH_RETIRED, &retired);
        self.enact(
            Change::Maintenance(Maintenance::Retire(name, key)),
            &receipt,
        )
        .await?;
        Ok(retired)
    }
}

fn is_completed(receipt: Receipt) -> bool {
    receipt.status == Status::Completed
}
