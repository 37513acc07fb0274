//! One rule against the samples of its field.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fabric_schemas::alarm::{AlarmRule, AlarmState, AlarmStatus};

use super::WATCH_EVERY;

/// How many samples of a rate's window are kept.
const RATE_POINTS: u32 = 64;
/// An alarm that has been raised more often than this, with no calm between, is chattering.
const FREE_RAISES: u32 = 3;
/// The longest that a chattering alarm is held, and how long it must be clear to count as calm.
const CALM: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Clear,
    /// `Active` or `NoData`, with what was found.
    Raise(AlarmState, String),
}

/// A value, or why there is none. A value that is no number breaks no limit.
pub type Observation = Result<Option<f64>, String>;

pub struct Judge {
    rule: AlarmRule,
    /// With a space before it, or empty.
    unit: String,
    recent: VecDeque<(Instant, f64)>,
    breached_since: Option<Instant>,
    value_at: Option<Instant>,
    missing_since: Option<Instant>,
    /// Since when the samples have disagreed with an alarm that is raised.
    differs_since: Option<Instant>,
    raises: u32,
    cleared_at: Option<Instant>,
}

impl Judge {
    pub fn new(rule: AlarmRule, unit: Option<&str>) -> Self {
        let unit = unit.filter(|unit| *unit != "1");
        Self {
            rule,
            unit: unit.map_or(String::new(), |unit| format!(" {unit}")),
            recent: VecDeque::new(),
            breached_since: None,
            value_at: None,
            missing_since: None,
            differs_since: None,
            raises: 0,
            cleared_at: None,
        }
    }

    pub fn rule(&self) -> &AlarmRule {
        &self.rule
    }

    /// The latest sample had no value.
    pub fn lacks_data(&self) -> bool {
        self.missing_since.is_some()
    }

    /// The latest sample had a value, and broke no limit.
    pub fn is_in_order(&self) -> bool {
        !self.lacks_data() && self.breached_since.is_none()
    }

    /// How `alarm` must change for this sample, if at all.
    ///
    /// A clear alarm is raised as soon as its delay has passed, and so is a broken limit. Any other
    /// change of one that chatters waits twice as long each time, so that it cannot flood the record.
    pub fn observe(
        &mut self,
        observation: Observation,
        alarm: &AlarmStatus,
        now: Instant,
    ) -> Option<Verdict> {
        let present = alarm.has_cause().then_some(match alarm.state {
            AlarmState::NoData => AlarmState::NoData,
            _ => AlarmState::Active,
        });
        let verdict = match observation {
            Ok(value) => self.judge_value(value, present == Some(AlarmState::Active), now),
            Err(why) => self.judge_absence(&why, now),
        };
        let differs = |verdict: &Verdict| match verdict {
            Verdict::Clear => present.is_some(),
            Verdict::Raise(state, _) => present != Some(*state),
        };
        let Some(verdict) = verdict.filter(differs) else {
            self.differs_since = None;
            return None;
        };
        let may_wait =
            present.is_some() && !matches!(verdict, Verdict::Raise(AlarmState::Active, _));
        if may_wait && now - *self.differs_since.get_or_insert(now) < self.hold() {
            return None;
        }
        self.differs_since = None;
        if verdict == Verdict::Clear {
            self.cleared_at = Some(now);
        } else if self.cleared_at.take().is_some_and(|at| now - at > CALM) {
            self.raises = 1;
        } else {
            self.raises = self.raises.saturating_add(1);
        }
        Some(verdict)
    }

    fn hold(&self) -> Duration {
        match self.raises.saturating_sub(FREE_RAISES) {
            0 => Duration::ZERO,
            surplus => Duration::from_secs(1 << surplus.min(10)).min(CALM),
        }
    }

    /// None while a breach has yet to outlast its delay.
    fn judge_value(
        &mut self,
        value: Option<f64>,
        is_active: bool,
        now: Instant,
    ) -> Option<Verdict> {
        (self.value_at, self.missing_since) = (Some(now), None);
        let breach = value.and_then(|value| {
            let too_fast = self.find_rate_breach(value, now);
            self.find_limit_breach(value, is_active).or(too_fast)
        });
        let Some(breach) = breach else {
            self.breached_since = None;
            return Some(Verdict::Clear);
        };
        let lasted = now - *self.breached_since.get_or_insert(now);
        (lasted >= Duration::from_millis(self.rule.for_ms))
            .then_some(Verdict::Raise(AlarmState::Active, breach))
    }

    /// A gap does not restart a breach's delay, or a failing sensor could put the alarm off for ever.
    fn judge_absence(&mut self, why: &str, now: Instant) -> Option<Verdict> {
        // A read that times out fails long after its value was due.
        let was_due = self.value_at.map_or(now, |at| now.min(at + WATCH_EVERY));
        let lasted = now - *self.missing_since.get_or_insert(was_due);
        let message = format!("{} has no reading: {why}", self.rule.field);
        (lasted >= Duration::from_millis(self.rule.no_data_ms))
            .then_some(Verdict::Raise(AlarmState::NoData, message))
    }

    fn find_limit_breach(&self, value: f64, is_active: bool) -> Option<String> {
        let Self { rule, unit, .. } = self;
        let margin = if is_active { rule.hysteresis } else { 0.0 };
        let (side, limit) = match (rule.min, rule.max) {
            (Some(min), _) if value < min + margin => ("below", min),
            (_, Some(max)) if value > max - margin => ("above", max),
            _ => return None,
        };
        let field = &rule.field;
        Some(format!(
            "{field} is {value}{unit}, {side} its limit of {limit}{unit}"
        ))
    }

    /// The change since the newest sample that is about a window old. A change in less time than
    /// that is spread over a whole window.
    fn find_rate_breach(&mut self, value: f64, now: Instant) -> Option<String> {
        let limit = self.rule.max_rate?;
        let window = Duration::from_millis(self.rule.rate_window_ms);
        let recent = &mut self.recent;
        if (recent.back()).is_none_or(|(at, _)| now - *at >= window / RATE_POINTS) {
            recent.push_back((now, value));
        }
        // Samples come a little early or late. Going back one more would halve a step's rate.
        let old_enough = window - window.min(WATCH_EVERY) / 5;
        while recent.get(1).is_some_and(|(at, _)| now - *at >= old_enough) {
            recent.pop_front();
        }
        let (then, earlier) = *recent.front()?;
        let rate = (value - earlier) / (now - then).max(window).as_secs_f64();
        let (field, unit) = (&self.rule.field, &self.unit);
        (rate.abs() > limit).then(|| {
            format!("{field} changes by {rate:.3e}{unit} a second, and its limit is {limit}{unit}")
        })
    }
}
