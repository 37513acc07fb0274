//! One facility under test, from its founding to the verdict.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_config::settings::Durability;
use fabric_schemas::ids::{Generated, IdSource};
use fastrand::Rng;
use futures::future::{join, join_all, join3};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::callers::Callers;
use crate::check::Observed;
use crate::drill::Drill;
use crate::facility::{Facility, Size};
use crate::history::{Event, History};
use crate::recovery::{await_convergence, await_progress, await_whole};
use crate::schedule::pick;
use crate::testbed::{Aftermath, Clock, Testbed};
use crate::{faults, incidents, jobs, plans, schedule, shifts, stalls};

pub const SIZE: Size = Size {
    members: 3,
    benches: 2,
};
/// A longer run is made of rounds, each a drill and a storm.
const LONGEST_ROUND: Duration = Duration::from_secs(45);
/// In a shorter round a long drill would leave no time for the storm.
const ROOM_FOR_LONG_DRILL: Duration = Duration::from_secs(25);

pub struct Trial<T = Facility> {
    pub facility: Arc<T>,
    pub callers: Callers<T>,
    pub history: Arc<History>,
    /// Since when the facility has been whole, with no fault to come.
    pub(crate) calm_since: Mutex<Option<Instant>>,
    ids: Mutex<IdSource>,
    began: Instant,
    /// What looks after real processes meanwhile.
    background: Vec<AbortOnDropHandle<()>>,
}

impl Trial {
    pub async fn start(binary: &Path, folder: &Path, size: Size) -> anyhow::Result<Arc<Self>> {
        let facility = Arc::new(Facility::start(binary, folder, size).await?);
        let history = Arc::new(History::default());
        let tending = tokio::spawn(faults::tend(facility.clone(), history.clone()));
        let watching = tokio::spawn(stalls::watch(facility.clone(), history.clone()));
        let background = [tending, watching].map(AbortOnDropHandle::new);
        let mut trial = Self::on(facility, history, IdSource::random()).await?;
        trial.background.extend(background);
        Ok(Arc::new(trial))
    }
}

impl<T: Testbed> Clock for Trial<T> {
    fn now(&self) -> Instant {
        self.facility.now()
    }

    fn sleep(&self, length: Duration) -> impl Future<Output = ()> {
        self.facility.sleep(length)
    }
}

impl<T: Testbed> Trial<T> {
    /// `history` is where the testbed notes what its processes do.
    pub async fn on(
        facility: Arc<T>,
        history: Arc<History>,
        ids: IdSource,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            callers: Callers::open(facility.clone(), history.clone()).await?,
            calm_since: Mutex::default(),
            ids: Mutex::new(ids),
            began: facility.now(),
            background: Vec::new(),
            facility,
            history,
        })
    }

    pub fn size(&self) -> Size {
        self.facility.size()
    }

    pub fn new_id<I: Generated>(&self) -> I {
        self.ids.lock().next(self.facility.true_time())
    }

    pub(crate) fn new_rng(&self) -> Rng {
        let [a, b, c, d, e, f, g, h, ..] = self.ids.lock().bytes();
        Rng::with_seed(u64::from_le_bytes([a, b, c, d, e, f, g, h]))
    }

    pub fn note(&self, event: Event) {
        self.history.note(self.now(), event);
    }

    pub(crate) async fn sleep_until(&self, at: Instant) {
        self.sleep(at.saturating_duration_since(self.now())).await;
    }

    /// Runs callers and the seed's faults for `duration`, and then [concludes](Self::conclude).
    pub async fn run(&self, seed: u64, duration: Duration) -> Observed {
        let mut rng = Rng::with_seed(seed);
        let durability = pick(
            &mut rng,
            &[Durability::Bench, Durability::Bench, Durability::Quorum],
        );
        if let Err(setback) = incidents::choose(self, durability).await {
            return self.observe(Err(setback)).await;
        }
        let count = duration.div_duration_f64(LONGEST_ROUND).ceil() as u32;
        let over = CancellationToken::new();
        let ovens = self.size().ovens().into_iter();
        let shifts =
            join_all(ovens.map(|oven| shifts::keep_working(self, oven, rng.fork(), &over)));
        let rounds = async {
            let mut whole = Ok(());
            for _ in 0..count {
                whole = self.round(&mut rng, duration / count).await;
                if whole.is_err() {
                    break;
                }
            }
            over.cancel();
            if whole.is_ok() {
                whole = self.recover().await;
            }
            self.declare_calm();
            whole
        };
        self.observe(join(shifts, rounds).await.1).await
    }

    async fn round(&self, rng: &mut Rng, length: Duration) -> anyhow::Result<()> {
        let script = schedule::storm(rng, self.size(), length);
        let leader = await_whole(self).await?;
        let drill = Drill::new(self, rng.fork()).run(leader, length >= ROOM_FOR_LONG_DRILL);
        let drilled = self.work_through(drill, rng.fork()).await;
        // A storm that began with no cluster would often keep it from doing any work at all.
        await_whole(self).await?;
        let left = length.saturating_sub(drilled).max(length / 2);
        let over = CancellationToken::new();
        let faults = async {
            self.play(&script, left).await;
            over.cancel();
        };
        let storm = self.work_through(faults, rng.fork());
        let incidents = incidents::keep_causing(self, rng.fork(), &over);
        join3(storm, self.inject(&script, left), incidents).await.2
    }

    /// Keeps callers at work while `faults` last, and heals. The result is how long they lasted.
    async fn work_through(&self, faults: impl Future<Output = ()>, mut rng: Rng) -> Duration {
        let began = self.now();
        let over = CancellationToken::new();
        let suffer = async {
            faults.await;
            self.heal();
            over.cancel();
            self.now() - began
        };
        let planning = plans::keep_planning(self, rng.fork(), &over);
        join3(jobs::keep_busy(self, rng, &over), planning, suffer)
            .await
            .2
    }

    /// Heals everything, demands progress and convergence, and ends the processes.
    pub async fn conclude(&self) -> Observed {
        let whole = self.recover().await;
        self.observe(whole).await
    }

    async fn recover(&self) -> anyhow::Result<()> {
        self.heal();
        await_whole(self).await.map(drop)
    }

    /// From now on, a shift waits only so long for what the facility owes it.
    pub fn declare_calm(&self) {
        *self.calm_since.lock() = Some(self.now());
    }

    /// Ends the processes. Unless `whole` is a setback, it first demands progress and convergence.
    pub async fn observe(&self, whole: anyhow::Result<()>) -> Observed {
        let (facility, size) = (&*self.facility, self.size());
        let recovered = match whole {
            Ok(()) => await_progress(self).await,
            setback => setback,
        };
        let log = |device| (device, facility.log(device));
        let logs = size.devices().into_iter().map(log).collect();
        let switchings = |oven| (oven, facility.switchings(oven));
        let switchings = size.ovens().into_iter().map(switchings).collect();
        let gather = async {
            recovered?;
            anyhow::Ok((await_convergence(facility).await?, facility.ca_pem()?))
        };
        let evidence = gather.await.map_err(|setback| format!("{setback:#}"));
        let Aftermath {
            struck,
            panics,
            latchings,
        } = facility.shut_down();
        Observed {
            began: self.began,
            ended_at: facility.true_time(),
            calls: self.history.calls(),
            events: self.history.events(),
            logs,
            switchings,
            evidence,
            latchings,
            struck,
            panics,
        }
    }
}
