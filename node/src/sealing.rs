//! A journal's receipts as the batches that the facility's record takes.

use ed25519_dalek::SigningKey;
use fabric_evidence::{MAX_BATCH_BYTES, MAX_BATCH_RECEIPTS, SealedBatch, Signature};
use fabric_schemas::MhsError;
use fabric_schemas::chain::Head;

use crate::journal::Journal;

/// One batch of the durable receipts that follow the `seq` `after`. None if there are none.
pub async fn seal(
    journal: &Journal,
    after: u64,
    key: &SigningKey,
) -> Result<Option<SealedBatch>, MhsError> {
    let batch = seal_unbroken(journal, after, key).await?;
    let is_sound = journal.is_sound();
    is_sound
        .then_some(batch)
        .ok_or_else(fabric_node_core::damaged)
}

/// The same of a journal that may be damaged, up to the next gap. It is only for one that will never
/// recover, because a recovery can give receipts other places in the chain.
pub async fn seal_unbroken(
    journal: &Journal,
    after: u64,
    key: &SigningKey,
) -> Result<Option<SealedBatch>, MhsError> {
    let room = usize::try_from(journal.head().borrow().seq.saturating_sub(after));
    let limit = room.unwrap_or(usize::MAX).min(MAX_BATCH_RECEIPTS);
    let mut page = journal.after(after, limit, MAX_BATCH_BYTES).await?;
    let gap = (page.windows(2)).position(|pair| pair[1].link.prev_digest != pair[0].link.digest);
    page.truncate(gap.map_or(usize::MAX, |before| before + 1));
    let (Some(first), Some(last)) = (page.first(), page.last()) else {
        return Ok(None);
    };
    Ok(Some(SealedBatch {
        chain: journal.chain(),
        after: Head {
            seq: first.link.seq - 1,
            digest: first.link.prev_digest,
        },
        signature: Signature::sign(key, &last.link.digest),
        bodies: page.into_iter().map(|chained| chained.body).collect(),
    }))
}
