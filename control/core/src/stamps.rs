//! When the leader has the head of the facility chain time-stamped.
//!
//! A stamp joins the record as a receipt, so exports, archives and backups carry it. That receipt
//! alone calls for no further stamp, so an idle facility stays idle.

use std::time::{Duration, Instant};

use fabric_schemas::alarm::{Alarm, AlarmKind};
use fabric_schemas::backoff::Backoff;
use fabric_schemas::chain::Head;
use fabric_schemas::{Name, json};

use crate::Context;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(60);
/// An authority that fails for this long, or for a whole period if that is shorter, is an alarm.
const DOWN_AFTER: Duration = Duration::from_secs(60);

/// It lasts for one leader's term, and for one setting of the authority.
pub struct Stamper {
    period: Duration,
    next_at: Instant,
    retries: Backoff,
    outage: Option<Outage>,
}

struct Outage {
    is_alarm_at: Instant,
    cause: String,
}

impl Stamper {
    pub fn new(period: Duration, seed: u64, cx: Context) -> Self {
        // An earlier leader's finding stands until a stamp has come.
        let mut alarms = cx.state.alarms.values();
        let was_down = alarms.any(|it| it.kind == AlarmKind::TimeStamp && it.is_raised());
        Self {
            period,
            next_at: cx.now,
            retries: Backoff::new(FIRST_RETRY, SLOWEST_RETRY.min(period), seed),
            outage: was_down.then(|| Outage {
                is_alarm_at: cx.now,
                cause: "the latest attempt failed".to_owned(),
            }),
        }
    }

    /// The head to have stamped now. How that went must be [reported](Self::answered).
    pub fn due(&mut self, cx: Context) -> Option<Head> {
        let facility = cx.state.facility.as_ref()?;
        if facility.head.seq <= facility.stamped + 1 {
            self.outage = None;
            return None;
        }
        (cx.has_authority && cx.now >= self.next_at).then_some(facility.head)
    }

    pub fn answered(&mut self, result: Result<(), String>, now: Instant) {
        let Err(cause) = result else {
            (self.next_at, self.outage) = (now + self.period, None);
            return self.retries.reset();
        };
        let earlier = self.outage.as_ref().map(|it| it.is_alarm_at);
        self.outage = Some(Outage {
            is_alarm_at: earlier.unwrap_or(now + DOWN_AFTER.min(self.period)),
            cause: json::abridge(&cause, 400),
        });
        self.next_at = now + self.retries.next_delay();
    }

    pub fn alarm(&self, now: Instant) -> Option<Alarm> {
        let outage = self.outage.as_ref().filter(|it| now >= it.is_alarm_at)?;
        Some(Alarm {
            kind: AlarmKind::TimeStamp,
            process: Name::literal("authority"),
            part: String::new(),
            message: format!("the record is not being time-stamped: {}", outage.cause),
            remedy: "Work goes on, and the next stamp covers all of it. Check `time_stamps` in \
                     `labfabric settings`, and that every member can reach that URL."
                .to_owned(),
        })
    }
}
