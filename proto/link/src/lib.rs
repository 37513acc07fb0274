//! The links of a facility: how processes find each other, and gRPC over mutual TLS.
//!
//! A bench [`join`]s once, then runs an [`Uplink`] over its [`BenchService`]. A control member
//! runs [`Peers`] to reach the others and [`serve_member`] over its [`MemberService`], which gets
//! a [`BenchLink`] for each bench. An address is only a hint; a certificate says who answered.

mod clock;
mod error;
mod find;
mod joining;
mod linked;
mod member;
mod peers;
mod service;
#[cfg(test)]
mod tests;
mod tls;
mod uplink;
mod version;
mod wire;

pub use fabric_config::{Discovery, Mdns};

pub use self::clock::FacilityClock;
pub use self::error::{LinkError, PeerError};
pub use self::find::probe;
pub use self::joining::{join, join_as};
pub use self::member::{BenchLink, serve_member};
pub use self::peers::Peers;
pub use self::service::{BenchService, MemberService, Timing};
pub use self::uplink::{MAX_OPEN_CALLS, Uplink};
pub use self::wire::MAX_MESSAGE_BYTES;
