//! Something kept elsewhere that a later export must still contain.
//!
//! A chain that was cut short, or rewritten with new keys by the holder of the CA, agrees with
//! itself. Only a digest from before can expose it.

use fabric_schemas::chain::Head;
use fabric_schemas::{Code, Digest, MhsError, ReceiptId, json};
use serde_json::Value;

use super::warnings::Restore;
use super::{
    CONTROL_ROLE, Entry, Issuance, Place, Proof, ProofKind, Verified, broken, read_receipt,
    truncated,
};
use crate::Checkpoint;

#[derive(Clone, Debug)]
pub struct Witness(WitnessKind);

#[derive(Clone, Debug)]
enum WitnessKind {
    Receipt {
        receipt_id: ReceiptId,
        body: String,
        /// In the bench's chain if a caller kept it, in the exported chain if it came from a page.
        digest: Digest,
    },
    Checkpoint {
        chain: Digest,
        head: Head,
        /// An earlier export gives none.
        proof: Option<Proof>,
        issuance: Issuance,
    },
}

impl Witness {
    /// A receipt as a caller was given it, or as it stood in an export.
    pub fn receipt(mut document: Value) -> Result<Self, MhsError> {
        let unfit = |why: &str| {
            MhsError::new(
                Code::InvalidParams,
                format!("it cannot be a witness: {why}"),
            )
            .remedy("Use an unchanged final receipt, or an earlier export.")
        };
        let receipt = read_receipt(&document).map_err(|why| unfit(&why))?;
        let (Some(link), Some(members)) = (receipt.evidence, document.as_object_mut()) else {
            return Err(unfit("it has no `evidence` link"));
        };
        members.remove("evidence");
        if receipt.replayed {
            members.insert("replayed".to_owned(), false.into());
        }
        let body = json::canonical(&document);
        if link.prev_digest.chained(&body) != link.digest {
            return Err(unfit("its content does not match its own digest"));
        }
        Ok(Self(WitnessKind::Receipt {
            receipt_id: receipt.receipt_id,
            body,
            digest: link.digest,
        }))
    }

    /// The end of an earlier export of the same chain.
    pub fn export(earlier: &Verified) -> Self {
        Self(WitnessKind::Checkpoint {
            chain: earlier.chain,
            head: earlier.head,
            proof: None,
            issuance: earlier.issuance,
        })
    }

    pub fn checkpoint(checkpoint: &Checkpoint, ca_pem: &str) -> Result<Self, MhsError> {
        let (statement, signer) = (&checkpoint.statement, checkpoint.signer(ca_pem)?);
        let mut issuance = signer.issuance;
        if signer.role != CONTROL_ROLE {
            // A bench repeats what a member told it, and that may have been under a revoked key.
            issuance.generation = Default::default();
        }
        Ok(Self(WitnessKind::Checkpoint {
            chain: statement.chain,
            head: statement.head,
            proof: Some(statement.proof(ProofKind::Witness, &signer.name)),
            issuance,
        }))
    }

    /// What it proves of an export that contains it.
    pub(super) fn proof(&self) -> Option<Proof> {
        match &self.0 {
            WitnessKind::Checkpoint { proof, .. } => proof.clone(),
            WitnessKind::Receipt { .. } => None,
        }
    }

    /// Under which issuing key it is signed, and the last receipt that it vouches for.
    pub(super) fn signed(&self) -> Option<(Issuance, u64)> {
        match self.0 {
            WitnessKind::Checkpoint { head, issuance, .. } => Some((issuance, head.seq)),
            WitnessKind::Receipt { .. } => None,
        }
    }

    /// Whether this is a checkpoint of `place`. The number counts too: no digest covers it, so a page
    /// could otherwise number its own additions as receipts that the checkpoint vouches for.
    pub(super) fn is_at(&self, place: Head) -> bool {
        matches!(self.0, WitnessKind::Checkpoint { head, .. } if head == place)
    }

    /// Whether this is a checkpoint of the chain `of`, from between a backup and its restore.
    pub(super) fn is_cut_off_by(&self, restore: &Restore, of: Digest) -> bool {
        let WitnessKind::Checkpoint {
            chain,
            head,
            proof,
            issuance,
        } = &self.0
        else {
            return false;
        };
        let made = proof.as_ref().map_or(issuance.generation, |it| it.at);
        *chain == of && head.seq > restore.after && made < restore.at
    }

    fn is_met_by(&self, entry: &Entry, bench_digest: Option<Digest>) -> Result<bool, MhsError> {
        let WitnessKind::Receipt {
            receipt_id,
            body,
            digest,
        } = &self.0
        else {
            let (seq, digest) = (entry.link.seq, entry.link.digest);
            return Ok(self.is_at(Head { seq, digest }));
        };
        if *receipt_id != entry.receipt.receipt_id {
            return Ok(false);
        }
        if *body != entry.body {
            return Err(entry.place().broken("it differs from the witness's copy"));
        }
        if *digest != entry.link.digest && Some(*digest) != bench_digest {
            let what = "the witness has it at the end of a different history";
            return Err(entry.place().broken(what));
        }
        Ok(true)
    }

    pub(super) fn why_unmet(&self, verified: &Verified) -> MhsError {
        let (start, end) = (verified.start.seq, verified.head.seq);
        match self.0 {
            WitnessKind::Receipt { receipt_id, .. } => {
                let message = format!(
                    "the witness's receipt {receipt_id} is not among receipts {} to {end}",
                    start + 1
                );
                MhsError::new(Code::EvidenceTruncated, message)
                    .detail("receipt_id", receipt_id)
                    .remedy("Export again with no bench pending. If it is still missing, it was removed.")
            }
            WitnessKind::Checkpoint { chain, .. } if chain != verified.chain => {
                broken("the witness is of a chain with another genesis", 0)
            }
            WitnessKind::Checkpoint { head, .. } if head.seq > end => {
                let reached = head.seq;
                let message =
                    format!("it is cut off after receipt {end}: the witness reached {reached}");
                truncated(message, end + 1)
            }
            WitnessKind::Checkpoint { head, .. } if head.seq < start => {
                let message = format!("the witness ends at receipt {}, before this page", head.seq);
                truncated(message, head.seq + 1).remedy("Add the archive files with --archive.")
            }
            WitnessKind::Checkpoint { head, .. } => Place {
                seq: head.seq,
                receipt_id: None,
            }
            .broken("the history up to here is not the one that the witness saw"),
        }
    }
}

/// Removes from `unmet` the witnesses that this receipt matches.
pub(super) fn remove_matched(
    unmet: &mut Vec<Witness>,
    entry: &Entry,
    bench_digest: Option<Digest>,
) -> Result<(), MhsError> {
    for index in (0..unmet.len()).rev() {
        if unmet[index].is_met_by(entry, bench_digest)? {
            unmet.remove(index);
        }
    }
    Ok(())
}
