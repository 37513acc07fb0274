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
    let room = usize::try_from(journal.head().borrow().seq.saturating_sub(after));
    let limit = room.unwrap_or(usize::MAX).min(MAX_BATCH_RECEIPTS);
    let page = journal.after(after, limit, MAX_BATCH_BYTES).await?;
    if !journal.is_sound() {
        return Err(fabric_node_core::damaged());
    }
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
