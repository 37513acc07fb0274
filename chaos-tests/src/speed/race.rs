//! The facility and etcd, side by side. Both run throughout, and take the load in turn.

use std::time::{Duration, Instant};

use serde_json::json;
use tokio::time::sleep;

use super::Setting;
use super::etcd::Etcd;
use super::floor::floor_ms;
use super::lab::{LOADED, Lab, MEMBERS};
use super::load::{Caller, drive, drive_for};
use super::program::Program;
use super::table::{Series, Target, figure, ratio};

pub const CONNECTIONS: usize = 64;
pub const EVERY_MEMBER: [usize; MEMBERS] = [0, 1, 2];
/// A client that has waited this long for an answer sends its next request on a new connection.
const GIVES_UP_AFTER: Duration = Duration::from_millis(200);
/// It outlasts an election of either.
const WATCH_FOR: Duration = Duration::from_secs(4);

pub async fn run(setting: &Setting) -> anyhow::Result<()> {
    let mut lab = Lab::start(setting, (LOADED, 1), Vec::new()).await?;
    sleep(setting.round).await;
    for (kind, programs, most) in [
        ("bench", &lab.benches, 30.0),
        ("member", &lab.members, 50.0),
    ] {
        let sizes = programs.iter().map(Program::resident_mb);
        let sizes = Series(sizes.collect::<anyhow::Result<_>>()?);
        figure(&format!("An idle {kind}, MB"), &sizes, Target::AtMost(most));
        let own = programs.iter().map(Program::own_mb);
        let own = Series(own.collect::<anyhow::Result<_>>()?);
        figure(
            "Of that, not pages of the executable, MB",
            &own,
            Target::None,
        );
    }
    let mut etcd = Etcd::start(setting.folder.path()).await?;
    latency(setting, &lab, &etcd).await?;
    throughput(setting, &lab, &etcd).await?;

    let (mut own, mut theirs) = (Series::default(), Series::default());
    for _ in 0..setting.rounds {
        let leader = lab.leader().await?;
        let mut caller = lab.callers("agent", 1, &[(leader + 1) % MEMBERS]).await?;
        own.push(pause_ms(&mut caller, &mut lab.members[leader]).await?);
        lab.leader().await?;
        let leader = etcd.leader().await?;
        let mut caller = [etcd.caller((leader + 1) % MEMBERS)];
        theirs.push(pause_ms(&mut caller, &mut etcd.members[leader]).await?);
        etcd.leader().await?;
    }
    let measure = "Longest pause when the leader is killed, ms";
    ratio(measure, &own, ("etcd", &theirs), Target::AtMost(0.1));
    Ok(())
}

/// etcd's client speaks to the leader, which is its fastest member.
async fn latency(setting: &Setting, lab: &Lab, etcd: &Etcd) -> anyhow::Result<()> {
    let mut ours = lab.callers("agent", 1, &[0]).await?;
    let mut puts = [etcd.caller(etcd.leader().await?)];
    let [mut own, mut theirs, mut floor] = <[Series; 3]>::default();
    for _ in 0..setting.rounds {
        own.push(drive_for(&mut ours, setting.round).await?.latency_ms(0.5));
        lab.replicated().await?;
        theirs.push(drive_for(&mut puts, setting.round).await?.latency_ms(0.5));
        floor.push(floor_ms(setting.folder.path())?);
    }
    let measure = "Median latency, one client, ms";
    ratio(measure, &own, ("etcd", &theirs), Target::AtMost(0.7));
    ratio(measure, &own, ("the floor", &floor), Target::AtMost(1.5));
    Ok(())
}

async fn throughput(setting: &Setting, lab: &Lab, etcd: &Etcd) -> anyhow::Result<()> {
    let mut ours = lab.callers("agent", CONNECTIONS, &EVERY_MEMBER).await?;
    let mut puts = Vec::from_iter((0..CONNECTIONS).map(|it| etcd.caller(it % MEMBERS)));
    let [mut usual, mut quorum, mut theirs] = <[Series; 3]>::default();
    for _ in 0..setting.rounds {
        theirs.push(drive_for(&mut puts, setting.round).await?.per_second());
        for (durability, series) in [("quorum", &mut quorum), ("bench", &mut usual)] {
            let settings = json!({"durability": durability});
            lab.rpc(0, "x-fabric.settings.set", &settings).await?;
            // The operator's calls would have the load paced.
            sleep(Duration::from_millis(1100)).await;
            let served = drive_for(&mut ours, setting.round).await?;
            lab.replicated().await?;
            series.push(served.per_second());
        }
    }
    let (measure, theirs) = ("Commands a second, 64 connections", ("etcd", &theirs));
    ratio(measure, &usual, theirs, Target::AtLeast(1.5));
    let measure = "The same with `durability = \"quorum\"`";
    ratio(measure, &quorum, theirs, Target::AtLeast(1.0));
    Ok(())
}

/// Kills the leader under one client of another member, and starts it again afterwards.
async fn pause_ms(caller: &mut [Caller], leader: &mut Program) -> anyhow::Result<f64> {
    let began = Instant::now();
    let kill = async {
        sleep(WATCH_FOR / 8).await;
        leader.kill();
    };
    let load = drive(caller, || began.elapsed() < WATCH_FOR, Some(GIVES_UP_AFTER));
    let pause = tokio::join!(load, kill).0?.longest_pause_ms();
    leader.restart()?;
    Ok(pause)
}
