//! Tokens, grants, approvals and each principal's limits.

use std::collections::BTreeMap;

use fabric_access::permit::PermitRequest;
use fabric_access::quota::{Limit, Override, Quota, Threshold};
use fabric_access::{Grant, GrantEffect, Holder, Scope};
use fabric_proto::orders::LeaseHolder;
use fabric_schemas::manifest::Verb;
use fabric_schemas::principal::Principal;
use fabric_schemas::reason::Reason;
use fabric_schemas::{
    ApprovalId, CapabilityId, CommandId, DeviceId, Digest, Name, ReceiptId, Timestamp, TokenId,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Issues a token, which counts as the same person as its issuer. It is shown only this once.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CreateToken {
    pub principal: Principal,
    pub ttl_s: Option<u64>,
    pub scopes: Option<Vec<Scope>>,
    pub reason: Option<Reason>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct CreatedToken {
    pub token_id: TokenId,
    pub token: String,
    pub expires_at: Option<Timestamp>,
}

/// Adds an operator who is [a person of their own](people.md#add-a-person), on the root key's word.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AddPerson {
    pub name: String,
    // The caller makes the token, so a copy of this call is of no use to anybody else.
    pub token_hash: Digest,
    /// by the root key, in hex
    pub signature: String,
    pub reason: Option<Reason>,
}

impl AddPerson {
    /// What the root key signs.
    pub fn statement(name: &str, token_hash: Digest) -> String {
        format!("labfabric adds a person\n{token_hash}\n{name}")
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct AddedPerson {
    pub token_id: TokenId,
}

/// Lists the tokens, without their secrets.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ListTokens {}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TokenList {
    pub tokens: Vec<TokenView>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TokenView {
    pub token_id: TokenId,
    pub principal: Principal,
    pub scopes: Option<Vec<Scope>>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    pub revoked_at: Option<Timestamp>,
    /// Present for a sign-in: what the identity provider last said, as grants name them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub groups: Option<Vec<String>>,
    /// Its bearer has signed out. A plan that it submitted goes on until it is revoked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub signed_out: bool,
    /// The person whom it counts as.
    pub holder: Holder,
}

/// Revokes a token, and ends its sessions.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RevokeToken {
    pub token_id: TokenId,
    pub reason: Option<Reason>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RevokedToken {
    #[serde(flatten)]
    pub revocation: Revocation,
    /// Benches that have yet to hear.
    pub pending: Vec<Name>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Revocation {
    pub token_id: TokenId,
    pub principal: String,
    pub reason: Option<Reason>,
    pub sessions_closed: usize,
    pub leases_ended: Vec<LeaseHolder>,
}

/// Adds a rule.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AddGrant {
    pub id: String,
    pub principal: String,
    pub device: String,
    pub capability: String,
    pub ops: Vec<Verb>,
    pub effect: GrantEffect,
    pub approvers: Option<u8>,
    pub reason: Option<Reason>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct AddedGrant {
    pub grant: Grant,
    pub devices_matched: usize,
    /// Why the rule has no effect yet: it matches no principal, or no device.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
    /// Benches that have yet to hear.
    pub pending: Vec<Name>,
}

/// Removes a rule. Open sessions lose it at once.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoveGrant {
    pub id: String,
    pub reason: Option<Reason>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct RemovedGrant {
    pub grant: Grant,
    pub reason: Option<Reason>,
    /// Benches that have yet to hear.
    pub pending: Vec<Name>,
}

/// Lists the rules: all for an operator, else those that name the caller.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ListGrants {}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GrantList {
    pub grants: Vec<Grant>,
}

/// Says which rule decides each call on a device.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExplainGrants {
    pub device_id: DeviceId,
    pub capability_id: Option<CapabilityId>,
    /// only an operator may name another
    pub principal: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GrantExplanation {
    pub principal: String,
    pub device_id: DeviceId,
    pub may_read: bool,
    pub may_lease: bool,
    pub capabilities: Vec<GrantVerdict>,
}

/// How a call of one capability would be decided.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct GrantVerdict {
    pub capability_id: CapabilityId,
    pub op: Verb,
    pub decision: GrantEffect,
    pub approvers: u8,
    /// The grant that decides. With none, the call is denied.
    pub rule: Option<Grant>,
    pub because: String,
}

/// Lists the pending approvals: all for an operator, else the caller's.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ListApprovals {}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ApprovalList {
    pub approvals: Vec<ApprovalView>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ApprovalView {
    pub approval_id: ApprovalId,
    #[serde(flatten)]
    pub permit_request: PermitRequest,
    pub requested_at: Timestamp,
    pub expires_at: Timestamp,
    pub approved_by: Vec<Approver>,
    /// Why the caller does not count as another person for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub refusal: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Approver {
    pub by: String,
    pub at: Timestamp,
    pub receipt_id: ReceiptId,
}

/// Approves or denies a request. Its `state` stays `pending` while it awaits a second operator.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DecideApproval {
    pub approval_id: ApprovalId,
    pub approve: bool,
    pub reason: Option<Reason>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct DecidedApproval {
    pub approval_id: ApprovalId,
    pub state: ApprovalState,
    pub summary: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ApprovalState {
    Approved,
    Denied,
    Pending,
}

/// Lists the [runaway controls](access.md#runaway-controls): all for an operator, else the caller's.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ListLimits {}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LimitList {
    pub defaults: BTreeMap<Limit, Threshold>,
    pub default_max_priority: u8,
    /// By the pattern of the principals that each is for.
    pub rules: BTreeMap<String, Quota>,
}

/// Sets limits for the principals that a pattern matches.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SetLimits {
    pub principal: String,
    #[serde(default)]
    pub thresholds: BTreeMap<Limit, Threshold>,
    pub weight: Option<u32>,
    pub max_priority: Option<u8>,
    pub reason: Option<Reason>,
}

/// Forgets what was set for a pattern.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClearLimits {
    pub principal: String,
    pub reason: Option<Reason>,
}

/// Lets one command past one of its principal's limits.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct IssueOverride {
    pub principal: String,
    pub limit: Limit,
    pub device_id: DeviceId,
    pub command_id: CommandId,
    pub reason: Reason,
    /// 300, at most 3,600
    pub ttl_s: Option<u64>,
}

/// Lists the live overrides: all for an operator, else the caller's.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ListOverrides {}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct OverrideList {
    pub overrides: Vec<Override>,
}
