//! What a flood does to a stop and to a modest client, and what a dead collector does to either.

use std::cell::Cell;
use std::net::TcpListener;
use std::time::{Duration, Instant};

use anyhow::ensure;
use serde_json::json;
use tokio::time::sleep;

use super::Setting;
use super::lab::{LOADED, Lab, register};
use super::load::{Caller, drive, drive_for};
use super::race::{CONNECTIONS, EVERY_MEMBER};
use super::table::{Series, Target, figure, quantile, ratio};
use crate::PATIENCE;

const FLOOD: usize = 256;
/// After a reset, so that the next stop meets commands that would succeed.
const BETWEEN_STOPS: Duration = Duration::from_millis(30);

pub async fn run(setting: &Setting) -> anyhow::Result<()> {
    let lab = Lab::start(setting, (LOADED, 1), Vec::new()).await?;
    modest_client(setting, &lab).await?;
    stops(setting, &lab).await?;
    dead_collector(setting, &lab).await
}

/// Does `work` while `callers` keep the facility busy, and notes how many of their commands it
/// completed in a second. Others may be refused.
async fn beside<T>(
    callers: &mut [Caller],
    rates: &mut Series,
    work: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    let is_over = Cell::new(false);
    let work = async {
        sleep(Duration::from_millis(300)).await;
        let result = work.await;
        is_over.set(true);
        result
    };
    let (load, result) = tokio::join!(drive(callers, || !is_over.get(), Some(PATIENCE)), work);
    let rate = load?.per_second();
    ensure!(rate > 0.0, "no command of the load was completed");
    rates.push(rate);
    result
}

async fn modest_client(setting: &Setting, lab: &Lab) -> anyhow::Result<()> {
    let mut modest = lab.callers("operator", 1, &[0]).await?;
    let mut flood = lab.callers("agent", FLOOD, &[0]).await?;
    let [mut alone, mut crowded, mut rates] = <[Series; 3]>::default();
    for _ in 0..setting.rounds {
        alone.push(
            drive_for(&mut modest, setting.round)
                .await?
                .latency_ms(0.99),
        );
        let work = async {
            // Its first call makes it known.
            drive_for(&mut modest, Duration::from_millis(100)).await?;
            drive_for(&mut modest, setting.round).await
        };
        crowded.push(beside(&mut flood, &mut rates, work).await?.latency_ms(0.99));
        lab.replicated().await?;
    }
    let measure = "One client beside a flood of 256 connections, p99, ms";
    ratio(measure, &crowded, ("alone", &alone), Target::AtMost(5.0));
    figure(
        "The flood's completed commands a second",
        &rates,
        Target::None,
    );
    Ok(())
}

async fn stops(setting: &Setting, lab: &Lab) -> anyhow::Result<()> {
    // Resets by another principal would have the load paced.
    let session = lab.session("agent").await?;
    let p99 = async || {
        let (began, mut times) = (Instant::now(), Vec::new());
        while began.elapsed() < 2 * setting.round {
            let (took, stopped) = lab.stop().await?;
            ensure!(stopped == LOADED, "only {stopped} devices were stopped");
            times.push(took);
            for device in (0..LOADED).map(|bench| register(bench, 0)) {
                let reset =
                    json!({"session_id": session, "device_id": device, "deadline_ms": 30_000});
                let receipt = lab.rpc_as((0, "agent"), "mhs.safety.reset", &reset).await?;
                ensure!(receipt["status"] == "completed", "{receipt}");
            }
            sleep(BETWEEN_STOPS).await;
        }
        Ok(quantile(&times, 0.99))
    };
    let mut load = lab.callers("agent", CONNECTIONS, &EVERY_MEMBER).await?;
    let [mut idle, mut loaded, mut rates] = <[Series; 3]>::default();
    for _ in 0..setting.rounds {
        idle.push(p99().await?);
        loaded.push(beside(&mut load, &mut rates, p99()).await?);
        lab.replicated().await?;
    }
    let measure = "A facility stop under 64 busy connections, p99, ms";
    ratio(measure, &loaded, ("idle", &idle), Target::AtMost(5.0));
    figure(
        "Commands completed a second, between those stops",
        &rates,
        Target::None,
    );
    Ok(())
}

async fn dead_collector(setting: &Setting, plain: &Lab) -> anyhow::Result<()> {
    let deaf = TcpListener::bind("127.0.0.1:0")?;
    let endpoint = format!("http://{}", deaf.local_addr()?);
    let variables = vec![("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint)];
    let traced = Lab::start(setting, (LOADED, 1), variables).await?;
    let mut medians = <[Series; 2]>::default();
    for _ in 0..setting.rounds {
        for (lab, series) in [plain, &traced].into_iter().zip(&mut medians) {
            let mut caller = lab.callers("agent", 1, &[0]).await?;
            series.push(drive_for(&mut caller, setting.round).await?.latency_ms(0.5));
        }
    }
    let measure = "Median latency, tracing to a collector that never answers, ms";
    ratio(measure, &medians[1], ("none", &medians[0]), Target::None);
    let measure = "A bench's memory after that, MB";
    let [plain, traced] = [plain, &traced].map(|lab| lab.benches[0].resident_mb().map(Series::of));
    ratio(measure, &traced?, ("none", &plain?), Target::None);
    Ok(())
}
