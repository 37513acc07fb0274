//! Why a bench does not start.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

use fabric_link::LinkError;
use fabric_server::ServeError;
use fabric_source::Mistake;
use fabric_trust::TrustError;

use crate::journal::JournalError;

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error(transparent)]
    Config(#[from] Mistake),
    #[error("{1:?} belongs to the bench {0}, and the join token is for another bench or facility")]
    OthersToken(fabric_schemas::Name, PathBuf),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Trust(#[from] TrustError),
    #[error(transparent)]
    Serve(#[from] ServeError),
    #[error("another process is using the data folder {}; a bench runs once", .0.display())]
    FolderInUse(PathBuf),
    #[error("cannot use the data folder {}: {cause}", path.display())]
    Folder { path: PathBuf, cause: io::Error },
    #[error("cannot listen on {address}: {cause}")]
    Listen {
        address: SocketAddr,
        cause: io::Error,
    },
    #[error(
        "the bench in {} has not joined a facility; give it a token from `labfabric join-token`, \
         or from `labfabric bench replace` if it has lost its data folder",
        .0.display()
    )]
    NotJoined(PathBuf),
    #[error("{0} is a control member's, not a bench's; run it with `labfabric control`")]
    NotABench(String),
    #[error("cannot open the journal {}: {cause}", path.display())]
    Journal { path: PathBuf, cause: JournalError },
    #[error(
        "the journal {} was written under another name or key than the identity beside it; \
         restore both from one backup",
        .0.display()
    )]
    ForeignJournal(PathBuf),
    #[error("{} holds no token; delete it, and the bench makes a new one", .0.display())]
    EmptyToken(PathBuf),
}

impl NodeError {
    pub fn is_address_in_use(&self) -> bool {
        matches!(self, Self::Listen { cause, .. } if cause.kind() == io::ErrorKind::AddrInUse)
    }
}
