//! The processor time that a command costs, beside another build if one is given.

use std::path::Path;

use super::Setting;
use super::lab::{LOADED, Lab, MEMBERS};
use super::load::drive_for;
use super::program::Program;
use super::race::{CONNECTIONS, EVERY_MEMBER};
use super::table::{Series, Target, figure, ratio};

/// Microseconds for each command, round by round.
#[derive(Default)]
struct Cost {
    benches: Series,
    members: Series,
}

pub async fn run(setting: &Setting, baseline: Option<&Path>) -> anyhow::Result<()> {
    let mut labs = vec![Lab::start(setting, (LOADED, 1), Vec::new()).await?];
    if let Some(binary) = baseline {
        labs.push(Lab::start_with(binary, setting, MEMBERS, (LOADED, 1), Vec::new()).await?);
    }
    for (connections, load) in [(1, "one client"), (CONNECTIONS, "64 connections")] {
        let mut costs = Vec::from_iter(labs.iter().map(|_| Cost::default()));
        for _ in 0..setting.rounds {
            for (lab, cost) in labs.iter().zip(&mut costs) {
                measure_round(setting, lab, connections, cost).await?;
            }
        }
        let show = |kind: &str, series: fn(&Cost) -> &Series| {
            let measure = format!("A command's processor time at the {kind}, {load}, µs");
            let own = series(&costs[0]);
            match costs.get(1) {
                Some(other) => ratio(&measure, own, ("baseline", series(other)), Target::None),
                None => figure(&measure, own, Target::None),
            }
        };
        show("benches", |cost| &cost.benches);
        show("members", |cost| &cost.members);
    }
    Ok(())
}

/// It counts until every member has every receipt.
async fn measure_round(
    setting: &Setting,
    lab: &Lab,
    connections: usize,
    cost: &mut Cost,
) -> anyhow::Result<()> {
    let mut callers = lab.callers("agent", connections, &EVERY_MEMBER).await?;
    let benches_before = processor_us(&lab.benches)?;
    let members_before = processor_us(&lab.members)?;
    let commands = drive_for(&mut callers, setting.round).await?.count() as f64;
    lab.replicated().await?;
    (cost.benches).push((processor_us(&lab.benches)? - benches_before) / commands);
    (cost.members).push((processor_us(&lab.members)? - members_before) / commands);
    Ok(())
}

fn processor_us(programs: &[Program]) -> anyhow::Result<f64> {
    let seconds = programs
        .iter()
        .map(|it| Ok(it.processor_time()?.as_secs_f64()));
    Ok(seconds.sum::<anyhow::Result<f64>>()? * 1e6)
}
