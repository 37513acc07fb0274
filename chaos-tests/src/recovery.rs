//! What a healed facility owes: to be whole, to do work again, and to agree on its record.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use fabric_evidence::Bundle;
use fabric_schemas::Code;
use fabric_schemas::receipt::Status;
use futures::future::join_all;
use tokio_util::sync::CancellationToken;

use crate::facility::{Device, Host, Kind};
use crate::history::Call;
use crate::jobs::{Job, LONG_LEASE_S, Leased};
use crate::plans;
use crate::request::{Command, Request};
use crate::testbed::{Testbed, persist};
use crate::trial::Trial;

/// Each member's copy of the record, and each bench's own chain.
pub type Exports = BTreeMap<Host, Vec<Bundle>>;

/// Waits until every member has just heard from a quorum, and returns the leader.
pub async fn await_whole(trial: &Trial<impl Testbed>) -> anyhow::Result<Host> {
    let whole = persist(trial, || trial.facility.whole());
    whole.await.context("the facility did not become whole")
}

/// Sees every plan to its end, and has every device act again.
/// Between them they use every member, on every bench.
pub async fn await_progress(trial: &Trial<impl Testbed>) -> anyhow::Result<()> {
    plans::finish_all(trial).await?;
    let size = trial.size();
    let turns = size
        .devices()
        .into_iter()
        .zip(size.members().into_iter().cycle());
    let work = turns.map(|(device, via)| async move {
        let done = persist(trial, || work_once(trial, device, via)).await;
        done.with_context(|| format!("{device} did no work through {via}"))
    });
    join_all(work).await.into_iter().collect()
}

async fn work_once(trial: &Trial<impl Testbed>, device: Device, via: Host) -> anyhow::Result<()> {
    let mut job = Job::new(trial, trial.new_rng(), &CancellationToken::new());
    let mut command = job.modest(device);
    if device.kind == Kind::Laser {
        let permit = job.get_permits(&command).await.pop();
        command.permit = Some(permit.context("it got no permit")?);
    }
    if device.kind == Kind::Heater {
        let acquire = Request::Acquire(device, LONG_LEASE_S);
        let acquired = trial.callers.call(via, acquire).await;
        job.clear_the_way(&acquired, device).await;
        let leased: Leased = acquired.result().with_context(|| acquired.outcome())?;
        command.lease = Some(leased.lease);
    }
    let call = trial.callers.command(via, &command).await;
    job.clear_the_way(&call, device).await;
    ensure!(is_progress(&command, &call), "{}", call.outcome());
    Ok(())
}

fn is_progress(command: &Command, call: &Call) -> bool {
    let is_spent = command.device.kind == Kind::Reagent && call.failed_with(Code::CumulativeLimit);
    is_spent || call.status() == Some(Status::Completed)
}

/// Exports from every process until the members have all that the benches do, and the same end.
pub async fn await_convergence(facility: &impl Testbed) -> anyhow::Result<Exports> {
    let converged = persist(facility, || async {
        let (mut exports, mut ends) = (Exports::new(), Vec::new());
        // The benches first, so that the members' exports come after all that is in theirs.
        for host in [facility.size().benches(), facility.size().members()].concat() {
            let pages = facility.export(host).await;
            let pages = pages.with_context(|| format!("{host}'s export"))?;
            let last = pages.last().context("an export has no page")?;
            let pending = &last.fabric.pending;
            ensure!(pending.is_empty(), "{host} lacks receipts of {pending:?}");
            ends.extend(host.is_member().then_some(last.head_digest));
            exports.insert(host, pages);
        }
        ends.dedup();
        ensure!(ends.len() == 1, "the members' records end differently");
        Ok(exports)
    });
    converged.await.context("the record did not converge")
}
