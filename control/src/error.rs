//! Why a member could not be founded or started.

use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use fabric_link::LinkError;
use fabric_schemas::{MhsError, Name};
use fabric_server::ServeError;
use fabric_trust::TrustError;

use crate::store::StoreError;

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error("cannot use the data folder {}: {cause}", folder.display())]
    Store { folder: PathBuf, cause: StoreError },
    #[error(
        "{} already holds a facility's data; start it with `labfabric control`, \
         or choose an empty folder",
        .0.display()
    )]
    Occupied(PathBuf),
    #[error(
        "{} belongs to no facility yet; found one with `labfabric init`, or join one with a \
         token from `labfabric join-token`. A member that has lost its disk must not found \
         another: issue a control token for its old name at another member, and start it with that",
        .0.display()
    )]
    NotJoined(PathBuf),
    #[error(
        "the member has lost {}. If a majority of the members is sound, start it, and it takes \
         a copy from them. Otherwise restore the facility from a backup",
        .0.display()
    )]
    LostData(PathBuf),
    #[error(
        "{} holds a member's log but not its identity or the facility's CA. To rejoin it: move \
         the folder aside, and start it with a new token from `labfabric join-token`",
        .0.display()
    )]
    LostIdentity(PathBuf),
    #[error("the {what} is for the bench {name}; run it with `labfabric node`")]
    NotAMember { what: &'static str, name: Name },
    #[error("cannot listen on {address}: {cause}")]
    Listen {
        address: SocketAddr,
        cause: io::Error,
    },
    #[error("the backup cannot be used: {0}")]
    Backup(StoreError),
    #[error(
        "this member no longer belongs to the facility: {0}. Its data folder holds an issuing key, \
         so destroy it. To use this machine again, join it from an empty folder, with a token from \
         `labfabric join-token control NAME`"
    )]
    Dismissed(String),
    #[error("raft cannot start: {0}")]
    Raft(String),
    #[error(transparent)]
    Refused(#[from] MhsError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Trust(#[from] TrustError),
    #[error(transparent)]
    Serve(#[from] ServeError),
}

impl ControlError {
    pub fn is_address_in_use(&self) -> bool {
        matches!(self, Self::Listen { cause, .. } if cause.kind() == io::ErrorKind::AddrInUse)
    }

    pub(crate) fn in_folder(folder: &Path) -> impl Fn(StoreError) -> Self + Copy + '_ {
        move |cause| Self::Store {
            folder: folder.to_owned(),
            cause,
        }
    }
}
