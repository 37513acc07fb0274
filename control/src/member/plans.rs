//! The leader's runtime for plans, and their preflight at the benches.

mod leader;
mod preflight;

pub use self::leader::PlanLeader;
pub use self::preflight::Preflights;
