//! Joining, and joining again from a folder that has a history.
//!
//! If the facility has revoked the folder's key, the bench goes on with a new key and a new chain.
//! The old identity and journal move to `former-…/`, and nothing is deleted.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use fabric_link::{Discovery, LinkError, join, join_as};
use fabric_trust::{Identity, JoinToken};
use tokio_util::sync::CancellationToken;

use crate::{NodeError, journal};

/// The new identity waits here until the facility has admitted it.
const SUCCESSOR: &str = "successor";
/// The name of each folder with an old identity and journal begins with this.
pub const FORMER: &str = "former-";

pub async fn enrol(
    folder: &Path,
    joined: Option<Identity>,
    token: Option<JoinToken>,
    discovery: &Discovery,
    cancel: &CancellationToken,
) -> Result<Identity, NodeError> {
    let (own, token) = match (joined, token) {
        (None, None) => return Err(NodeError::NotJoined(folder.to_owned())),
        (None, Some(token)) => return Ok(join(folder, &token, discovery, cancel).await?),
        // A service's command line may name its first token for years.
        (Some(own), Some(token)) if own.predates(&token) => (own, token),
        (Some(own), _) => return Ok(own),
    };
    if !own.is_named_by(&token) {
        return Err(NodeError::OthersToken(
            own.name().clone(),
            folder.to_owned(),
        ));
    }
    let successor = folder.join(SUCCESSOR);
    if !successor.exists() {
        // A cluster that was restored from an older backup may never have heard of this key.
        match join_as(own.signing_key().clone(), folder, &token, discovery, cancel).await {
            Err(LinkError::Refused(why)) if why.has_reason("key_reused") => {}
            rejoined => return Ok(rejoined?),
        }
    }
    let identity = join(&successor, &token, discovery, cancel).await?;
    finish_succession(folder).map(|()| identity)
}

/// Puts an admitted successor in its place. After a crash at any step it can be done again.
pub fn finish_succession(folder: &Path) -> Result<(), NodeError> {
    let (waiting, done) = (folder.join(SUCCESSOR), folder.join("successor.done"));
    let Some(successor) = Identity::load(&waiting)? else {
        return Ok(());
    };
    let unusable = |cause| NodeError::Folder {
        path: folder.to_owned(),
        cause,
    };
    let former = folder.join(format!("{FORMER}{}", successor.invited_at().as_ms()));
    if Identity::load(&former)?.is_none() {
        Identity::load(folder)?.map_or(Ok(()), |own| own.save(&former))?;
    }
    journal::settle(&*journal::file_disk(folder)).map_err(|cause| NodeError::Journal {
        path: folder.join(journal::DATABASE),
        cause,
    })?;
    for file in journal::FILES.iter().filter(|it| folder.join(it).exists()) {
        rename(&folder.join(file), &former.join(file)).map_err(unusable)?;
    }
    successor.save(folder)?;
    // In one step, or a second pass would move the new journal aside too.
    rename(&waiting, &done)
        .and_then(|()| fs::remove_dir_all(&done))
        .map_err(unusable)?;
    tracing::warn!(former = %former.display(), "the bench begins a new chain");
    Ok(())
}

fn rename(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    [to, from]
        .into_iter()
        .try_for_each(|path| File::open(path.with_file_name("."))?.sync_all())
}
