//! Which artifacts the receipts name, whose they are, and which this member has yet to copy.
//! Also which archive files it has had, so that it misses one that disappears.

use std::collections::BTreeSet;
use std::ops::Bound;

use fabric_control_core::state::Attachment;
use fabric_evidence::read_pages;
use fabric_schemas::{DeviceId, Digest};
use redb::{
    ReadableDatabase, ReadableTable, ReadableTableMetadata, TableDefinition, WriteTransaction,
};

use super::Record;
use crate::store::{StoreError, StoredFile, write};

type Hash = [u8; 32];

/// The media type, by digest, device and owner. It outlasts the receipts' move to the archive.
const NAMED: TableDefinition<(Hash, &str, &str), &str> = TableDefinition::new("artifacts");
/// The device whose bench has it, by digest.
const WANTED: TableDefinition<Hash, &str> = TableDefinition::new("artifacts_wanted");

/// By their first and last receipts.
const ARCHIVES: TableDefinition<(u64, u64), ()> = TableDefinition::new("archives");

pub(super) fn note<'a>(
    transaction: &WriteTransaction,
    attachments: impl IntoIterator<Item = &'a Attachment>,
) -> Result<(), StoreError> {
    let (mut named, mut wanted) = (
        transaction.open_table(NAMED)?,
        transaction.open_table(WANTED)?,
    );
    transaction.open_table(ARCHIVES)?;
    for it in attachments {
        let (digest, device) = (it.digest.0, it.device_id.as_str());
        named.insert((digest, device, it.owner.as_str()), it.media_type.as_str())?;
        wanted.insert(digest, device)?;
    }
    Ok(())
}

impl Record {
    /// Notes a sound archive file. Its receipts may name artifacts that this member has never met.
    pub fn note_archive(&self, file: StoredFile, bytes: &[u8]) -> Result<(), StoreError> {
        let StoredFile::Archive { first, last } = file else {
            return Ok(());
        };
        let (mut attachments, mut archived) = (Vec::new(), Vec::new());
        for page in read_pages(bytes) {
            let receipts = page.map_err(StoreError::of_decoder)?.receipts;
            attachments.extend(receipts.iter().flat_map(Attachment::all_of));
            archived.extend(receipts);
        }
        write(&self.0, |transaction| {
            note(transaction, &attachments)?;
            super::history::note(transaction, archived.iter().map(|it| (it.get(), None)))?;
            super::labels::note(transaction, archived.iter().map(|it| it.get()), last)?;
            transaction
                .open_table(ARCHIVES)?
                .insert((first, last), ())?;
            Ok(())
        })
    }

    pub fn noted_archives(&self) -> Result<BTreeSet<StoredFile>, StoreError> {
        let table = self.0.begin_read()?.open_table(ARCHIVES)?;
        let files = table.iter()?.map(|row| {
            let (first, last) = row?.0.value();
            Ok(StoredFile::Archive { first, last })
        });
        files.collect()
    }

    /// The lowest digest above `after` that a receipt names.
    pub fn next_artifact(&self, after: Option<Digest>) -> Result<Option<Digest>, StoreError> {
        let table = self.0.begin_read()?.open_table(NAMED)?;
        // No device's id sorts after this.
        let last_device = char::MAX.to_string();
        let from = after.map_or(([0; 32], "", ""), |it| (it.0, last_device.as_str(), ""));
        let next = table.range(from..)?.next().transpose()?;
        Ok(next.map(|(key, _)| Digest(key.value().0)))
    }

    /// The artifacts that the record's receipts name.
    pub fn named_artifacts(&self) -> Result<BTreeSet<Digest>, StoreError> {
        let table = self.0.begin_read()?.open_table(NAMED)?;
        let rows = table.iter()?;
        rows.map(|row| Ok(Digest(row?.0.value().0))).collect()
    }

    /// Whether this member has had a sound copy of the file, and has not noted its loss.
    pub(in crate::store) fn holds(&self, file: StoredFile) -> Result<bool, StoreError> {
        let view = self.0.begin_read()?;
        match file {
            // The record's list of these says what should be here, and is compared in every round.
            StoredFile::History { .. } => Ok(false),
            StoredFile::Archive { first, last } => {
                Ok(view.open_table(ARCHIVES)?.get((first, last))?.is_some())
            }
            StoredFile::Artifact(Digest(digest)) => {
                let named = view.open_table(NAMED)?;
                let first = named.range((digest, "", "")..)?.next().transpose()?;
                let is_named = first.is_some_and(|(key, _)| key.value().0 == digest);
                Ok(is_named && view.open_table(WANTED)?.get(digest)?.is_none())
            }
        }
    }

    pub(in crate::store) fn note_lost(&self, file: StoredFile) -> Result<(), StoreError> {
        match file {
            StoredFile::History { .. } => Ok(()),
            StoredFile::Artifact(digest) => self.want_again(digest),
            StoredFile::Archive { first, last } => write(&self.0, |transaction| {
                transaction.open_table(ARCHIVES)?.remove((first, last))?;
                Ok(())
            }),
        }
    }

    fn want_again(&self, digest: Digest) -> Result<(), StoreError> {
        write(&self.0, |transaction| {
            let named = transaction.open_table(NAMED)?;
            let first = named.range((digest.0, "", "")..)?.next().transpose()?;
            if let Some((key, _)) = first.filter(|(key, _)| key.value().0 == digest.0) {
                transaction
                    .open_table(WANTED)?
                    .insert(digest.0, key.value().1)?;
            }
            Ok(())
        })
    }

    pub fn next_wanted(
        &self,
        after: Option<Digest>,
    ) -> Result<Option<(Digest, DeviceId)>, StoreError> {
        let table = self.0.begin_read()?.open_table(WANTED)?;
        let from = after.map_or(Bound::Unbounded, |digest| Bound::Excluded(digest.0));
        let Some((digest, device)) = table.range((from, Bound::Unbounded))?.next().transpose()?
        else {
            return Ok(None);
        };
        let device = device.value().parse().map_err(StoreError::of_decoder)?;
        Ok(Some((Digest(digest.value()), device)))
    }

    pub fn count_wanted(&self) -> Result<u64, StoreError> {
        Ok(self.0.begin_read()?.open_table(WANTED)?.len()?)
    }

    pub fn note_copied(&self, digest: Digest) -> Result<(), StoreError> {
        write(&self.0, |transaction| {
            Ok(transaction.open_table(WANTED)?.remove(digest.0).map(drop)?)
        })
    }

    /// The artifact's media type, unless an `owner` is named whose it is not.
    pub fn artifact(
        &self,
        owner: Option<&str>,
        device: &DeviceId,
        digest: Digest,
    ) -> Result<Option<String>, StoreError> {
        let table = self.0.begin_read()?.open_table(NAMED)?;
        let first = table
            .range((digest.0, device.as_str(), owner.unwrap_or_default())..)?
            .next()
            .transpose()?;
        Ok(first.and_then(|(key, media_type)| {
            let (held, of, whose) = key.value();
            let is_it =
                (held, of) == (digest.0, device.as_str()) && owner.is_none_or(|it| it == whose);
            is_it.then(|| media_type.value().to_owned())
        }))
    }
}
