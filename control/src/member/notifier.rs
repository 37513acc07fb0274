//! The runtime of each receiver's [`Delivery`], which exists only while this member leads. Each has a
//! task of its own, so a slow receiver holds up no other.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use fabric_control_core::delivery::Delivery;
use fabric_control_core::state::{Change, Proposal, ReceiverChange, ReceiverEntry, RequestId};
use fabric_notify::HandedOver;
use fabric_schemas::Name;
use fabric_schemas::alarm::Alarm;
use fabric_schemas::ids::random_bytes;
use fabric_schemas::notify::Receiver;
use parking_lot::Mutex;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep};

use super::alarms::keep_reviewing;
use super::benches::Benches;
use super::recorder::with_context;
use super::stamps::keep_stamping;
use crate::cluster::Cluster;

/// What happens within this time goes into one message.
const LOOK_EVERY: Duration = Duration::from_millis(500);
const READ_BYTES: usize = 1024 * 1024;

/// The alarms of each receiver.
type Outages = Arc<Mutex<BTreeMap<Name, Vec<Alarm>>>>;

/// Reviews alarms, sends notifications and has the record time-stamped whenever this member leads.
pub async fn keep_notifying(cluster: Arc<Cluster>, benches: Benches) {
    let (cluster, benches) = (&cluster, &benches);
    let lead = |_term| async move {
        let outages = Outages::default();
        let of_authority: Mutex<Option<Alarm>> = Mutex::default();
        let of_outsiders = || {
            let mut alarms = Vec::from_iter(outages.lock().values().flatten().cloned());
            alarms.extend(of_authority.lock().clone());
            alarms
        };
        tokio::select! {
            never = keep_reviewing(cluster, benches, of_outsiders) => match never {},
            never = keep_stamping(cluster, &of_authority) => match never {},
            never = follow_receivers(cluster, &outages) => match never {},
        }
    };
    cluster.whenever_leading(lead).await;
}

/// Dropping it ends every receiver's task.
async fn follow_receivers(cluster: &Arc<Cluster>, outages: &Outages) -> Infallible {
    let mut tasks = JoinSet::new();
    let mut served: BTreeMap<Name, (Receiver, AbortHandle)> = BTreeMap::new();
    loop {
        let receivers = cluster.state().receivers;
        served.retain(|name, (receiver, task)| {
            let is_current = receivers
                .get(name)
                .is_some_and(|it| it.receiver == *receiver);
            if !is_current {
                task.abort();
            }
            is_current && !task.is_finished()
        });
        while tasks.try_join_next().is_some() {}
        outages.lock().retain(|name, _| served.contains_key(name));
        for (name, entry) in receivers.iter() {
            served.entry(name.clone()).or_insert_with(|| {
                let serving = serve(cluster.clone(), entry.clone(), outages.clone());
                (entry.receiver.clone(), tasks.spawn(serving))
            });
        }
        sleep(LOOK_EVERY).await;
    }
}

async fn serve(cluster: Arc<Cluster>, entry: Arc<ReceiverEntry>, outages: Outages) {
    let (receiver, name) = (&entry.receiver, &entry.receiver.name);
    let seed = u64::from_le_bytes(random_bytes());
    let mut delivery = with_context(&cluster, |cx| Delivery::new(&entry, seed, cx));
    let (facility, mut handed) = (&cluster.endpoint_id, HandedOver::default());
    loop {
        let alarms = delivery.alarms(Instant::now().into_std());
        outages.lock().insert(name.clone(), alarms);
        sleep(LOOK_EVERY).await;
        if cluster.check_copy().is_err() {
            continue;
        }
        read_record(&cluster, &mut delivery).await;
        if let Some(message) = with_context(&cluster, |cx| delivery.due(cx)) {
            let sent = fabric_notify::send(receiver, facility, &message, &mut handed).await;
            if let Err(error) = &sent {
                tracing::warn!(receiver = %name, %error, "a notification was not delivered");
            }
            let sent = sent.map_err(|error| error.kind);
            delivery.sent(sent, Instant::now().into_std());
        }
        if let Some(seq) = with_context(&cluster, |cx| delivery.unsaved(cx)) {
            let told = Change::Receiver(ReceiverChange::Told(name.clone(), seq));
            let proposal = Proposal::new(RequestId::generate(), told);
            let _else_next_time = cluster.write(&proposal).await;
        }
    }
}

/// Up to where the record ended when it began, so that a busy facility cannot keep it reading.
async fn read_record(cluster: &Cluster, delivery: &mut Delivery) {
    let end = cluster.state().facility.map_or(0, |it| it.head.seq);
    while let Some(seq) = with_context(cluster, |cx| delivery.wants(cx)).filter(|seq| *seq < end) {
        let runs = cluster.with_record(move |record| record.runs_after(seq, READ_BYTES));
        match runs.await {
            Ok(runs) if !runs.is_empty() => with_context(cluster, |cx| delivery.read(&runs, cx)),
            _ => return,
        }
    }
}
