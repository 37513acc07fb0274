//! Benches that do not continue their chain in the record, because their disk was rolled back
//! or cloned. Such a bench has forgotten which commands it carried out, so it gets no more.

use std::collections::BTreeMap;

use fabric_proto::Role;
use fabric_schemas::ids::IdSource;
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, InstanceId, MhsError, Name, json};
use serde_json::json;

use crate::Context;
use crate::acts::{self, ClusterAct};
use crate::state::{Change, Maintenance, Proposal, PublicKey};

const FORK_FOUND: &str = "x-cap.labfabric.fork_found.v1";
const MAX_REASON_CHARS: usize = 300;

/// For each bench, the run of its process that linked last, and the one before.
#[derive(Default)]
pub(super) struct Runs(BTreeMap<Name, [Option<InstanceId>; 2]>);

impl Runs {
    /// Notes the run, and says whether it is back after another. A restart never returns to an
    /// earlier run, so there may be two processes.
    pub fn returns(&mut self, bench: &Name, run: InstanceId) -> bool {
        let [latest, earlier] = self.0.entry(bench.clone()).or_default();
        if *latest == Some(run) {
            return false;
        }
        let returns = *earlier == Some(run);
        *earlier = latest.replace(run);
        returns
    }
}

pub(super) fn forked(bench: &Name) -> MhsError {
    let message = format!("{bench} does not continue its chain in the record");
    MhsError::new(Code::DeviceOffline, message)
        .reason("fork")
        .remedy("An operator must start a new chain for it with `labfabric bench replace`.")
}

/// The proposal that marks a bench as forked, unless it is marked already.
pub fn propose_fork(
    name: &Name,
    key: PublicKey,
    reason: &str,
    cx: Context,
    ids: &mut IdSource,
) -> Result<Option<Proposal>, MhsError> {
    let bench = cx.state.registered(name, key)?;
    if bench.fork.is_some() {
        return Ok(None);
    }
    let reason = json::abridge(reason, MAX_REASON_CHARS);
    tracing::error!(bench = %name, reason, "ALARM: {}", forked(name).message);
    let recorded = bench.chain.as_ref().map(|chain| chain.head);
    let input = json!({"name": name, "reason": reason, "recorded": recorded});
    let endpoint = &cx.state.facility()?.genesis.endpoint_id;
    let by = acts::process(Role::Bench, name);
    let mut receipt =
        ClusterAct::of(FORK_FOUND, input).receipt(endpoint, cx.state, by, cx.wall, ids);
    receipt.status = Status::Failed;
    receipt.error = Some(forked(name));
    let change = Change::Maintenance(Maintenance::Fork(name.clone(), key, reason));
    Ok(Some(Proposal::recorded(change, &receipt)))
}
