//! Who is calling, and what they were granted.

use serde::{Deserialize, Serialize};

use crate::ids::random_bytes;
use crate::manifest::Verb;
use crate::{CapabilityId, DeviceId, Digest};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PrincipalKind {
    /// A person who may also reset hardware and settle unknown outcomes.
    Operator,
    Human,
    Agent,
    Service,
}

/// An authenticated caller. It always comes from a token, never from a request.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Principal {
    pub id: String,
    pub kind: PrincipalKind,
}

impl Principal {
    pub fn new(id: impl Into<String>, kind: PrincipalKind) -> Self {
        let id = id.into();
        Self { id, kind }
    }

    pub fn is_operator(&self) -> bool {
        self.kind == PrincipalKind::Operator
    }
}

/// A principal as the specification writes it: an operator is a `human` with a role (CORE-150).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WirePrincipal {
    pub id: String,
    pub kind: PrincipalKind,
    #[serde(rename = "x-meta", default)]
    pub meta: PrincipalMeta,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrincipalMeta {
    #[serde(default)]
    pub authenticated: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
}

impl From<&Principal> for WirePrincipal {
    fn from(principal: &Principal) -> Self {
        let (kind, role) = match principal.kind {
            PrincipalKind::Operator => (PrincipalKind::Human, Some("operator".to_owned())),
            kind => (kind, None),
        };
        Self {
            id: principal.id.clone(),
            kind,
            meta: PrincipalMeta {
                authenticated: true,
                role,
            },
        }
    }
}

/// Lets the principals that `principal` matches use `ops` on the matching capabilities.
///
/// In a pattern `*` stands for any text; `device` is matched against `bench/device`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub id: String,
    pub principal: String,
    pub device: String,
    pub capability: String,
    pub ops: Vec<Verb>,
}

impl Grant {
    /// `ops` on every capability of every device.
    pub fn everywhere(principal: &Principal, ops: &[Verb]) -> Self {
        Self {
            id: principal.id.clone(),
            principal: principal.id.clone(),
            device: "*".to_owned(),
            capability: "*".to_owned(),
            ops: ops.to_vec(),
        }
    }
}

/// A principal with the grants that name it. What no grant allows is denied.
#[derive(Clone, Debug)]
pub struct Caller {
    pub principal: Principal,
    grants: Vec<Grant>,
}

impl Caller {
    pub fn new<'a>(principal: Principal, grants: impl IntoIterator<Item = &'a Grant>) -> Self {
        let names_it = |grant: &&Grant| glob(&grant.principal, &principal.id);
        let grants = grants.into_iter().filter(names_it).cloned().collect();
        Self { principal, grants }
    }

    pub fn may_read(&self, device: &DeviceId) -> bool {
        self.grants_on(device, Verb::Read).next().is_some()
    }

    pub fn may(&self, op: Verb, device: &DeviceId, capability: &CapabilityId) -> bool {
        self.grants_on(device, op)
            .any(|grant| capability.matches(&grant.capability))
    }

    /// Whether it may change anything on the device, as a reset or a restore does.
    pub fn may_act(&self, device: &DeviceId) -> bool {
        [Verb::Write, Verb::Invoke]
            .into_iter()
            .any(|op| self.grants_on(device, op).next().is_some())
    }

    fn grants_on(&self, device: &DeviceId, op: Verb) -> impl Iterator<Item = &Grant> {
        self.grants
            .iter()
            .filter(move |grant| grant.ops.contains(&op) && glob(&grant.device, device.path()))
    }
}

/// A new bearer token: 256 random bits. Only its [`token_hash`] is ever stored.
pub fn generate_token() -> String {
    format!("lf_{}", hex::encode(random_bytes::<32>()))
}

pub fn token_hash(token: &str) -> Digest {
    Digest::of_bytes(token.as_bytes())
}

/// Whether `text` matches `pattern`, in which `*` stands for any text.
pub fn glob(pattern: &str, text: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else {
        return pattern == text;
    };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = text
        .strip_prefix(head)
        .and_then(|text| text.strip_suffix(tail));
    inner.is_some_and(|inner| {
        let mut pieces = middle.split('*');
        pieces
            .try_fold(inner, |left, piece| Some(left.split_once(piece)?.1))
            .is_some()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, text, matches) in [
            ("*", "", true),
            ("*/register", "b1/register", true),
            ("cap.world.*.v1", "cap.world.step.v1", true),
            ("a*b*c*d", "acbd", false),
            ("ab*ba", "aba", false),
            ("b1", "b10", false),
        ] {
            assert_eq!(glob(pattern, text), matches, "{pattern} on {text}");
        }
    }

    #[test]
    fn a_caller_has_only_the_grants_that_name_it() {
        let viewer = Principal::new("service:viewer", PrincipalKind::Service);
        let agent = Principal::new("agent:demo", PrincipalKind::Agent);
        let grants = [
            Grant::everywhere(&viewer, &[Verb::Read]),
            Grant::everywhere(&agent, &Verb::ALL),
        ];
        let device = DeviceId::literal("mhs://demo/b1/psu");
        let caller = Caller::new(viewer, &grants);
        assert!(caller.may_read(&device) && !caller.may_act(&device));
    }
}
