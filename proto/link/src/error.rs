//! What can go wrong before a link exists, and between members.

use std::io;

use fabric_schemas::MhsError;
use fabric_trust::TrustError;

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error("stopped before a control member answered")]
    Cancelled,
    #[error("the facility refused the join token: {}. {}", .0.message, .0.remediation)]
    Refused(MhsError),
    #[error(transparent)]
    Trust(#[from] TrustError),
    #[error("cannot start mDNS: {0}; turn `mdns` off and set `seeds`")]
    Mdns(String),
    #[error("cannot list this host's addresses: {0}; set `advertise`")]
    Interfaces(io::Error),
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
