//! Signing off a run.

use fabric_evidence::signature::{CheckedSignature, Covered, Meaning};
use fabric_schemas::reason::Reason;
use fabric_schemas::{CommandId, Digest, Labels};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Gives the [signatures](people.md#sign-off-a-run) of a plan or of some labels, each checked against the
/// record, and what a new one would cover.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ListSignatures {
    pub plan_id: Option<CommandId>,
    pub labels: Labels,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct SignatureList {
    /// Absent if the run has no receipt.
    pub covers: Option<Covered>,
    /// Oldest first.
    pub signatures: Vec<CheckedSignature>,
    /// Why the run may have more receipts.
    pub gaps: Vec<String>,
}

/// Signs off a run, for a person who may read all of its devices.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignRun {
    pub plan_id: Option<CommandId>,
    #[serde(default)]
    pub labels: Labels,
    /// that of `covers` in `signatures.list`
    pub digest: Digest,
    pub meaning: Meaning,
    pub reason: Option<Reason>,
}
