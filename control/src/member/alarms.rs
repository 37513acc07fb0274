//! This member's list of alarms, operators' orders for the facility's own, and the leader's review.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use fabric_control_core::alarms::{self, AlarmReview, Findings};
use fabric_control_core::state::{Outcome, Proposal};
use fabric_schemas::alarm::{Alarm, AlarmChange, AlarmOrder, AlarmStatus, unknown_alarm};
use fabric_schemas::principal::Principal;
use fabric_schemas::{Code, MhsError};
use tokio::time::sleep;

use super::benches::Benches;
use super::recorder::{Recorder, with_context};
use super::status::online_benches;
use crate::cluster::{CATCH_UP_WITHIN, Cluster};

const REVIEW_EVERY: Duration = Duration::from_secs(1);
/// An order that crosses another change of its alarm is tried again, this often in all.
const ATTEMPTS: usize = 3;

fn findings(cluster: &Cluster, benches: &Benches) -> Findings {
    let mut alarms = cluster.divergence_alarms();
    alarms.extend(cluster.damage_alarms());
    alarms.extend(cluster.clock_alarms());
    alarms.extend(benches.alarms());
    alarms.sort();
    let (state, linked) = (cluster.state(), benches.ready());
    let members = state.roster.members.keys();
    let members = members.filter(|name| !cluster.is_online(name));
    let benches = state.benches.keys().filter(|name| !linked.contains(*name));
    let silent = members.chain(benches).cloned().collect();
    Findings { alarms, silent }
}

/// The status and the gauge are made from it too. Devices' alarms are as the record has them.
pub fn alarms(cluster: &Cluster, benches: &Benches) -> Vec<AlarmStatus> {
    alarms::list(&cluster.state(), findings(cluster, benches), cluster.now())
}

/// For an alarm that is about no device.
pub async fn order_alarm(
    cluster: &Arc<Cluster>,
    benches: &Benches,
    by: &Principal,
    id: &str,
    order: AlarmOrder,
) -> Result<AlarmStatus, MhsError> {
    let recorder = Recorder::new(cluster.clone());
    for _ in 0..ATTEMPTS {
        cluster.catch_up(CATCH_UP_WITHIN).await?;
        let mut own = alarms(cluster, benches).into_iter();
        let alarm = own.find(|it| it.id == id && it.device_id.is_none());
        let mut alarm = alarm.ok_or_else(|| unknown_alarm(id))?;
        let Some(change) = alarm.obey(order.clone(), &by.id, cluster.now()) else {
            return Ok(alarm);
        };
        let recorded = recorder.record(by, (&change).into(), AlarmChange::CLASS, &change);
        if recorded.await? == Outcome::Done {
            return Ok(alarm);
        }
    }
    let message = "the alarm kept changing meanwhile";
    Err(MhsError::new(Code::Unavailable, message).may_retry())
}

/// Records the raising and clearing of the facility's own alarms, while this member leads.
pub async fn keep_reviewing(
    cluster: &Arc<Cluster>,
    benches: &Benches,
    of_outsiders: impl Fn() -> Vec<Alarm>,
) -> Infallible {
    let recorder = Recorder::new(cluster.clone());
    let mut review = AlarmReview::default();
    loop {
        sleep(REVIEW_EVERY).await;
        let online = online_benches(cluster, benches).await;
        // What a member finds with a wrong copy, or when cut off, is not the facility's word.
        if cluster.authority().is_err() {
            continue;
        }
        let mut findings = findings(cluster, benches);
        findings.alarms.extend(of_outsiders());
        for change in with_context(cluster, |cx| review.changes(findings, &online, cx)) {
            let receipt = recorder.receipt(&recorder.own_principal(), AlarmChange::CLASS, &change);
            let proposal = Proposal::recorded((&change).into(), &receipt);
            if cluster.write(&proposal).await.is_err() {
                break;
            }
        }
    }
}
