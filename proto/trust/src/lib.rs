//! Who is who in a facility: its CA, the identities that it issues, and how a process gets one.
//!
//! An operator makes a [`JoinToken`]. The joiner turns it into a signed [`application`], and a
//! member's [`Authority`] answers with a certificate, which becomes the joiner's [`Identity`].
//! The [`RootKey`] stays with a person, and certifies the issuing key that an authority holds.
//! This crate reads and writes key files, and opens no socket.

pub mod application;
mod authority;
mod certificate;
mod error;
mod identity;
pub mod key_file;
pub mod proof;
mod root;
pub mod spare;
mod token;

pub use self::application::JoinRequest;
pub use self::authority::Authority;
pub use self::certificate::{Certificate, Peer};
pub use self::error::TrustError;
pub use self::identity::Identity;
pub use self::root::{BackupRecipient, RootKey};
pub use self::token::JoinToken;
