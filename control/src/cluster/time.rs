//! The facility's time at this member: reading the others' clocks, and the leader's decision.

use std::sync::OnceLock;
use std::time::Duration;

use fabric_control_core::clocks::{Carried, Clocks};
use fabric_link::FacilityClock;
use fabric_schemas::alarm::Alarm;
use fabric_schemas::time::FacilityTime;
use fabric_schemas::{Name, Timestamp};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::Cluster;
use crate::peer::{self, ClockReport, Request};

const COMPARE_EVERY: Duration = Duration::from_secs(1);
const ANSWER_WITHIN: Duration = Duration::from_secs(2);
/// How long a member that leads for the first time waits for the clocks to agree. Until then the
/// time is that of its last entry, at which whatever has expired since would be valid.
const AGREE_WITHIN: Duration = Duration::from_secs(2);
const JUDGE_EVERY: Duration = Duration::from_millis(10);

pub(super) struct Timekeeping {
    clock: FacilityClock,
    clocks: Mutex<Clocks>,
    alarms: Mutex<Vec<Alarm>>,
    first_led: OnceLock<Instant>,
}

impl Timekeeping {
    pub fn new(clock: FacilityClock) -> Self {
        Self {
            clock,
            clocks: Mutex::new(Clocks::new(Instant::now().into_std())),
            alarms: Mutex::default(),
            first_led: OnceLock::new(),
        }
    }
}

impl Cluster {
    /// The leader's time, as far as this member has heard of it.
    pub fn facility_time(&self) -> FacilityTime {
        let applied = self.views.borrow().state.facility_time();
        self.time.clock.advance_to(applied)
    }

    /// For every expiry. This host's clock has no part in it.
    pub fn now(&self) -> Timestamp {
        self.facility_time().time
    }

    /// For receipts. It is this host's time while the facility's is not known.
    pub fn wall(&self) -> Timestamp {
        self.facility_time();
        self.time.clock.wall().0
    }

    pub fn knows_time(&self) -> bool {
        self.time.clock.known().is_some()
    }

    pub fn clock_report(&self) -> ClockReport {
        ClockReport {
            host_time: Timestamp::now(),
            facility_time: self.time.clock.known(),
        }
    }

    /// What the clock of this member, or of a bench, shows at this moment.
    pub fn note_clock(&self, process: &Name, host_time: Timestamp) {
        let now = Instant::now().into_std();
        (self.time.clocks.lock()).note(process.clone(), host_time, now, now);
    }

    pub fn clock_alarms(&self) -> Vec<Alarm> {
        self.time.alarms.lock().clone()
    }

    /// Reads the members' clocks afresh.
    pub async fn time_of_majority(&self) -> Option<Timestamp> {
        self.read_clocks().await;
        let (state, now) = (self.state(), Instant::now().into_std());
        self.time.clocks.lock().time_of_majority(&state, now)
    }

    /// The time that a leader stamps on entries and hands to its followers, and whether the clocks
    /// have agreed on it.
    pub(super) async fn lead_time(&self) -> (FacilityTime, bool) {
        let give_up = *self.time.first_led.get_or_init(Instant::now) + AGREE_WITHIN;
        loop {
            self.judge_time();
            match self.time.clock.known() {
                Some(agreed) => return (agreed, true),
                None if Instant::now() >= give_up => return (self.facility_time(), false),
                None => sleep(JUDGE_EVERY).await,
            }
        }
    }

    fn judge_time(&self) {
        self.note_clock(&self.name, Timestamp::now());
        let FacilityTime { era, time } = self.facility_time();
        let carried = match self.time.clock.known() {
            Some(_) => Carried::Agreed(time),
            None => Carried::AtLeast(time),
        };
        let (state, now) = (self.state(), Instant::now().into_std());
        let Some(agreed) = self.time.clocks.lock().judge(&state, carried, now) else {
            return;
        };
        if agreed.since(time) > Duration::from_secs(3600) {
            tracing::info!(from = %time, to = %agreed, "the facility's time moves on, as most clocks have");
        }
        self.time.clock.observe(FacilityTime { era, time: agreed });
    }

    /// Takes what [`Self::lead_time`] gave at the leader.
    pub(super) fn follow_time(&self, leader_time: FacilityTime, is_agreed: bool) {
        self.time.clock.advance_to(leader_time);
        if is_agreed {
            self.time.clock.observe(leader_time);
        }
    }

    pub async fn keep_comparing_clocks(&self) {
        let mut linked = self.peers.linked();
        loop {
            self.read_clocks().await;
            // Without either, this member's own idea of the time is no measure.
            if self.time.clock.known().is_some() || self.authority().is_ok() {
                self.review_clocks();
            }
            let _changed_or_due = timeout(COMPARE_EVERY, linked.changed()).await;
        }
    }

    async fn read_clocks(&self) {
        let linked = self.peers.linked().borrow().clone();
        let readings = linked.into_iter().map(async |member| {
            let asked = Instant::now().into_std();
            let report = peer::ask(&self.peers, &member, &Request::Clock, ANSWER_WITHIN);
            let Ok(ClockReport {
                host_time,
                facility_time,
            }) = report.await
            else {
                return;
            };
            // A member that kept running knows the time, whatever the clocks say now.
            if let (None, Some(agreed)) = (self.time.clock.known(), facility_time) {
                self.time.clock.observe(agreed);
            }
            let answered = Instant::now().into_std();
            (self.time.clocks.lock()).note(member, host_time, asked, answered);
        });
        join_all(readings).await;
        self.note_clock(&self.name, Timestamp::now());
    }

    fn review_clocks(&self) {
        let (time, now) = (self.now(), Instant::now().into_std());
        let alarms = self.time.clocks.lock().review(time, now);
        let mut known = self.time.alarms.lock();
        let is_new = |alarm: &&Alarm| known.iter().all(|it| it.process != alarm.process);
        for alarm in alarms.iter().filter(is_new) {
            tracing::error!("ALARM: {alarm}");
        }
        *known = alarms;
    }
}
