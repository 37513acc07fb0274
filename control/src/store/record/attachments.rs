//! Which artifacts the receipts name, whose they are, and which this member has yet to copy.

use std::ops::Bound;

use fabric_control_core::state::Attachment;
use fabric_schemas::{DeviceId, Digest};
use redb::{
    ReadableDatabase, ReadableTable, ReadableTableMetadata, TableDefinition, WriteTransaction,
};

use super::Record;
use crate::store::{StoreError, write};

type Hash = [u8; 32];

/// The media type, by digest, device and owner. It outlasts the receipts' move to the archive.
const NAMED: TableDefinition<(Hash, &str, &str), &str> = TableDefinition::new("artifacts");
/// The device whose bench has it, by digest.
const WANTED: TableDefinition<Hash, &str> = TableDefinition::new("artifacts_wanted");

pub(super) fn note<'a>(
    transaction: &WriteTransaction,
    attachments: impl IntoIterator<Item = &'a Attachment>,
) -> Result<(), StoreError> {
    let (mut named, mut wanted) = (
        transaction.open_table(NAMED)?,
        transaction.open_table(WANTED)?,
    );
    for it in attachments {
        let (digest, device) = (it.digest.0, it.device_id.as_str());
        named.insert((digest, device, it.owner.as_str()), it.media_type.as_str())?;
        wanted.insert(digest, device)?;
    }
    Ok(())
}

impl Record {
    /// For receipts that this member first meets in an archive file.
    pub fn want(&self, attachments: &[Attachment]) -> Result<(), StoreError> {
        write(&self.0, |transaction| note(transaction, attachments))
    }

    pub fn want_again(&self, digest: Digest) -> Result<(), StoreError> {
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
