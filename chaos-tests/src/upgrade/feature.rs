//! What the new build adds must wait for the last process, and work after it.

use std::collections::BTreeSet;

use anyhow::ensure;
use fabric_proto::CLUSTER_VERSION;
use fabric_schemas::MhsError;
use serde::Deserialize;
use serde_json::json;

use crate::facility::{Facility, Host};
use crate::persist;

/// The cluster version with which members began to compare their records' heads.
const HEAD_COMPARISON: u32 = 2;

/// From `x-fabric.status`, of either build.
#[derive(Deserialize)]
struct Status {
    cluster_version: u32,
    controls: Vec<Process>,
    benches: Vec<Process>,
    #[serde(default)]
    unavailable_features: Vec<MhsError>,
}

#[derive(Deserialize)]
struct Process {
    name: String,
    version: u32,
    /// The raft index at which this member's head last matched that of the member asked.
    agreed_at: Option<u64>,
}

impl Status {
    async fn at(facility: &Facility, member: Host) -> anyhow::Result<Self> {
        let client = facility.client(member, "operator")?;
        Ok(client.call_as("x-fabric.status", json!({})).await?)
    }

    /// Waits until this member knows that these processes have the new build.
    async fn after(facility: &Facility, member: Host, upgraded: &[Host]) -> anyhow::Result<Self> {
        persist(|| async {
            let status = Self::at(facility, member).await?;
            for host in upgraded {
                let mut processes = status.controls.iter().chain(&status.benches);
                ensure!(
                    processes
                        .any(|it| it.name == host.to_string() && it.version == CLUSTER_VERSION),
                    "{member} does not show {host} at version {CLUSTER_VERSION}"
                );
            }
            Ok(status)
        })
        .await
    }
}

pub async fn cluster_version(facility: &Facility) -> anyhow::Result<u32> {
    Ok(Status::at(facility, Host::Member(1)).await?.cluster_version)
}

/// For a facility in which some processes still have the old build, of version `old`.
pub async fn expect_held_back(
    facility: &Facility,
    old: u32,
    upgraded: &[Host],
) -> anyhow::Result<()> {
    let hosts = facility.size.hosts().into_iter();
    let remaining = hosts.filter(|host| !upgraded.contains(host));
    let remaining: BTreeSet<String> = remaining.map(|host| host.to_string()).collect();
    for member in facility.size.members() {
        let status = Status::after(facility, member, upgraded).await?;
        let version = status.cluster_version;
        ensure!(
            version == old,
            "{member} shows cluster version {version} too early"
        );
        ensure!(
            old >= HEAD_COMPARISON || status.controls.iter().all(|it| it.agreed_at.is_none()),
            "{member} compares heads too early"
        );
        if old == CLUSTER_VERSION || !upgraded.contains(&member) {
            continue;
        }
        let refusals = status.unavailable_features;
        ensure!(
            !refusals.is_empty(),
            "{member} names no feature that must wait"
        );
        for refusal in refusals {
            let waits_for = refusal.details.get("waits_for");
            let waits_for: BTreeSet<String> =
                serde_json::from_value(waits_for.cloned().unwrap_or_default())?;
            ensure!(
                waits_for == remaining,
                "{member} does not say that it waits for {remaining:?}: {refusal}"
            );
            println!("  {member}: {}", refusal.message);
        }
    }
    Ok(())
}

/// For a facility in which every process has the new build.
pub async fn expect_active(facility: &Facility, old: u32) -> anyhow::Result<()> {
    for member in facility.size.members() {
        let status = Status::after(facility, member, &facility.size.hosts()).await?;
        let version = status.cluster_version;
        ensure!(
            version == CLUSTER_VERSION && status.unavailable_features.is_empty(),
            "{member} still holds features back, at cluster version {version}"
        );
        persist(|| expect_heads_compared(facility, member)).await?;
    }
    match old == CLUSTER_VERSION {
        true => println!("both builds have version {old}, so no feature had to wait"),
        false => println!(
            "the cluster version rose from {old} to {CLUSTER_VERSION} with the last process"
        ),
    }
    println!("every member has compared its record's head with the others'");
    Ok(())
}

async fn expect_heads_compared(facility: &Facility, member: Host) -> anyhow::Result<()> {
    for other in Status::at(facility, member).await?.controls {
        ensure!(
            other.name == member.to_string() || other.agreed_at.is_some(),
            "{member} has not compared its head with {}'s",
            other.name
        );
    }
    Ok(())
}
