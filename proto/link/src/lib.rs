//! The links of a facility: who is who, how they find each other, and gRPC over mutual TLS.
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
mod messages;
mod peers;
#[cfg(test)]
mod tests;
mod token;
mod trust;
mod uplink;
mod version;
mod wire;

pub use fabric_config::{Discovery, Mdns};

pub use self::clock::FacilityClock;
pub use self::error::{LinkError, PeerError};
pub use self::find::probe;
pub use self::joining::{join, join_as};
pub use self::member::{BenchLink, serve_member};
pub use self::messages::{
    Appended, BenchService, Bookmark, Hello, Inheritance, JoinRequest, MemberService, Question,
    Timing, Welcome,
};
pub use self::peers::Peers;
pub use self::token::JoinToken;
pub use self::trust::{Authority, Identity, Peer, Role, key_file};
pub use self::uplink::{MAX_OPEN_CALLS, Uplink};
pub use self::wire::MAX_MESSAGE_BYTES;
