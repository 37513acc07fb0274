//! A member's gauges. Each is what this member sees, so a partition shows as disagreement.

use std::path::PathBuf;
use std::sync::Arc;

use fabric_control_core::state::PlanEntry;
use fabric_server::ServedTls;
use fabric_telemetry::key;
use fabric_telemetry::metrics::{Gauge, Gauges, Report};
use fabric_trust::Identity;
use openraft::ServerState;

use super::alarms::alarms;
use super::benches::Benches;
use crate::cluster::Cluster;

const ROLES: [(ServerState, &str); 4] = [
    (ServerState::Leader, "leader"),
    (ServerState::Follower, "follower"),
    (ServerState::Candidate, "candidate"),
    (ServerState::Learner, "learner"),
];

pub struct MemberGauges {
    pub cluster: Arc<Cluster>,
    pub benches: Benches,
    pub identity: Identity,
    pub folder: PathBuf,
    /// None without TLS.
    pub api_tls: Option<ServedTls>,
}

impl Gauges for MemberGauges {
    fn report(&self, gauge: Gauge, to: &Report<'_>) {
        let (cluster, state) = (&self.cluster, self.cluster.state());
        let benches = state.benches.iter();
        let benches = benches.map(|(name, bench)| (name, bench, [(key::BENCH, name.as_str())]));
        match gauge {
            Gauge::Ready => to.flag(cluster.authority().is_ok(), &[]),
            Gauge::DiskAvailable | Gauge::DiskLimit => to.disk(gauge, &self.folder),
            Gauge::CertificateExpiry => {
                to.expiry("link", self.identity.expires_at());
                (self.api_tls.iter()).for_each(|it| to.expiry("api", it.expires_at()));
            }
            Gauge::RaftRole => {
                let own = cluster.metrics().state;
                for (role, name) in ROLES {
                    to.flag(role == own, &[(key::STATE, name)]);
                }
            }
            Gauge::RaftTerm => to.value(cluster.metrics().current_term as f64, &[]),
            Gauge::RaftLag => {
                let raft = cluster.metrics();
                for (id, matched) in raft.replication.iter().flatten() {
                    let held = matched.map_or(0, |entry| entry.index);
                    let lag = raft.last_log_index.unwrap_or(0).saturating_sub(held);
                    if let Some(name) = raft.membership_config.membership().get_node(id) {
                        to.value(lag as f64, &[(key::MEMBER, name)]);
                    }
                }
            }
            Gauge::MemberOnline => {
                for name in state.roster.members.keys() {
                    to.flag(cluster.is_online(name), &[(key::MEMBER, name.as_str())]);
                }
            }
            Gauge::Alarms => to.alarms(&cluster.name, &alarms(cluster, &self.benches)),
            Gauge::ClusterVersion => to.value(state.versions.cluster().into(), &[]),
            Gauge::BenchOnline => {
                let linked = self.benches.ready();
                benches.for_each(|(name, _, named)| to.flag(linked.contains(name), &named));
            }
            Gauge::BenchForked => {
                benches.for_each(|(_, bench, named)| to.flag(bench.fork.is_some(), &named));
            }
            Gauge::BenchDevices => benches.for_each(|(name, _, named)| {
                to.value(state.devices_of(name).count() as f64, &named);
            }),
            Gauge::ApprovalsPending => {
                let live = state.live_approvals(cluster.now());
                to.value(live.filter(|it| it.is_pending()).count() as f64, &[]);
            }
            Gauge::Plans => {
                for phase in ["queued", "running", "awaiting_decision"] {
                    let live = state.plans.values().filter(|it| it.is_live());
                    let count = live.filter(|it| phase_of(it) == phase).count();
                    to.value(count as f64, &[(key::STATE, phase)]);
                }
            }
            Gauge::RecordLength => {
                (state.facility.iter()).for_each(|it| to.value(it.head.seq as f64, &[]));
            }
            _ => {}
        }
    }
}

fn phase_of(plan: &PlanEntry) -> &'static str {
    match plan.waits_for_person() {
        true => "awaiting_decision",
        false if plan.is_queued() => "queued",
        false => "running",
    }
}
