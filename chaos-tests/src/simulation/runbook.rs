//! What an operator's commands come to at a simulated member, and how one repairs itself.

use std::rc::Rc;
use std::time::Duration;

use fabric_config::settings::Settings;
use fabric_control_core::state::{Change, Maintenance, Proposal, PublicKey, bench_offline};
use fabric_schemas::MhsError;
use fabric_trust::Authority;

use super::founding::admission;
use super::lineage;
use super::member::Member;
use super::uplink::Uplink;
use crate::facility::Host;

use crate::testbed::Procedure;

const READMIT_EVERY: Duration = Duration::from_millis(500);
const READMIT_WITHIN: Duration = Duration::from_secs(15);

pub async fn follow(
    member: &Rc<Member>,
    authority: &Authority,
    uplink_of: impl Fn(Host) -> Rc<Uplink>,
    procedure: Procedure,
) -> Result<(), MhsError> {
    let (cluster, world) = (&member.cluster, &member.cluster.world);
    let commit = async |change| {
        let proposal = Proposal::new(world.new_id(), change);
        cluster.write_everywhere(&proposal).await.map(drop)
    };
    let maintain = |maintenance| commit(Change::Maintenance(maintenance));
    cluster.catch_up().await?;
    let state = cluster.state();
    match procedure {
        Procedure::Remove(leaver) if state.roster.members.contains_key(&leaver.name()) => {
            maintain(Maintenance::RemoveMember(leaver.name())).await
        }
        Procedure::Remove(_) => Ok(()),
        Procedure::Admit(host) => {
            if let Some(former) = state.benches.get(&host.name()) {
                maintain(Maintenance::Retire(host.name(), former.key)).await?;
            }
            // A key is admitted once, and the answer to an earlier attempt may have been lost.
            world.machine(host).renew_key();
            for change in
                admission(world, authority, host, cluster.time()).expect("the CA can sign")
            {
                commit(change).await?;
            }
            world.machine(host).awaits_token.set(false);
            Ok(())
        }
        Procedure::Recover(bench) => {
            let (uplink, name) = (uplink_of(bench), bench.name());
            let recovery = async move |_| {
                lineage::recover(&uplink)
                    .await
                    .ok_or_else(|| bench_offline(&name))
            };
            member.on_bench(&bench.name(), recovery).await
        }
        Procedure::SetDurability(durability) => {
            let settings = Settings {
                durability,
                ..Settings::default()
            };
            maintain(Maintenance::Set(settings)).await
        }
    }
}

/// Once its copy is damaged, a member has the others give its place to a new key, and starts afresh.
pub async fn repair(member: Rc<Member>) {
    let (cluster, world) = (&member.cluster, &member.cluster.world);
    let (name, machine) = (cluster.host.name(), world.machine(cluster.host));
    for other in world.size.members().into_iter().cycle() {
        world.sleep(READMIT_EVERY).await;
        if other == cluster.host || !machine.is_damaged.get() {
            continue;
        }
        let key = PublicKey::from(&machine.next_key().verifying_key());
        let change = Maintenance::Readmit(name.clone(), machine.public_key(), key);
        let proposal = Proposal::new(world.new_id(), Change::Maintenance(change));
        let readmit =
            async move |other: Rc<Member>| other.cluster.write_everywhere(&proposal).await;
        let deadline = world.now() + READMIT_WITHIN;
        if member
            .on_peer(&other.name(), deadline, readmit)
            .await
            .is_ok()
        {
            break;
        }
    }
    machine.renew_key();
    machine.is_damaged.set(false);
    cluster.store().wipe();
    cluster.process.kill();
}
