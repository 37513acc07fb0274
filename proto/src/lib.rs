//! What benches and members say to each other. Nothing here does I/O.
//!
//! The files in `protos/` define the messages, [`pb`] is their generated code, and [`wire`]
//! converts between that and the checked types of the other modules.

pub mod bench;
mod link;
#[cfg(test)]
mod numbers;
pub mod orders;
pub mod preflight;
pub mod reply;
mod role;
pub mod wire;
pub mod witness;

#[allow(clippy::large_enum_variant, reason = "generated code")]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/packages.rs"));
}

pub use self::generated::labfabric as pb;
pub use self::link::{
    Appended, FormerChain, Hello, LineageCursor, LineagePage, Question, Tail, Welcome,
};
pub use self::role::Role;

/// Rises with each release that adds a feature which other processes must understand. The cluster
/// version is the lowest among a facility's processes.
pub const CLUSTER_VERSION: u32 = 2;
