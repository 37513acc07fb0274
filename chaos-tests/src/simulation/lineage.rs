//! A bench that reads the facility's record: as the successor of a lost disk, or after damage.

use std::rc::Rc;
use std::time::Duration;

use fabric_node_core::{Continuity, Event, Mending, Recorded, Recovery};
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{RawJson, Timestamp};
use serde_json::json;

use super::bench::Bench;
use super::disk::recorded;
use super::uplink::Uplink;

const AGAIN_AFTER: Duration = Duration::from_millis(100);

/// All that the record has under the bench's name. A real bench reads it in pages.
struct Lineage {
    /// Of earlier chains, without refusals.
    earlier: Vec<Recorded>,
    own: Vec<RawJson>,
    ended_at: Timestamp,
}

impl Lineage {
    async fn read(uplink: &Uplink) -> Option<Self> {
        let hardware = &uplink.bench.hardware;
        let (name, own) = (hardware.host.name(), hardware.genesis().digest());
        let read = uplink.ask(async move |member| {
            member.collect_tails().await?;
            let (state, store) = (member.cluster.state(), member.cluster.store());
            let chains: Vec<_> = state
                .holders(&name)
                .filter_map(|it| it.chain.as_ref())
                .collect();
            let earlier = chains.iter().filter(|chain| chain.id != own);
            let earlier = earlier
                .flat_map(|chain| store.receipts_of(chain.id))
                .map(recorded);
            Ok(Self {
                earlier: earlier.filter(|it| is_counted(&it.receipt)).collect(),
                own: store.receipts_of(own),
                ended_at: chains
                    .iter()
                    .map(|it| it.heard_at)
                    .max()
                    .unwrap_or_default(),
            })
        });
        read.await
    }

    fn earlier_receipts(&self) -> Vec<Receipt> {
        self.earlier.iter().map(|it| it.receipt.clone()).collect()
    }
}

fn is_counted(receipt: &Receipt) -> bool {
    receipt.status != Status::Rejected
}

async fn until_synced(bench: &Bench) {
    while !bench.hardware.disk.borrow().is_synced() {
        bench.world.sleep(AGAIN_AFTER).await;
    }
}

/// A new journal takes over what earlier chains did.
pub async fn inherit(uplink: Rc<Uplink>) {
    let (bench, disk) = (&uplink.bench, &uplink.bench.hardware.disk);
    while disk.borrow().continuity() == Continuity::Inheriting {
        bench.world.sleep(AGAIN_AFTER).await;
        let Some(lineage) = Lineage::read(&uplink).await else {
            continue;
        };
        bench.handle(Event::Inherited {
            receipts: lineage.earlier_receipts(),
            ended_at: lineage.ended_at,
            is_first: true,
        });
        until_synced(bench).await;
        disk.borrow_mut().inherit(lineage.earlier);
        bench.handle(Event::Continuity(Continuity::Whole));
    }
}

/// What a damaged bench does once an operator agrees. None if it cannot read the record.
pub async fn recover(uplink: &Uplink) -> Option<()> {
    let (bench, disk) = (&uplink.bench, &uplink.bench.hardware.disk);
    if !disk.borrow().is_damaged() {
        return Some(());
    }
    let lineage = Lineage::read(uplink).await?;
    until_synced(bench).await;
    disk.borrow_mut().restore(&lineage.own);

    let mut receipts = lineage.earlier_receipts();
    let own = disk
        .borrow()
        .receipts()
        .into_iter()
        .map(|it| recorded(it).receipt);
    receipts.extend(own.filter(is_counted));
    let ended_at = lineage.ended_at;
    for step in [
        Recovery::Begun,
        Recovery::Receipts { receipts, ended_at },
        Recovery::Recounted,
    ] {
        bench.handle(Event::Recovery(step));
    }

    let mut settled = Vec::new();
    for device in bench.core.borrow().devices() {
        let unknown = device.ledger.unsettled.iter();
        settled.extend(unknown.map(|it| (device.installed.id().clone(), it.command_id)));
    }
    let is_unknown = |it: Recorded| it.receipt.status == Status::Unknown;
    settled.retain(|command| !disk.borrow().outcome(command).is_some_and(is_unknown));
    let mending = Mending {
        by: Principal::new("operator:simulated", PrincipalKind::Operator),
        report: json!({}),
        intents: disk.borrow().intents(),
        settled,
    };
    bench.handle(Event::Recovery(Recovery::Mended(Box::new(mending))));
    until_synced(bench).await;
    disk.borrow_mut().mend();
    Some(())
}
