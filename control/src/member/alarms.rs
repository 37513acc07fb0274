//! The one list of alarms, from which the status and the gauge are made.

use fabric_schemas::alarm::Alarm;

use super::benches::Benches;
use crate::cluster::Cluster;

pub fn alarms(cluster: &Cluster, benches: &Benches) -> Vec<Alarm> {
    let mut alarms = cluster.divergence_alarms();
    alarms.extend(cluster.damage_alarms());
    alarms.extend(cluster.clock_alarms());
    alarms.extend(benches.alarms());
    alarms.sort();
    alarms
}
