//! What grows with the record, measured at one length and at ten times that.

use std::cell::Cell;
use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fabric_schemas::Timestamp;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::Setting;
use super::lab::{LOADED, Lab, MEMBERS};
use super::load::{Connection, drive};
use super::program::Program;
use super::race::{CONNECTIONS, EVERY_MEMBER};
use super::table::{Series, Target, figure, ms, quantile, ratio};
use crate::{PATIENCE, persist};

const SEARCH: &str = "x-fabric.evidence.search";
/// The record grows in this many parts. The last commands of each are looked up.
const FILLS: u64 = 10;
const BURST: u64 = 500;

/// Each with the ratio that it may reach.
const MEASURES: [(&str, f64); 8] = [
    ("A bench's memory, MB", 1.5),
    ("A member's memory, MB", 1.5),
    ("A bench's restart after SIGKILL, ms", 2.0),
    ("A member's restart after SIGKILL, ms", 2.0),
    ("Look-up by command id, ms", 2.0),
    ("Search by command id, ms", 2.0),
    ("Search for a device's newest 50, ms", 2.0),
    ("Memory of `evidence verify`, MB", 1.5),
];

pub async fn run(setting: &Setting, receipts: u64) -> anyhow::Result<()> {
    let mut lab = Lab::start(setting, (LOADED, 1), Vec::new()).await?;
    let mut fills = Vec::new();
    let (short, _) = grow_and_measure(setting, &mut lab, &mut fills, receipts / 10).await?;
    let (long, verified) = grow_and_measure(setting, &mut lab, &mut fills, receipts).await?;
    for (((measure, most), short), long) in MEASURES.iter().zip(&short).zip(&long) {
        let (measure, name) = (format!("At {receipts} receipts: {measure}"), receipts / 10);
        ratio(
            &measure,
            long,
            (&format!("at {name}"), short),
            Target::AtMost(*most),
        );
    }
    let measure = "`evidence verify`, receipts a second on one core";
    figure(measure, &Series::of(verified), Target::AtLeast(30_000.0));
    for (kind, name, share) in [("bench", "b0", LOADED as u64), ("member", "c0", 1)] {
        let each = disk_bytes(&lab.path(name))? as f64 / (receipts / share) as f64;
        let measure = format!("Bytes of disk for a receipt, at a {kind}");
        figure(&measure, &Series::of(each), Target::None);
    }
    Ok(())
}

/// Gives [`MEASURES`], and the receipts that are verified in a second.
async fn grow_and_measure(
    setting: &Setting,
    lab: &mut Lab,
    fills: &mut Vec<Timestamp>,
    receipts: u64,
) -> anyhow::Result<(Vec<Series>, f64)> {
    let start = lab.replicated().await? as u64;
    let each = receipts.saturating_sub(start).div_ceil(FILLS);
    for _ in 0..FILLS {
        write(lab, each).await?;
        fills.push(Timestamp::now());
    }
    lab.replicated().await?;
    persist(|| async {
        for member in 0..MEMBERS {
            let page = lab.rpc(member, SEARCH, &json!({"limit": 1})).await?;
            ensure!(page["indexing"] == false, "c{member} is still indexing");
        }
        Ok(())
    })
    .await?;
    let mut series = Vec::new();
    for programs in [&lab.benches, &lab.members] {
        let sizes = programs.iter().map(Program::resident_mb);
        series.push(Series(sizes.collect::<anyhow::Result<_>>()?));
    }
    let found = look_ups(lab, fills).await?;
    series.extend(restarts(setting, lab).await?);
    series.extend(found);
    let length = lab.replicated().await?;
    let (seconds, memory) = verify(lab).await?;
    series.push(Series::of(memory));
    Ok((series, length / seconds))
}

async fn write(lab: &Lab, commands: u64) -> anyhow::Result<()> {
    let mut callers = lab.callers("agent", CONNECTIONS, &EVERY_MEMBER).await?;
    let sent = Cell::new(0);
    let goes_on = || sent.replace(sent.get() + 1) < commands;
    drive(&mut callers, goes_on, None).await.map(drop)
}

/// From the kill until `/readyz` answers 200. The member is a follower. Each kill follows a burst
/// of commands at once, so that there is a log to replay.
async fn restarts(setting: &Setting, lab: &mut Lab) -> anyhow::Result<[Series; 2]> {
    async fn restart(program: &mut Program, address: SocketAddr) -> anyhow::Result<f64> {
        let began = Instant::now();
        program.restart()?;
        while (Connection::to(address, None).send("/readyz", None).await).is_err() {
            ensure!(began.elapsed() < PATIENCE, "{address} is not ready");
            sleep(Duration::from_millis(1)).await;
        }
        Ok(ms(began.elapsed()))
    }
    let [mut benches, mut members] = <[Series; 2]>::default();
    for round in 0..usize::from(setting.rounds) {
        let (bench, member) = (round % LOADED, (lab.leader().await? + 1) % MEMBERS);
        let (local, api) = (lab.local(bench), lab.api(member));
        write(lab, BURST).await?;
        benches.push(restart(&mut lab.benches[bench], local).await?);
        lab.leader().await?;
        write(lab, BURST).await?;
        members.push(restart(&mut lab.members[member], api).await?);
    }
    lab.leader().await?;
    Ok([benches, members])
}

async fn look_ups(lab: &Lab, fills: &[Timestamp]) -> anyhow::Result<[Series; 3]> {
    let mut receipts = Vec::new();
    for until in fills {
        let query =
            json!({"until": until, "capability_id": "cap.device.configure.v1", "limit": 10});
        receipts.extend(search(lab, query).await?);
    }
    let mut times = <[Vec<f64>; 3]>::default();
    for receipt in &receipts {
        let (device, id) = (&receipt["device_id"], &receipt["command_id"]);
        let began = Instant::now();
        let which = json!({"device_id": device, "command_id": id});
        let found = lab.rpc(0, "x-fabric.commands.get", &which).await?;
        times[0].push(ms(began.elapsed()));
        ensure!(found["receipt_id"] == receipt["receipt_id"], "{found}");
        let queries = [
            json!({"command_id": id, "limit": 1}),
            json!({"device_id": device, "limit": 50}),
        ];
        for (query, times) in queries.into_iter().zip(&mut times[1..]) {
            let began = Instant::now();
            search(lab, query).await?;
            times.push(ms(began.elapsed()));
        }
    }
    let fifths = |times: Vec<f64>| {
        let parts = times.chunks(times.len().div_ceil(5));
        Series(parts.map(|part| quantile(part, 0.5)).collect())
    };
    Ok(times.map(fifths))
}

/// The first page that holds anything.
async fn search(lab: &Lab, mut query: Value) -> anyhow::Result<Vec<Value>> {
    loop {
        let mut page = lab.rpc(0, SEARCH, &query).await?;
        let found: Vec<Value> = serde_json::from_value(page["receipts"].take())?;
        if !found.is_empty() {
            return Ok(found);
        }
        ensure!(!page["cursor"].is_null(), "nothing is found by {query}");
        query["cursor"] = page["cursor"].take();
    }
}

/// Exports the record and verifies that. Gives the seconds and the most memory that verifying took.
async fn verify(lab: &Lab) -> anyhow::Result<(f64, f64)> {
    let (mut export, endpoint) = (lab.command(), format!("http://{}", lab.api(0)));
    export.args([
        "evidence",
        "export",
        "--out",
        "export",
        "--endpoint",
        &endpoint,
    ]);
    let exported = export
        .args(["--token-file", "c0/operator.token"])
        .output()?;
    ensure!(
        exported.status.success(),
        "{}",
        String::from_utf8_lossy(&exported.stderr)
    );

    let (mut command, log) = (lab.command(), lab.path("verify.log"));
    command.args(["evidence", "verify", "export", "--trust", "c0/ca.pem"]);
    let (began, mut program, mut most) = (Instant::now(), Program::start(command, &log)?, 0.0);
    while program.succeeded()?.is_none() {
        most = program.resident_mb().map_or(most, |now| now.max(most));
        sleep(Duration::from_millis(10)).await;
    }
    let seconds = began.elapsed().as_secs_f64();
    ensure!(
        program.succeeded()? == Some(true),
        "{}",
        fs::read_to_string(log)?
    );
    fs::remove_file(lab.path("export"))?;
    Ok((seconds, most))
}

/// The blocks that are allocated, so a sparse file counts for what it holds.
fn disk_bytes(path: &Path) -> anyhow::Result<u64> {
    let metadata = path
        .metadata()
        .with_context(|| path.display().to_string())?;
    let mut bytes = metadata.blocks() * 512;
    if metadata.is_dir() {
        for entry in path.read_dir()? {
            bytes += disk_bytes(&entry?.path())?;
        }
    }
    Ok(bytes)
}
