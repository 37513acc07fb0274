//! What can go wrong before a link exists, and between members.

use std::io;
use std::path::PathBuf;

use fabric_schemas::{MhsError, Timestamp};

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("stopped before a control member answered")]
    Cancelled,
    #[error("the facility refused the join token: {}. {}", .0.message, .0.remediation)]
    Refused(MhsError),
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
    #[error("unusable certificate or key: {0}")]
    Certificate(String),
    #[error("cannot start mDNS: {0}; turn `mdns` off and set `seeds`")]
    Mdns(String),
    #[error("cannot list this host's addresses: {0}; set `advertise`")]
    Interfaces(io::Error),
}

impl LinkError {
    pub(crate) fn certificate(cause: impl ToString) -> Self {
        Self::Certificate(cause.to_string())
    }
}

/// Why a message to another member brought no answer.
#[derive(Debug, thiserror::Error)]
pub enum PeerError {
    #[error("the member is not linked, so nothing was sent")]
    Unreachable,
    #[error("the member did not answer; the message may have arrived")]
    Lost,
    #[error(transparent)]
    Refused(MhsError),
}
