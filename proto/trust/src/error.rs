//! What can be wrong with a token, a certificate or a key file.

use std::io;
use std::path::PathBuf;

use fabric_schemas::Timestamp;

#[derive(Debug, thiserror::Error)]
pub enum TrustError {
    #[error("{0}; copy the whole line that `labfabric join-token` printed")]
    Token(&'static str),
    #[error("{what} has version {found}, and this labfabric reads version {known}; upgrade it")]
    Newer {
        what: String,
        found: u32,
        known: u32,
    },
    #[error("cannot use {}: {cause}", path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("{} is damaged: {cause}; restore it from a backup, or join again with an empty folder", path.display())]
    Damaged { path: PathBuf, cause: String },
    #[error("this host's clock says {0}; set it before you create a facility")]
    ClockUnset(Timestamp),
    #[error("{} is not a root key: {why}", path.display())]
    NotARootKey { path: PathBuf, why: &'static str },
    #[error("unusable certificate or key: {0}")]
    Certificate(String),
}

impl TrustError {
    pub fn certificate(cause: impl ToString) -> Self {
        Self::Certificate(cause.to_string())
    }
}
