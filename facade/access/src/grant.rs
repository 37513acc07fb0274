//! The rules that say what a principal may do, and the scopes that cap a token.

use std::fmt;
use std::str::FromStr;

use fabric_schemas::glob::glob;
use fabric_schemas::manifest::Verb;
use fabric_schemas::principal::{Principal, check_pattern, person_tag};
use fabric_schemas::{CapabilityId, DeviceId, json};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Of the grants that match a call, the latest in this order decides.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum GrantEffect {
    Allow,
    /// Allows it, with a permit that an operator approved.
    RequireApproval,
    Deny,
}

/// A rule for `ops` on the matching capabilities, for the principals that `principal` matches.
///
/// In a pattern `*` stands for any text; `device` is matched against `bench/device`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub id: String,
    pub principal: String,
    pub device: String,
    pub capability: String,
    pub ops: Vec<Verb>,
    pub effect: GrantEffect,
    /// With `require_approval`, how many different operators must approve. One if absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub approvers: Option<u8>,
}

impl Grant {
    /// Allows `ops` on every capability of every device.
    pub fn everywhere(principal: &Principal, ops: &[Verb]) -> Self {
        Self {
            id: principal.id.clone(),
            principal: principal.id.clone(),
            device: "*".to_owned(),
            capability: "*".to_owned(),
            ops: ops.to_vec(),
            effect: GrantEffect::Allow,
            approvers: None,
        }
    }

    /// Refuses a rule that could never match: as a `deny`, it would protect nothing.
    pub fn check(&self) -> Result<(), String> {
        check_pattern(&self.id).map_err(|why| format!("`id`: {why}"))?;
        check_pattern(&self.principal).map_err(|why| format!("`principal`: {why}"))?;
        check_target(&self.device, &self.capability)?;
        if !(1..=Verb::ALL.len()).contains(&self.ops.len()) {
            return Err("`ops`: list one or more of read, write and invoke, once each".to_owned());
        }
        match (self.effect, self.approvers) {
            (GrantEffect::RequireApproval, _) if self.ops.iter().all(|op| *op == Verb::Read) => {
                Err("`ops`: a read never waits for approval; list write or invoke".to_owned())
            }
            (_, None) | (GrantEffect::RequireApproval, Some(1 | 2)) => Ok(()),
            _ => Err("`approvers` is 1 or 2, and goes only with `require_approval`".to_owned()),
        }
    }

    pub fn approvers(&self) -> u8 {
        match self.effect {
            GrantEffect::RequireApproval => self.approvers.unwrap_or(1),
            _ => 0,
        }
    }

    /// The pattern of groups, or the tag of the one person, that it is for. Only such a grant is
    /// matched against a caller's groups, so that a pattern like `*lab*` meets no group by accident.
    pub(super) fn alias(&self) -> Option<&str> {
        match self.principal.starts_with(GROUP_PREFIX) {
            true => Some(&self.principal),
            false => person_tag(&self.principal),
        }
    }

    pub fn covers(&self, op: Verb, device: &DeviceId, capability: &str) -> bool {
        self.ops.contains(&op)
            && glob(&self.device, device.path())
            && glob(&self.capability, capability)
    }
}

const GROUP_PREFIX: &str = "group:";

/// One of the identity provider's groups, as a grant names it. What a pattern cannot hold is
/// written as in a URL, so `Lab Staff` is `group:Lab%20Staff`.
pub fn group_name(group: &str) -> String {
    let mut name = GROUP_PREFIX.to_owned();
    for byte in group.bytes() {
        match byte.is_ascii_graphic() && !b"*%".contains(&byte) {
            true => name.push(byte.into()),
            false => name.push_str(&format!("%{byte:02X}")),
        }
    }
    name
}

fn check_target(device: &str, capability: &str) -> Result<(), String> {
    check_pattern(device).map_err(|why| format!("`device`: {why}"))?;
    check_pattern(capability).map_err(|why| format!("`capability`: {why}"))?;
    let is_path = |b: u8| b.is_ascii_lowercase() || b.is_ascii_digit() || b"-_/*".contains(&b);
    let slashes = device.matches('/').count();
    if !device.bytes().all(is_path) || slashes > 1 || slashes == 0 && !device.contains('*') {
        let message = "`device` is matched against bench/device; write one such as b1/psu or */psu";
        return Err(message.to_owned());
    }
    let could_match = match capability.split_once('*') {
        Some((head, _)) => ["cap.", "x-cap."]
            .iter()
            .any(|root| root.starts_with(head) || head.starts_with(root)),
        None => capability.parse::<CapabilityId>().is_ok(),
    };
    if !could_match {
        let example = "cap.actuation.pump.v1 or cap.optics.*";
        return Err(format!(
            "`capability` is a whole id or a pattern, such as {example}"
        ));
    }
    Ok(())
}

/// One thing that a token may be used for: `OP`, `OP:DEVICE` or `OP:DEVICE:CAPABILITY`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Scope {
    op: Verb,
    device: String,
    capability: String,
}

fabric_schemas::schema_as!(Scope, String);

impl Scope {
    pub(super) fn everywhere(op: Verb) -> Self {
        Self {
            op,
            device: "*".to_owned(),
            capability: "*".to_owned(),
        }
    }

    pub(super) fn covers(&self, op: Verb, device: &DeviceId, capability: &str) -> bool {
        self.op == op && glob(&self.device, device.path()) && glob(&self.capability, capability)
    }

    /// Only a `*` matches the other's `*`, so whatever that matches, this matches too.
    pub(super) fn includes(&self, other: &Self) -> bool {
        self.op == other.op
            && glob(&self.device, &other.device)
            && glob(&self.capability, &other.capability)
    }
}

impl FromStr for Scope {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.splitn(3, ':');
        let op = serde_json::from_value(parts.next().into()).map_err(|_| {
            "a scope is read, write or invoke, then if you like :DEVICE and :CAPABILITY, \
             as in write:b1/*"
        })?;
        let mut pattern = || parts.next().unwrap_or("*").to_owned();
        let (device, capability) = (pattern(), pattern());
        check_target(&device, &capability)?;
        Ok(Self {
            op,
            device,
            capability,
        })
    }
}

impl TryFrom<String> for Scope {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Scope> for String {
    fn from(scope: Scope) -> Self {
        scope.to_string()
    }
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let op = json::to_value(&self.op);
        let op = op.as_str().unwrap_or_default();
        write!(f, "{op}:{}:{}", self.device, self.capability)
    }
}
