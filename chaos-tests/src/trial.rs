//! One facility under test, from its founding to the verdict.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::callers::Callers;
use crate::check::Observed;
use crate::drill::Drill;
use crate::facility::{Facility, Size};
use crate::history::History;
use crate::recovery::{await_convergence, await_progress, await_whole};
use crate::{errands, faults, plans, schedule, shifts, stalls};

pub const SIZE: Size = Size {
    members: 3,
    benches: 2,
};
/// A longer run is made of rounds, each a drill and a storm.
const LONGEST_ROUND: Duration = Duration::from_secs(45);
/// In a shorter round a long drill would leave no time for the storm.
const ROOM_FOR_LONG_DRILL: Duration = Duration::from_secs(25);

pub struct Trial {
    pub facility: Arc<Facility>,
    pub callers: Callers,
    pub history: Arc<History>,
    pub(crate) injections: TaskTracker,
    shifts: TaskTracker,
    /// Since when the facility has been whole, with no fault to come.
    pub(crate) calm_since: Mutex<Option<Instant>>,
    began: Instant,
    _tending: AbortOnDropHandle<()>,
    _watching: AbortOnDropHandle<()>,
}

impl Trial {
    pub async fn start(binary: &Path, folder: &Path, size: Size) -> anyhow::Result<Arc<Self>> {
        let facility = Arc::new(Facility::start(binary, folder, size).await?);
        let history = Arc::new(History::default());
        let tending = faults::tend(facility.clone(), history.clone());
        let watching = stalls::watch(facility.clone(), history.clone());
        Ok(Arc::new(Self {
            _tending: AbortOnDropHandle::new(tokio::spawn(tending)),
            _watching: AbortOnDropHandle::new(tokio::spawn(watching)),
            callers: Callers::open(&facility, history.clone()).await?,
            injections: TaskTracker::new(),
            shifts: TaskTracker::new(),
            calm_since: Mutex::default(),
            began: Instant::now(),
            facility,
            history,
        }))
    }

    /// Runs callers and the seed's faults for `duration`, and then [concludes](Self::conclude).
    pub async fn run(self: &Arc<Self>, seed: u64, duration: Duration) -> Observed {
        let mut rng = Rng::with_seed(seed);
        let count = duration.div_duration_f64(LONGEST_ROUND).ceil() as u32;
        let over = CancellationToken::new();
        for oven in self.facility.size.ovens() {
            let working = shifts::keep_working(self.clone(), oven, rng.fork(), over.clone());
            self.shifts.spawn(working);
        }
        let mut setback = None;
        for _ in 0..count {
            setback = self.round(&mut rng, duration / count).await.err();
            if setback.is_some() {
                break;
            }
        }
        over.cancel();
        if let Some(setback) = setback {
            self.finish_shifts().await;
            return self.observe(Err(setback)).await;
        }
        self.conclude().await
    }

    async fn round(self: &Arc<Self>, rng: &mut Rng, length: Duration) -> anyhow::Result<()> {
        let script = schedule::storm(rng, self.facility.size, length);
        let leader = await_whole(self).await?;
        let drill = Drill::new(self, rng.fork()).run(leader, length >= ROOM_FOR_LONG_DRILL);
        let drilled = self.work_through(drill, rng.fork()).await;
        // A storm that began with no cluster would often keep it from doing any work at all.
        await_whole(self).await?;
        let left = length.saturating_sub(drilled).max(length / 2);
        self.work_through(self.play(&script, left), rng.fork())
            .await;
        Ok(())
    }

    /// Keeps callers at work while `faults` last, and heals. The result is how long they lasted.
    async fn work_through(
        self: &Arc<Self>,
        faults: impl Future<Output = ()>,
        mut rng: Rng,
    ) -> Duration {
        let (began, over) = (Instant::now(), CancellationToken::new());
        let suffer = async {
            faults.await;
            self.heal();
            over.cancel();
            began.elapsed()
        };
        let planning = plans::keep_planning(self, rng.fork(), &over);
        tokio::join!(errands::keep_busy(self, rng, &over), planning, suffer).2
    }

    /// Heals everything, demands progress and convergence, and ends the processes.
    pub async fn conclude(self: &Arc<Self>) -> Observed {
        self.heal();
        self.injections.close();
        self.injections.wait().await;
        let whole = await_whole(self).await;
        self.finish_shifts().await;
        let recovered = match whole {
            Ok(_) => await_progress(self).await,
            Err(setback) => Err(setback),
        };
        self.observe(recovered).await
    }

    /// From now on, a shift waits only so long for what the facility owes it.
    pub fn declare_calm(&self) {
        *self.calm_since.lock() = Some(Instant::now());
    }

    async fn finish_shifts(&self) {
        self.declare_calm();
        self.shifts.close();
        self.shifts.wait().await;
    }

    async fn observe(&self, recovered: anyhow::Result<()>) -> Observed {
        let (facility, size) = (&self.facility, self.facility.size);
        let log = |device| (device, facility.instruments.log(device));
        let logs = size.devices().into_iter().map(log).collect();
        let switchings = |oven| (oven, facility.instruments.switchings(oven));
        let switchings = size.ovens().into_iter().map(switchings).collect();
        let gather = async {
            recovered?;
            anyhow::Ok((await_convergence(facility).await?, facility.ca_pem()?))
        };
        let evidence = gather.await.map_err(|setback| format!("{setback:#}"));
        let (mut struck, mut panics) = (Vec::new(), Vec::new());
        for host in size.hosts() {
            let process = facility.process(host);
            process.want(false);
            process.kill();
            struck.extend(process.struck());
            let log = process.log();
            let lines = log.lines().filter(|line| line.contains("panicked at"));
            panics.extend(lines.map(|line| (host, line.to_owned())));
        }
        Observed {
            began: self.began,
            calls: self.history.calls(),
            events: self.history.events(),
            logs,
            switchings,
            evidence,
            struck,
            panics,
        }
    }
}
