//! One principal's recent requests: their rate, and those that are refused again and again.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fabric_access::quota::{Limit, Override, Quota};
use fabric_schemas::{Code, CommandId};

const SECOND: Duration = Duration::from_secs(1);
/// Refusals that lie further apart are not in a row.
const STREAK_ENDS_AFTER: Duration = Duration::from_secs(60);
/// Past the hard threshold a request gets one try in this time, in case its cause has gone.
const COOL_DOWN: Duration = Duration::from_secs(5);
const MAX_STREAKS: usize = 64;

pub struct History {
    second_began: Instant,
    requests_this_second: u32,
    /// By the request's fingerprint.
    streaks: BTreeMap<u64, Streak>,
    /// The overrides that were used in the present second.
    overrides_used: Vec<CommandId>,
}

struct Streak {
    code: Code,
    count: u32,
    last: Instant,
}

impl History {
    pub fn new(now: Instant) -> Self {
        Self {
            second_began: now,
            requests_this_second: 0,
            streaks: BTreeMap::new(),
            overrides_used: Vec::new(),
        }
    }

    pub fn is_quiet(&self, now: Instant) -> bool {
        now - self.second_began > STREAK_ENDS_AFTER
    }

    /// The soft threshold that the request passes, or the hard one with the time to wait.
    pub fn admit(
        &mut self,
        quota: &Quota,
        request: u64,
        overridden: Option<&Override>,
        now: Instant,
    ) -> Result<Option<Limit>, (Limit, Duration)> {
        if now - self.second_began >= SECOND {
            self.second_began = now;
            self.requests_this_second = 0;
            self.overrides_used.clear();
        }
        // A rejected command keeps its override. It counts only once a second, so that repeating
        // the command cannot get a flood past the limit.
        let overriding = overridden.filter(|it| !self.overrides_used.contains(&it.command_id));
        self.overrides_used
            .extend(overriding.map(|it| it.command_id));
        let applies = |limit| overriding.is_none_or(|it| it.limit != limit);

        let rate = quota.threshold(Limit::RequestRate);
        if self.requests_this_second >= rate.hard && applies(Limit::RequestRate) {
            return Err((Limit::RequestRate, self.second_began + SECOND - now));
        }
        if let Some(streak) = self.streaks.get_mut(&request)
            && streak.count >= quota.threshold(Limit::Refusals).hard
            && applies(Limit::Refusals)
        {
            if now < streak.last + COOL_DOWN {
                return Err((Limit::Refusals, streak.last + COOL_DOWN - now));
            }
            streak.last = now;
        }
        self.requests_this_second = self.requests_this_second.saturating_add(1);
        Ok((self.requests_this_second - 1 == rate.soft).then_some(Limit::RequestRate))
    }

    /// Notes how a request ended. The result is the soft threshold that this passes.
    pub fn observe(
        &mut self,
        quota: &Quota,
        request: u64,
        refusal: Option<Code>,
        now: Instant,
    ) -> Option<Limit> {
        let earlier = self.streaks.remove(&request);
        let code = refusal?;
        let earlier = earlier.filter(|it| it.code == code && now - it.last <= STREAK_ENDS_AFTER);
        let before = earlier.map_or(0, |streak| streak.count);
        if self.streaks.len() >= MAX_STREAKS {
            let stalest = self.streaks.iter().min_by_key(|(_, streak)| streak.last);
            let stalest = stalest.map(|(request, _)| *request);
            self.streaks.retain(|request, _| Some(*request) != stalest);
        }
        let streak = Streak {
            code,
            count: before.saturating_add(1),
            last: now,
        };
        self.streaks.insert(request, streak);
        (before == quota.threshold(Limit::Refusals).soft).then_some(Limit::Refusals)
    }
}

#[cfg(test)]
mod tests {
    use fabric_access::quota::Threshold;
    use fabric_schemas::{DeviceId, Timestamp};

    use super::*;

    fn quota(limit: Limit) -> Quota {
        Quota {
            thresholds: [(limit, Threshold { soft: 1, hard: 3 })].into(),
            weight: None,
            max_priority: None,
        }
    }

    fn overriding(limit: Limit) -> Override {
        Override {
            principal: "agent:a".to_owned(),
            limit,
            device_id: DeviceId::literal("mhs://demo/b1/psu"),
            command_id: CommandId::generate(),
            reason: "a test".to_owned().try_into().unwrap(),
            issued_by: "operator:o".to_owned(),
            expires_at: Timestamp::default(),
        }
    }

    #[test]
    fn a_rate_alerts_once_then_refuses_until_its_second_is_over() {
        let (limit, start) = (Limit::RequestRate, Instant::now());
        let (quota, mut history) = (quota(limit), History::new(start));
        let mut at = |ms, overriding| {
            history.admit(&quota, 0, overriding, start + Duration::from_millis(ms))
        };
        assert_eq!(
            [0, 1, 2].map(|ms| at(ms, None)),
            [Ok(None), Ok(Some(limit)), Ok(None)]
        );
        let refused = Err((limit, Duration::from_millis(600)));
        assert_eq!(at(400, None), refused);

        let (fitting, other) = (overriding(limit), overriding(Limit::Refusals));
        assert_eq!(at(400, Some(&other)), refused);
        assert_eq!([0; 2].map(|_| at(400, Some(&fitting))), [Ok(None), refused]);
        assert_eq!(at(1000, None), Ok(None));
    }

    #[test]
    fn a_request_that_is_always_refused_gets_one_try_in_a_while_until_it_succeeds() {
        let (limit, start) = (Limit::Refusals, Instant::now());
        let (quota, mut history) = (quota(limit), History::new(start));
        let refuse = |it: &mut History, code| it.observe(&quota, 7, Some(code), start);
        assert_eq!(refuse(&mut history, Code::DeviceBusy), None);
        let alerts = [0; 3].map(|_| refuse(&mut history, Code::EnvelopeViolation));
        assert_eq!(alerts, [None, Some(limit), None]);

        assert_eq!(
            history.admit(&quota, 7, None, start),
            Err((limit, COOL_DOWN))
        );
        assert_eq!(history.admit(&quota, 8, None, start), Ok(None));
        let later = start + COOL_DOWN;
        assert!(history.admit(&quota, 7, None, later).is_ok());
        assert!(history.admit(&quota, 7, None, later).is_err());
        history.observe(&quota, 7, None, later);
        assert!(history.admit(&quota, 7, None, later).is_ok());
    }
}
