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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::acts::{self, ClusterAct};
    use crate::fixtures::{Facility, endpoint, name};
    use crate::state::{Change, Maintenance, Outcome, Proposal};

    const PERIOD: Duration = Duration::from_secs(600);

    fn record(lab: &mut Facility, change: Change) -> Outcome {
        let by = acts::process(fabric_proto::Role::Control, &name("c1"));
        let ids = &mut fabric_schemas::ids::IdSource::random();
        let act = ClusterAct::of(fabric_evidence::TIME_STAMPED, serde_json::json!({}));
        let receipt = act.receipt(&endpoint(), lab.state(), by, lab.wall(), ids);
        lab.propose(Proposal::recorded(change, &receipt)).unwrap()
    }

    fn stamp(head: Head) -> Change {
        Change::Maintenance(Maintenance::Stamp(head.seq))
    }

    fn busy() -> (Facility, Stamper) {
        let mut lab = Facility::founded();
        record(&mut lab, Change::Note);
        record(&mut lab, Change::Note);
        let stamper = Stamper::new(PERIOD, 1, lab.context());
        (lab, stamper)
    }

    #[test]
    fn a_stamp_calls_for_no_other_and_any_later_receipt_does_after_the_period() {
        let (mut lab, mut stamper) = busy();
        let head = stamper.due(lab.context()).unwrap();
        assert_eq!(record(&mut lab, stamp(head)), Outcome::Done);
        // A deposed leader's stamp of the same head adds nothing.
        assert_eq!(record(&mut lab, stamp(head)), Outcome::Unchanged);
        lab.advance_to(lab.now() + 1000 * PERIOD);
        assert_eq!(
            Stamper::new(PERIOD, 2, lab.context()).due(lab.context()),
            None
        );

        stamper.answered(Ok(()), lab.now());
        record(&mut lab, Change::Note);
        assert_eq!(stamper.due(lab.context()), None);
        lab.advance_to(lab.now() + PERIOD);
        assert_eq!(stamper.due(lab.context()).unwrap().seq, head.seq + 2);
    }

    #[test]
    fn a_receipt_that_comes_while_the_authority_answers_gets_the_next_stamp() {
        let (mut lab, mut stamper) = busy();
        let head = stamper.due(lab.context()).unwrap();
        record(&mut lab, Change::Note);
        record(&mut lab, stamp(head));
        assert_eq!(stamper.due(lab.context()).unwrap().seq, head.seq + 2);
    }

    #[test]
    fn an_authority_that_fails_for_a_minute_is_an_alarm_until_it_answers() {
        let (mut lab, mut stamper) = busy();
        let mut attempts = 0;
        for second in 0..600 {
            if stamper.due(lab.context()).is_some() {
                stamper.answered(Err("it is down".to_owned()), lab.now());
                attempts += 1;
            }
            assert_eq!(stamper.alarm(lab.now()).is_some(), second >= 60);
            lab.advance_to(lab.now() + Duration::from_secs(1));
        }
        assert!((10..30).contains(&attempts), "{attempts}");
        stamper.answered(Ok(()), lab.now());
        assert_eq!(stamper.alarm(lab.now()), None);
    }
}
