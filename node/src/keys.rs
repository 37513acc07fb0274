//! The bench's identity and its own endpoint's token, each checked and repaired from a spare copy.

use std::path::{Path, PathBuf};
use std::time::Duration;

use fabric_schemas::secrets::generate_token;
use fabric_trust::spare::{load_key, spare_folder};
use fabric_trust::{Identity, TrustError, key_file};
use serde::{Deserialize, Serialize};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::NodeError;

/// In the data folder: the operator's token for the bench's own endpoint.
pub const LOCAL_TOKEN_FILE: &str = "local.token";
const CHECK_EVERY: Duration = Duration::from_secs(60);

/// Unlike the token's own file, this has a checksum.
#[derive(Serialize, Deserialize)]
struct SpareToken {
    token: String,
}

/// None if the bench has not joined.
pub fn load_identity(folder: &Path) -> Result<Option<Identity>, TrustError> {
    load_key(folder, Identity::load)
}

/// Deleting the file is how an operator asks for a new token. Any other change is damage.
pub fn local_token(folder: &Path) -> Result<String, NodeError> {
    let (path, spare) = (folder.join(LOCAL_TOKEN_FILE), spare_folder(folder));
    let write = |token: &str| key_file::write(folder, LOCAL_TOKEN_FILE, &format!("{token}\n"));
    let keep = |token: &str| {
        let token = token.to_owned();
        key_file::write_json(&spare, LOCAL_TOKEN_FILE, &SpareToken { token })
    };
    let found = key_file::read(&path).map(|text| Some(text?.trim().to_owned()));
    let kept = key_file::read_json(&spare.join(LOCAL_TOKEN_FILE));
    match (found, kept.ok().flatten()) {
        (Ok(None), _) => {
            let token = generate_token();
            // The copy goes first, or after a crash the old one would undo the change.
            keep(&token).and_then(|()| write(&token))?;
            Ok(token)
        }
        (Ok(Some(found)), Some(SpareToken { token })) if found == token => Ok(token),
        (_, Some(SpareToken { token })) => {
            tracing::error!(file = %path.display(), "it has changed, and is written again");
            warn_unless_kept(write(&token));
            Ok(token)
        }
        (Ok(Some(token)), None) if token.is_empty() => Err(NodeError::EmptyToken(path)),
        (Ok(Some(token)), None) => {
            warn_unless_kept(keep(&token));
            Ok(token)
        }
        (Err(error), None) => Err(error.into()),
    }
}

/// Repairs the identity's files or their copies, from what the running bench holds.
pub fn check_identity(folder: &Path, identity: &Identity) {
    warn_unless_kept(identity.mend_files(folder));
}

pub async fn keep_checking(folder: PathBuf, identity: Identity) {
    loop {
        sleep(CHECK_EVERY).await;
        let (folder, identity) = (folder.clone(), identity.clone());
        let _logged = spawn_blocking(move || check_identity(&folder, &identity)).await;
    }
}

/// A bench must start on a full disk too.
fn warn_unless_kept(kept: Result<(), TrustError>) {
    if let Err(error) = kept {
        tracing::warn!(%error, "a key file or its spare copy cannot be written");
    }
}
