//! A person's signature: under an approval, or under the receipts of a run.

mod audit;

use std::fmt;

use fabric_schemas::display::{count, word};
use fabric_schemas::reason::Reason;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{CapabilityId, Digest, Labels, ReceiptId, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::audit::SignatureAudit;

/// The class of the receipt whose input is a [`SignedRun`].
pub const RUN_SIGNED: &str = "x-cap.labfabric.run_signed.v1";

/// What the signer says by signing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Meaning {
    Authorship,
    Review,
    Approval,
    Responsibility,
}

/// It stands in the input of a receipt, whose principal is the signer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PersonalSignature {
    /// As the provider gives it, or else the id of the token's principal.
    pub name: String,
    /// For a token that an operator issued, the person whom it counts as.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub counts_as: Option<String>,
    pub at: Timestamp,
    pub meaning: Meaning,
    /// When the provider last checked who the signer is. Absent for a token.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signed_in_at: Option<Timestamp>,
}

impl PersonalSignature {
    /// The one in a receipt of the cluster's own. A bench records what any caller sent it.
    pub fn of(receipt: &Receipt) -> Option<Self> {
        let origin = &receipt.vendor.fabric;
        let signature = Self::deserialize(origin.input.get("signature")?).ok();
        signature.filter(|_| origin.bench.is_none())
    }
}

impl fmt::Display for PersonalSignature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} by {} at {}", word(&self.meaning), self.name, self.at)?;
        match (&self.signed_in_at, &self.counts_as) {
            (Some(at), _) => write!(f, ", signed in at {at}"),
            (None, Some(holder)) => write!(f, ", with a token that counts as {holder}"),
            (None, None) => Ok(()),
        }
    }
}

/// The receipts of a run, as they stand in the facility's chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Covered {
    pub receipts: u64,
    pub first_seq: u64,
    pub last_seq: u64,
    pub digest: Digest,
}

impl Covered {
    /// Takes in the next receipt, by the digest of its canonical body.
    pub fn extend(so_far: Option<Self>, seq: u64, body: Digest) -> Self {
        let before = so_far.map_or([0; 32], |it| it.digest.0);
        Self {
            receipts: so_far.map_or(0, |it| it.receipts) + 1,
            first_seq: so_far.map_or(seq, |it| it.first_seq),
            last_seq: seq,
            digest: Digest::of_bytes(&[before, body.0].concat()),
        }
    }
}

/// Whether the signature of a run covers this receipt of it. Signatures are left out, so that all
/// who sign a run sign the same digest.
pub fn is_signable(receipt: &Receipt) -> bool {
    receipt.capability_id != CapabilityId::LEASE_RENEWED && !is_signing(receipt)
}

fn is_signing(receipt: &Receipt) -> bool {
    receipt.capability_id == RUN_SIGNED && receipt.vendor.fabric.bench.is_none()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SignedRun {
    /// A plan is the label `plan`.
    pub labels: Labels,
    pub covers: Covered,
    pub signature: PersonalSignature,
    pub reason: Option<Reason>,
    /// Why the run may have had more receipts than the record held.
    pub gaps: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CheckedSignature {
    pub receipt_id: ReceiptId,
    /// The id of the principal that signed. Two people may have one name.
    pub signer: String,
    #[serde(flatten)]
    pub signed: SignedRun,
    pub state: SignatureState,
    /// How many receipts the run has gained since. They are not signed.
    pub later: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SignatureState {
    /// The receipts give the digest that was signed.
    Matches,
    Differs,
    /// Some of the receipts are archived or left out, or a restore has put them in another order.
    Unchecked,
}

impl fmt::Display for CheckedSignature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let SignedRun { covers, .. } = self.signed;
        let state = match self.state {
            SignatureState::Matches => "unchanged",
            SignatureState::Differs => "and does NOT match the record",
            SignatureState::Unchecked => "which could NOT be checked here",
        };
        let receipts = count(covers.receipts, "receipt");
        write!(
            f,
            "{}. It covers {receipts}, {state}",
            self.signed.signature
        )?;
        if self.later > 0 {
            write!(f, ", and NOT the {} since", count(self.later, "receipt"))?;
        }
        if self.signer != self.signed.signature.name {
            write!(f, ". The signer is {}", self.signer)?;
        }
        for gap in &self.signed.gaps {
            write!(f, ". When it was signed: {gap}")?;
        }
        match &self.signed.reason {
            Some(reason) => write!(f, ". Reason: {reason}"),
            None => Ok(()),
        }
    }
}

/// Compares one signature with its run's receipts, which it is shown oldest first.
pub struct SignatureCheck {
    receipt_id: ReceiptId,
    signer: String,
    signed: SignedRun,
    found: Option<Covered>,
    later: u64,
}

impl SignatureCheck {
    /// None unless this is the receipt of a run's signature.
    pub fn of(receipt: &Receipt) -> Option<Self> {
        let input = is_signing(receipt).then_some(&receipt.vendor.fabric.input)?;
        Some(Self {
            receipt_id: receipt.receipt_id,
            signer: receipt.principal.as_ref()?.id.clone(),
            signed: SignedRun::deserialize(input).ok()?,
            found: None,
            later: 0,
        })
    }

    pub fn labels(&self) -> &Labels {
        &self.signed.labels
    }

    pub fn see(&mut self, seq: u64, body: Digest) {
        let covers = self.signed.covers;
        if seq > covers.last_seq {
            self.later += 1;
        } else if seq >= covers.first_seq {
            self.found = Some(Covered::extend(self.found, seq, body));
        }
    }

    /// It has seen the run's receipts from `first_seq` on, of a record that was last restored then.
    pub fn finish(self, first_seq: u64, restored_at: Option<Timestamp>) -> CheckedSignature {
        let SignedRun { covers, .. } = self.signed;
        let is_reordered = restored_at.is_some_and(|at| at >= self.signed.signature.at);
        let state = if self.found == Some(covers) {
            SignatureState::Matches
        } else if covers.first_seq < first_seq || is_reordered {
            SignatureState::Unchecked
        } else {
            SignatureState::Differs
        };
        CheckedSignature {
            receipt_id: self.receipt_id,
            signer: self.signer,
            signed: self.signed,
            state,
            later: self.later,
        }
    }
}
