//! Finding a place of the facility chain, in the record or in the archive.

use fabric_evidence::read_pages;
use fabric_schemas::{Digest, MhsError};

use super::{CATCH_UP_WITHIN, Cluster};
use crate::store::{FileStore, Record, StoreError, StoredFile};

impl Cluster {
    /// Catches up, and gives the digest of the receipt with this number, if this member has it.
    pub async fn digest_at(&self, seq: u64) -> Result<Option<Digest>, MhsError> {
        self.catch_up(CATCH_UP_WITHIN).await?;
        let files = self.file_store.clone();
        let look_up = move |record: &Record| match record.digest_at(None, seq)? {
            None => archived_digest(&files, seq),
            found => Ok(found),
        };
        self.with_record(look_up).await
    }
}

/// A file that does not follow its own links says nothing. The scrub raises the alarm for it.
fn archived_digest(files: &FileStore, seq: u64) -> Result<Option<Digest>, StoreError> {
    for file in files.archives()? {
        let file = file?;
        if matches!(file, StoredFile::Archive { first, last } if (first..=last).contains(&seq))
            && let Some((_, bytes)) = files.read(file, 0, u64::MAX)?
            && let Some(Ok(page)) = read_pages(&bytes[..]).next()
        {
            return Ok(page.digest_at(seq));
        }
    }
    Ok(None)
}
