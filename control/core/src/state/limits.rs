//! The numbers on which applying an entry depends.
//!
//! They need the state, so no proposer can check them in advance. They are part of the cluster
//! version instead: a member with another value would accept what the others refuse. To change
//! one, keep the old value, and choose between the two by `Versions::cluster`.

use std::time::Duration;

// Requests that were applied

/// How long a request id is remembered. A member repeats a request for seconds only.
pub const REMEMBER_REQUESTS: Duration = Duration::from_secs(600);
/// So many stay whatever their age, because the facility's time can jump past any age.
pub const MIN_REMEMBERED_REQUESTS: usize = 4096;
pub const MAX_REMEMBERED_REQUESTS: usize = 65_536;

// Members and benches

pub const MAX_MEMBERS: usize = 9;
pub const MAX_BENCHES: usize = 1024;
/// Keys over a facility's life, present and former together. A former one is never forgotten, so
/// it can never return.
pub const MAX_MEMBER_KEYS: usize = 16_384;
pub const MAX_BENCH_KEYS: usize = 32_768;
/// Of one bench: its devices, present or gone, that an operator has armed, disarmed or locked out.
pub const MAX_CONTROLLED_DEVICES: usize = 4096;
/// Join tokens that have not expired, used or not.
pub const MAX_INVITATIONS: usize = 2048;
/// Of the facility, and of each device. Past this the oldest makes way: any one of them latches.
pub const MAX_OWED_STOPS: usize = 16;
pub const MAX_SERVED_STOPS: usize = 64;
/// An owner whose cut has made way is still told by that cut's own bench.
pub const MAX_CUTS: usize = 256;

// Tokens, grants and limits

pub const MAX_TOKENS: usize = 4096;
pub const MAX_GRANTS: usize = 4096;
pub const MAX_QUOTAS: usize = 1024;
pub const MAX_OVERRIDES: usize = 256;
/// How long the use of an ended token is still recorded under its principal's name.
pub const REMEMBER_ENDED_TOKENS: Duration = Duration::from_secs(30 * 86_400);

// Sign-ins

/// Beside the tokens that operators issue, so that people who sign in cannot crowd those out.
pub const MAX_SIGN_INS: usize = 4096;
/// Of one person, agents included. The one that has been idle longest makes way.
pub const MAX_SIGN_INS_EACH: usize = 32;
/// A sign-in that nobody has used for so long is forgotten.
pub const FORGET_IDLE_SIGN_INS: Duration = Duration::from_secs(30 * 86_400);
/// How long one member alone may use a sign-in's refresh token.
pub const RECHECK_CLAIM: Duration = Duration::from_secs(90);

// Approvals and permits

/// How long a decision stands: to be collected, or to refuse the same request.
pub const DECISION_STANDS: Duration = Duration::from_secs(5 * 60);
pub const MAX_APPROVALS: usize = 1024;
/// Of one principal. Its oldest makes way, and is most likely spent.
pub const MAX_PERMITS: usize = 64;

// Alarms and notifications

/// Beyond it a bench still judges, acts and notifies, but the cluster keeps no copy.
pub const MAX_ALARMS: usize = 65_536;
pub const MAX_RECEIVERS: usize = 32;

// Leases

/// No limit refuses a renewal, so one that follows the last so closely is not written.
pub const RENEWAL_PAUSE: Duration = Duration::from_secs(1);

// Plans

pub const MAX_LIVE_PLANS: usize = 64;
pub const MAX_LIVE_PLANS_OF_PRINCIPAL: usize = 16;
pub const MAX_ENDED_PLANS: usize = 64;
/// A long plan remembers so many attempts, whether or not it needs them.
pub const RECENT_ATTEMPTS: usize = 32;
pub const MAX_DECISIONS: u32 = 64;
/// How long after a sign-in it may be spent on a signature.
pub const SIGN_IN_IS_FRESH: Duration = Duration::from_secs(5 * 60);

#[cfg(test)]
mod tests {
    use fabric_access::quota::Limit;
    use fabric_access::session::{self, MAX_SESSIONS, MAX_SUBSCRIPTIONS};
    use fabric_access::share::Pool;
    use fabric_access::unanswered::{MAX_NOTES, NOTE_LIFETIME};
    use fabric_extension::MAX_PINS;
    use fabric_schemas::custody::MAX_LOCKOUTS;

    /// Benches and the API share these, so they are defined in other crates, where nothing else
    /// shows that a change would make members of two versions differ.
    #[test]
    fn the_limits_of_other_crates_have_not_changed() {
        assert_eq!(Limit::Sessions.default_threshold().hard, 1000);
        assert_eq!(Limit::Approvals.default_threshold().hard, 32);
        assert_eq!(MAX_SESSIONS, 10_000);
        let numbers = |it: Pool| (it.size, it.reserve, it.small_share);
        assert_eq!(numbers(session::LIVE_SESSIONS), (10_000, 2500, 64));
        assert_eq!(
            numbers(session::SUBSCRIBED_STREAMS),
            (262_144, 65_536, 4096)
        );
        assert_eq!(MAX_SUBSCRIPTIONS, 64);
        assert_eq!(session::REMEMBER_ENDED.as_secs(), 3600);
        assert_eq!(MAX_NOTES, 64);
        assert_eq!(NOTE_LIFETIME.as_secs(), 3600);
        assert_eq!(MAX_PINS, 64);
        assert_eq!(super::SIGN_IN_IS_FRESH.as_secs(), 300);
        assert_eq!(MAX_LOCKOUTS, 16);
    }
}
