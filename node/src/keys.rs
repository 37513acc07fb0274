//! The bench's identity and its own endpoint's token, each checked and repaired from a spare copy.

use std::path::{Path, PathBuf};
use std::time::Duration;

use fabric_schemas::secrets::generate_token;
use fabric_trust::{Identity, TrustError, key_file, spare};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::NodeError;

/// In the data folder: the operator's token for the bench's own endpoint.
pub const LOCAL_TOKEN_FILE: &str = "local.token";
const IDENTITY_FILES: [&str; 2] = ["identity.key", "identity.json"];
const CHECK_EVERY: Duration = Duration::from_secs(60);

/// None if the bench has not joined.
pub fn load_identity(folder: &Path) -> Result<Option<Identity>, TrustError> {
    if let Ok(None) | Err(TrustError::Damaged { .. }) = Identity::load(folder) {
        for name in IDENTITY_FILES {
            spare::restore(folder, name)?;
        }
    }
    Identity::load(folder)
}

/// Deleting the file is how an operator asks for a new token. Any other change is damage.
pub fn local_token(folder: &Path) -> Result<String, NodeError> {
    let path = folder.join(LOCAL_TOKEN_FILE);
    if path.exists() {
        spare::restore(folder, LOCAL_TOKEN_FILE)?;
    }
    let token = match key_file::read(&path)? {
        Some(text) if text.trim().is_empty() => return Err(NodeError::EmptyToken(path)),
        Some(text) => text.trim().to_owned(),
        None => {
            let token = generate_token();
            // The old copy goes first, or after a crash it would undo the change.
            spare::forget(folder, LOCAL_TOKEN_FILE)?;
            key_file::write(folder, LOCAL_TOKEN_FILE, &format!("{token}\n"))?;
            token
        }
    };
    warn_unless_kept(spare::keep(folder, LOCAL_TOKEN_FILE));
    Ok(token)
}

/// Repairs the identity's files or their copies, from what the running bench holds.
pub fn check_identity(folder: &Path, identity: &Identity) {
    let check = || {
        // With no copy it is the first start since an upgrade, and the file has no checksum yet.
        let has_copies = IDENTITY_FILES
            .iter()
            .all(|name| spare::exists(folder, name));
        if !matches!(Identity::load(folder), Ok(Some(_))) || !has_copies {
            identity.save(folder)?;
        }
        (IDENTITY_FILES.into_iter()).try_for_each(|name| spare::keep(folder, name))
    };
    warn_unless_kept(check());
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
        tracing::warn!(%error, "a key file has no spare copy");
    }
}
