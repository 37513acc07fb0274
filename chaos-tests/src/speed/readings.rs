//! The history of readings: what 10,000 fields at 1 Hz cost, and a month's query in a year's store.

use std::fmt::Write as _;
use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fabric_history::{Cell, Entry, Table, file};
use fabric_schemas::history::DAY_MS;
use fabric_schemas::manifest::Quality;
use fabric_schemas::{CommandId, Timestamp};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::runtime::Builder;
use tokio::time::sleep;

use super::Setting;
use super::lab::{LOADED, Lab, register};
use super::load::drive_for;
use super::table::{Series, Target, figure, ms, ratio};

/// Of each instrument. They are all on the bench b0, each on a socket of its own.
const QUERIES: usize = 5;
const FIELDS_PER_QUERY: usize = 8;
/// With files of one minute, it sees two of them filled and closed.
const SOAK: Duration = Duration::from_secs(128);
const HOUR_MS: u64 = 3_600_000;
const MONTH_DAYS: u64 = 30;
/// Of the bench b1, whose past is made up.
const PAST_FIELDS: [&str; 2] = ["other", "value"];
const SHIPPING_PATIENCE: Duration = Duration::from_secs(600);

pub async fn run(setting: &Setting, fields: u16, days: u64) -> anyhow::Result<()> {
    let mut lab = Lab::start(setting, (LOADED, 1), Vec::new()).await?;
    let instruments = Instruments::start(&lab, fields)?;
    compare_commands(setting, &mut lab, &instruments).await?;

    let end_ms = Timestamp::now().as_ms() - DAY_MS;
    let month = (end_ms - MONTH_DAYS * DAY_MS, end_ms);
    make_up_past(&mut lab, month).await?;
    until_shipped(&lab, MONTH_DAYS * 24).await?;
    let in_month = time_query(setting, &lab, month).await?;

    // The rest of the year is shipped meanwhile. That changes neither the bytes nor the memory.
    make_up_past(&mut lab, (end_ms - days * DAY_MS, month.0)).await?;
    soak(&mut lab, &instruments).await?;
    until_shipped(&lab, days * 24).await?;
    let in_year = time_query(setting, &lab, month).await?;
    let measure = format!("A month of one field as 1,000 points, in a store of {days} days, ms");
    ratio(
        &measure,
        &in_year,
        ("30 days", &in_month),
        Target::AtMost(2.0),
    );
    Ok(())
}

/// Meters that answer each query with eight readings. Each is a level of its own with noise in
/// its last two of five digits.
struct Instruments {
    bench_file: String,
    ports: Vec<u16>,
}

impl Instruments {
    fn start(lab: &Lab, fields: u16) -> anyhow::Result<Self> {
        let mut profile = "version = 1\nname = 'meter'\ntitle = 'Meter'\nrisk = 'R0'\n[text]\n\
                           [[resource]]\nname = 'main'\nkind = 'sensor.meter'\n"
            .to_owned();
        for field in 0..QUERIES * FIELDS_PER_QUERY {
            let mut reply = ["{number}"; FIELDS_PER_QUERY];
            reply[field % FIELDS_PER_QUERY] = "{value}";
            let (query, reply) = (field / FIELDS_PER_QUERY, reply.join(","));
            write!(
                profile,
                "[[resource.property]]\nname = 'channel{field}'\nunit = 'V'\ndrifts = true\n\
                 wire.query = 'READ{query}?'\nwire.reply = '{reply}'\n"
            )?;
        }
        fs::write(lab.path("b0/meter.toml"), profile)?;
        let bind = |_| std::net::TcpListener::bind("127.0.0.1:0");
        let count = usize::from(fields).div_ceil(QUERIES * FIELDS_PER_QUERY);
        let listeners: Vec<_> = (0..count).map(bind).collect::<Result<_, _>>()?;
        let ports = listeners.iter().map(|it| Ok(it.local_addr()?.port()));
        let ports = ports.collect::<anyhow::Result<_>>()?;
        // They have a thread of their own, so that they delay no command in the load generator.
        let runtime = Builder::new_current_thread().enable_all().build()?;
        std::thread::spawn(move || {
            let meters = listeners.into_iter().map(|it| tokio::spawn(serve(it)));
            runtime.block_on(async { futures::future::join_all(meters).await })
        });
        Ok(Self {
            bench_file: fs::read_to_string(lab.path("b0/speed.toml"))?,
            ports,
        })
    }

    fn fields(&self) -> usize {
        self.ports.len() * QUERIES * FIELDS_PER_QUERY
    }

    /// Starts their bench again with this period. Zero turns its history off.
    async fn sample_every(&self, ms: u64, lab: &mut Lab) -> anyhow::Result<()> {
        let mut text = format!("{}sample_ms = {ms}\n", self.bench_file);
        for (number, port) in self.ports.iter().enumerate() {
            write!(
                text,
                "[[device]]\nname = 'm{number}'\nprofile = 'meter.toml'\nmode = 'hardware'\n\
                 address = 'tcp://127.0.0.1:{port}'\nsample_ms = {ms}\n"
            )?;
        }
        fs::write(
            lab.path("b0/speed.toml"),
            text + "[history]\nfile_minutes = 1\n",
        )?;
        restart(lab, 0).await
    }
}

async fn serve(listener: std::net::TcpListener) -> anyhow::Result<()> {
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    let mut random = fastrand::Rng::with_seed(listener.local_addr()?.port().into());
    let levels =
        Vec::from_iter((0..QUERIES * FIELDS_PER_QUERY).map(|_| random.f64() * 90.0 + 10.0));
    loop {
        let (mut line, mut query) = (BufReader::new(listener.accept().await?.0), String::new());
        while line
            .read_line(&mut query)
            .await
            .is_ok_and(|length| length > 0)
        {
            let number: usize = query
                .trim_matches(|it: char| !it.is_ascii_digit())
                .parse()?;
            let levels = levels
                .iter()
                .skip(number * FIELDS_PER_QUERY)
                .take(FIELDS_PER_QUERY);
            let readings =
                Vec::from_iter(levels.map(|it| format!("{:.3}", it + random.f64() / 10.0)));
            let _or_its_bench_has_gone =
                line.write_all((readings.join(",") + "\n").as_bytes()).await;
            query.clear();
        }
    }
}

async fn restart(lab: &mut Lab, bench: usize) -> anyhow::Result<()> {
    lab.benches[bench].kill();
    lab.benches[bench].restart()?;
    let query = format!("?bench=b{bench}");
    crate::persist(|| lab.metric(0, &query, "labfabric_evidence_unreplicated")).await?;
    lab.leader().await.map(drop)
}

/// One client writes to a register on the bench that samples.
async fn compare_commands(
    setting: &Setting,
    lab: &mut Lab,
    instruments: &Instruments,
) -> anyhow::Result<()> {
    let (mut with, mut without) = (Series::default(), Series::default());
    for _ in 0..setting.rounds.min(3) {
        for (period_ms, medians) in [(0, &mut without), (1000, &mut with)] {
            instruments.sample_every(period_ms, lab).await?;
            // Every instrument has had its first sample by then.
            sleep(Duration::from_secs(2)).await;
            let (session, device) = (lab.session("agent").await?, register(0, 0));
            let mut callers = lab.callers("agent", 1, &[0]).await?;
            callers[0].body = Box::new(move |number| {
                let params = json!({
                    "session_id": session, "device_id": device, "resource_id": "main",
                    "patch": {"value": number}, "command_id": CommandId::generate(), "deadline_ms": 30_000,
                });
                json!({"jsonrpc": "2.0", "id": number, "method": "mhs.resource.write", "params": params}).to_string()
            });
            medians.push(
                drive_for(&mut callers, setting.round)
                    .await?
                    .latency_ms(0.5),
            );
        }
    }
    let fields = instruments.fields();
    let measure = format!("A command's median while its bench samples {fields} fields at 1 Hz, ms");
    ratio(
        &measure,
        &with,
        ("no history", &without),
        Target::AtMost(1.1),
    );
    instruments.sample_every(0, lab).await
}

async fn soak(lab: &mut Lab, instruments: &Instruments) -> anyhow::Result<()> {
    let history = lab.path("b0/data/history");
    lab.benches[0].kill();
    fs::remove_file(history.join("_open"))?;
    let (began, since) = (Instant::now(), Timestamp::now());
    instruments.sample_every(1000, lab).await?;
    let (sampling, mut peaks) = (Instant::now(), [0.0_f64; 2]);
    while sampling.elapsed() < SOAK {
        let half = usize::from(sampling.elapsed() > SOAK / 2);
        peaks[half] = peaks[half].max(lab.benches[0].resident_mb()?);
        sleep(Duration::from_millis(100)).await;
    }
    // Or it could move a file while they are being read.
    lab.benches[0].kill();
    let (mut samples, mut bytes, mut seconds) = (0, 0, 0.0);
    for stage in ["closed", "recorded", "shipped"] {
        for entry in fs::read_dir(history.join(stage)).into_iter().flatten() {
            let closed = file::describe(&fs::read(entry?.path())?.into())?;
            if closed.first >= since {
                samples += closed.samples;
                bytes += closed.size_bytes;
                seconds += closed.last.since(closed.first).as_secs_f64();
            }
        }
    }
    ensure!(samples > 0, "no file was closed in {:?}", began.elapsed());
    instruments.sample_every(0, lab).await?;
    figure(
        "Samples stored each second",
        &Series::of(samples as f64 / seconds),
        Target::None,
    );
    figure(
        "Bytes for a sample, in files of one minute",
        &Series::of(bytes as f64 / samples as f64),
        Target::AtMost(4.0),
    );
    let (first, second) = (Series::of(peaks[0]), Series::of(peaks[1]));
    let measure = "The bench's peak memory during its second file, MB";
    ratio(measure, &second, ("its first", &first), Target::AtMost(1.2));
    Ok(())
}

/// Gives b1 a closed file for each hour of that time, as if it had had no cluster since.
async fn make_up_past(lab: &mut Lab, (from_ms, to_ms): (u64, u64)) -> anyhow::Result<()> {
    lab.benches[1].kill();
    let folder = lab.path("b1/data/history/closed");
    fs::create_dir_all(&folder)?;
    let mut random = fastrand::Rng::with_seed(from_ms);
    for hour_ms in (from_ms..to_ms).step_by(HOUR_MS as usize) {
        write_hour(&folder, hour_ms, &mut random)?;
    }
    restart(lab, 1).await
}

fn write_hour(folder: &Path, hour_ms: u64, random: &mut fastrand::Rng) -> anyhow::Result<()> {
    let mut table = Table::default();
    for field in PAST_FIELDS {
        let series = fabric_history::Series {
            device: register(1, 0),
            field: field.to_owned(),
            resource: "main".to_owned(),
            unit: None,
        };
        let mut previous = Timestamp::from_ms(hour_ms - 5000);
        let entries = (hour_ms..hour_ms + HOUR_MS).step_by(5000).map(|due| {
            let at = Timestamp::from_ms(due + random.u64(..5));
            Entry {
                at,
                since: std::mem::replace(&mut previous, at),
                cell: Cell::Number(f64::from(random.u16(20_000..20_100)) / 1000.0),
                quality: Quality::Good,
            }
        });
        table.extend(series, entries);
    }
    let bytes = file::encode(&table)?;
    let closed = file::describe(&bytes)?;
    let (first, last, digest) = (
        closed.first.as_ms(),
        closed.last.as_ms(),
        closed.digest.hex(),
    );
    Ok(fs::write(
        folder.join(format!("{first}-{last}-{digest}.parquet")),
        bytes,
    )?)
}

/// Until every member has so many files, and b1 knows it.
async fn until_shipped(lab: &Lab, files: u64) -> anyhow::Result<()> {
    let entries =
        |folder: &Path| Vec::from_iter(fs::read_dir(folder).into_iter().flatten().flatten());
    let held_by = |member: usize| {
        let days = entries(&lab.path(&format!("c{member}/data/history")));
        days.iter()
            .map(|day| entries(&day.path()).len() as u64)
            .sum::<u64>()
    };
    let waiting = |stage: &str| entries(&lab.path("b1/data/history").join(stage)).len();
    let began = Instant::now();
    while (0..lab.members.len()).any(|it| held_by(it) < files)
        || waiting("closed") + waiting("recorded") > 0
    {
        ensure!(
            began.elapsed() < SHIPPING_PATIENCE,
            "c0 has {} of {files} files",
            held_by(0)
        );
        sleep(Duration::from_millis(500)).await;
    }
    Ok(())
}

async fn time_query(
    setting: &Setting,
    lab: &Lab,
    (from_ms, to_ms): (u64, u64),
) -> anyhow::Result<Series> {
    let (since, until) = (Timestamp::from_ms(from_ms), Timestamp::from_ms(to_ms));
    let query = json!({
        "device_id": register(1, 0), "field": "value", "since": since, "until": until,
        "points": 1000, "deadline_ms": 60_000,
    });
    let mut times = Series::default();
    for _ in 0..setting.rounds {
        let began = Instant::now();
        let history = lab.rpc(0, "x-fabric.history.query", &query).await?;
        times.push(ms(began.elapsed()));
        let buckets = history["buckets"]
            .as_array()
            .context("there are no buckets")?;
        let samples: u64 = buckets.iter().filter_map(|it| it["count"].as_u64()).sum();
        ensure!(
            (buckets.len(), samples) == (1000, (to_ms - from_ms) / 5000),
            "{samples} samples"
        );
    }
    Ok(times)
}
