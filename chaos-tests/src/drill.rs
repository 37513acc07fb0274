//! Taking the members away one by one, with all else sound.
//!
//! In a storm any call may fail. Only here does the checker know which ones must not.

use std::time::{Duration, Instant};

use fabric_fault_points::DiskState;
use fastrand::Rng;
use futures::future::join;
use tokio_util::sync::CancellationToken;

use crate::facility::{Device, Facility, Host, Kind};
use crate::history::{Event, Loss};
use crate::jobs::Job;
use crate::request::Request;
use crate::schedule::{Episode, Trouble, pick};
use crate::testbed::{Clock, Testbed};
use crate::trial::Trial;

/// Long enough for an election.
const BRIEFLY: Duration = Duration::from_secs(3);
/// Longer than a member's authority lasts without a quorum.
const PAST_AUTHORITY: Duration = Duration::from_secs(11);
const PROBE_EVERY: Duration = Duration::from_millis(400);

const TOTAL: [Trouble; 4] = [
    Trouble::Kill,
    Trouble::Freeze,
    Trouble::PowerCut,
    Trouble::Partition,
];
const PARTIAL: [Trouble; 3] = [
    Trouble::OneWayPartition,
    Trouble::FlappingPartition,
    Trouble::Disk(DiskState::WriteError),
];

pub struct Drill<'a, T = Facility> {
    trial: &'a Trial<T>,
    job: Job<'a, T>,
    rng: Rng,
}

impl<'a, T: Testbed> Drill<'a, T> {
    pub fn new(trial: &'a Trial<T>, mut rng: Rng) -> Self {
        Self {
            job: Job::new(trial, rng.fork(), &CancellationToken::new()),
            trial,
            rng,
        }
    }

    /// Starts from a whole facility of three members, and leaves it with none.
    pub async fn run(mut self, leader: Host, may_be_long: bool) {
        let mut members = self.trial.size().members();
        self.rng.shuffle(&mut members);
        if self.rng.bool() {
            members.sort_by_key(|member| *member != leader);
        }
        let [first, second, last] = members[..] else {
            return;
        };
        let (minority_lasts, majority_lasts) = match self.rng.u8(..10) {
            0 | 1 if may_be_long => (PAST_AUTHORITY, Duration::ZERO),
            2 if may_be_long => (BRIEFLY, PAST_AUTHORITY),
            _ => (BRIEFLY, Duration::ZERO),
        };
        let trouble = pick(&mut self.rng, &[&TOTAL[..], &PARTIAL].concat());
        let (trial, script) = (self.trial, self.script(trouble, first, minority_lasts));
        let lost = trial.play(&script, minority_lasts);
        join(lost, self.with_minority_lost(first, minority_lasts)).await;
        if !TOTAL.contains(&trouble) {
            self.lose(first).await;
        }

        self.lose(second).await;
        self.trial.sleep(majority_lasts).await;
        self.with_majority_lost(last).await;

        self.lose(last).await;
        self.with_cluster_lost().await;
    }

    fn script(
        &mut self,
        trouble: Trouble,
        victim: Host,
        lasts: Duration,
    ) -> Vec<(Duration, Event)> {
        let size = self.trial.size();
        let others = size.hosts().into_iter().filter(|host| *host != victim);
        let episode = Episode {
            trouble,
            victim,
            others: others.collect(),
            lasts,
        };
        episode.script(&mut self.rng, size)
    }

    /// Until the next healing.
    async fn lose(&mut self, member: Host) {
        let trouble = pick(&mut self.rng, &TOTAL);
        let script = self.script(trouble, member, BRIEFLY);
        self.trial.play(&script, Duration::from_millis(1)).await;
    }

    fn any(&mut self, kinds: &[Kind]) -> Device {
        Device {
            bench: self.rng.u8(1..=self.trial.size().benches),
            kind: pick(&mut self.rng, kinds),
        }
    }

    /// P8: commands through the survivors.
    pub async fn with_minority_lost(&mut self, lost: Host, length: Duration) {
        let began = self.trial.now();
        let mut survivors = self.trial.size().members();
        survivors.retain(|member| *member != lost);
        for via in survivors.into_iter().cycle() {
            let device = self.any(&[Kind::Psu, Kind::Pump]);
            let command = self.job.modest(device);
            self.trial.callers.command(via, &command).await;
            if self.trial.now() - began + PROBE_EVERY > length {
                break;
            }
            self.trial.sleep(PROBE_EVERY).await;
        }
        self.conclude(Loss::Minority { lost }, began);
    }

    /// P6: a stop through a member that has no quorum.
    pub async fn with_majority_lost(&mut self, survivor: Host) {
        let began = self.trial.now();
        let scope = Some(self.any(&Kind::ALL)).filter(|_| self.rng.u8(..3) > 0);
        let stop = Request::Stop(scope);
        self.trial.callers.call(survivor, stop).await;
        self.conclude(Loss::Majority { survivor }, began);
    }

    /// P9: a bench's own endpoint acts, refuses, stops and resets.
    pub async fn with_cluster_lost(&mut self) {
        let (began, device) = (self.trial.now(), self.any(&[Kind::Psu, Kind::Pump]));
        let requests = [
            Request::Command(self.job.excessive(device)),
            Request::Stop(Some(device)),
            Request::Command(self.job.modest(device)),
            Request::Reset(device, self.trial.new_id()),
            Request::Command(self.job.modest(device)),
        ];
        for request in requests {
            self.trial.callers.call(device.host(), request).await;
        }
        self.conclude(Loss::Cluster, began);
    }

    fn conclude(&self, loss: Loss, began: Instant) {
        self.trial.note(Event::Drilled(loss, began));
    }
}
