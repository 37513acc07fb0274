//! Plans: their methods, and the leader's runtime for them.

mod decide;
mod leader;
mod placeholders;
mod preflight;
mod resolve;
mod steering;
mod view;

pub use self::decide::Decisions;
pub use self::leader::PlanLeader;
pub use self::preflight::Preflights;
pub use self::steering::Plans;
