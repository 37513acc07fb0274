//! Many benches, each a process of its own with its own links.

use tokio::time::sleep;

use super::Setting;
use super::lab::{LOADED, Lab};
use super::load::drive_for;
use super::table::{Series, Target, figure, ratio};

const DEVICES: usize = 10;
const RAFT_WRITES: &str = r#"labfabric_sync_duration_seconds_count{labfabric_store="raft_log"}"#;

pub async fn run(setting: &Setting, benches: u8) -> anyhow::Result<()> {
    // One after the other, or the large one's idle work would slow the small one too.
    let few = medians(
        setting,
        &Lab::start(setting, (LOADED, DEVICES), Vec::new()).await?,
    )
    .await?;
    let benches = usize::from(benches);
    let lab = Lab::start(setting, (benches, DEVICES), Vec::new()).await?;
    let named = |measure: &str| format!("{benches} benches of {DEVICES} devices: {measure}");
    let joined = Series::of(lab.benches.len() as f64);
    let measure = named("linked to every member");
    figure(&measure, &joined, Target::AtLeast(benches as f64));

    // Each bench ships the receipts of its start.
    sleep(2 * setting.round).await;
    let before = lab.metric(0, "", RAFT_WRITES).await?;
    sleep(5 * setting.round).await;
    let writes = Series::of(lab.metric(0, "", RAFT_WRITES).await? - before);
    let measure = named(&format!(
        "raft writes in {:?} of idleness",
        5 * setting.round
    ));
    figure(&measure, &writes, Target::AtMost(0.0));

    let (many, measure) = (medians(setting, &lab).await?, named("median latency, ms"));
    ratio(&measure, &many, ("3 benches", &few), Target::AtMost(1.5));

    let (took, stopped) = lab.stop().await?;
    let (stopped, all) = (Series::of(stopped as f64), (benches * DEVICES) as f64);
    figure(
        &named("devices that confirm a stop"),
        &stopped,
        Target::AtLeast(all),
    );
    figure(&named("that stop, ms"), &Series::of(took), Target::None);
    let size = Series::of(lab.members[0].resident_mb()?);
    figure(&named("a member's memory, MB"), &size, Target::None);
    Ok(())
}

async fn medians(setting: &Setting, lab: &Lab) -> anyhow::Result<Series> {
    let (mut caller, mut series) = (lab.callers("agent", 1, &[0]).await?, Series::default());
    for _ in 0..setting.rounds {
        series.push(drive_for(&mut caller, setting.round).await?.latency_ms(0.5));
    }
    Ok(series)
}
