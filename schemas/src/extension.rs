//! Extension profiles: an organisation's own capability classes, events and data.
//!
//! A profile is schemas and nothing else. It can refuse what the facility would have let
//! through, and has no way to let through what the facility would have refused.

mod pins;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use ed25519_dalek::SigningKey;
pub use semver::Version;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::pins::{Pin, Pins};
use crate::access::holds_token;
use crate::contract::schema;
use crate::evidence::Signature;
use crate::manifest::RiskClass;
use crate::signer::Signer;
use crate::{CapabilityId, Digest, json};

/// Of a profile's file.
pub const FORMAT: u32 = 1;
const MAX_PROFILE_BYTES: usize = 64 * 1024;
const MAX_URI_BYTES: usize = 256;
/// For one command or event.
const MAX_USES: usize = 8;
const MAX_USED_BYTES: usize = 16 * 1024;

/// Names a profile. Nothing is ever fetched from it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Uri(String);

impl TryFrom<String> for Uri {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (scheme, rest) = text.split_once(':').unwrap_or_default();
        let is_uri = scheme.starts_with(|c: char| c.is_ascii_lowercase())
            && !rest.is_empty()
            && text.len() <= MAX_URI_BYTES
            && text.bytes().all(|byte| byte.is_ascii_graphic());
        is_uri.then_some(Self(text)).ok_or(format!(
            "a URI has a scheme, as in `https://lab.example/custody`, and at most {MAX_URI_BYTES} ASCII characters with no space"
        ))
    }
}

impl std::fmt::Display for Uri {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    pub format: u32,
    pub uri: Uri,
    pub version: Version,
    /// Whether a command that depends on it is wrong at a facility that does not know it.
    pub critical: bool,
    /// Of `mhs.hello`'s `features`.
    #[serde(default)]
    pub requires: Vec<String>,
    /// Who signs, for people. Only the key proves it.
    pub approved_by: String,
    pub schema: Definitions,
    /// Signing sets these two.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema_digest: Option<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signature: Option<Signature>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Definitions {
    /// Of the data that a command may carry.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data: Option<Value>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub classes: BTreeMap<CapabilityId, Class>,
    /// The schema of each event's data.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub events: BTreeMap<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Class {
    pub summary: String,
    /// The least that a device may declare for it.
    pub risk_class: RiskClass,
    pub input_schema: Value,
}

/// What a command, an event or a binding says of a profile that it depends on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Use {
    pub uri: Uri,
    pub version: Version,
    pub critical: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<Value>,
}

/// Whether a caller's uses may stand in the record.
pub fn check_uses(uses: &[Use]) -> Result<(), String> {
    if uses.len() > MAX_USES || json::canonical(&uses).len() > MAX_USED_BYTES {
        return Err(format!(
            "at most {MAX_USES} profiles, with {MAX_USED_BYTES} bytes in all"
        ));
    }
    let mut data = uses.iter().filter_map(|used| used.data.as_ref());
    if data.any(|data| json::depth(data) > json::MAX_INPUT_DEPTH) {
        let most = json::MAX_INPUT_DEPTH;
        return Err(format!("its data nests more than {most} levels deep"));
    }
    match holds_token(&json::to_value(&uses)) {
        true => Err("it holds a token, which would stand in the record".to_owned()),
        false => Ok(()),
    }
}

impl Profile {
    /// All that can be checked without a key.
    pub fn check(&self) -> Result<(), String> {
        if self.format != FORMAT {
            let found = self.format;
            return Err(format!(
                "its `format` is {found}, and this Labfabric reads format {FORMAT}"
            ));
        }
        if json::canonical(self).len() > MAX_PROFILE_BYTES {
            return Err(format!("a profile may take {MAX_PROFILE_BYTES} bytes"));
        }
        let Definitions {
            data,
            classes,
            events,
        } = &self.schema;
        let is_own = |id: &&CapabilityId| {
            id.as_str().starts_with("x-cap.") && !id.as_str().starts_with("x-cap.labfabric.")
        };
        if let Some(id) = classes.keys().find(|id| !is_own(id)) {
            return Err(format!(
                "it may not redefine {id}; name its classes `x-cap.<organisation>.<name>.v1`"
            ));
        }
        let data = data.iter().map(|schema| ("data".to_owned(), schema));
        let inputs = (classes.iter()).map(|(id, class)| (id.to_string(), &class.input_schema));
        let events = (events.iter()).map(|(name, schema)| (format!("event {name:?}"), schema));
        for (name, schema) in data.chain(inputs).chain(events) {
            schema::lint(schema)
                .and_then(|()| schema::validator(schema))
                .map_err(|why| format!("the schema of {}: {why}", json::abridge(&name, 80)))?;
        }
        Ok(())
    }

    pub fn sign(&mut self, key: &SigningKey) {
        self.schema_digest = Some(Digest::of_json(&self.schema));
        self.signature = Some(Signature::sign(key, &self.digest()));
    }

    /// Whether it is whole, and as `signer` approved it.
    pub fn verify(&self, signer: &Signer) -> Result<(), String> {
        self.check()?;
        let signature = self.signature.as_ref();
        let signature = signature.ok_or("it is not signed; see `labfabric extensions sign`")?;
        if self.schema_digest != Some(Digest::of_json(&self.schema)) {
            return Err("its schema is not the one that `schema_digest` names".to_owned());
        }
        match signature.verifies(&signer.0, &self.digest()) {
            true => Ok(()),
            false => Err(format!("{signer} did not sign it, or it has changed since")),
        }
    }

    /// Of everything but the signature.
    pub fn digest(&self) -> Digest {
        Digest::of_json(&Self {
            signature: None,
            ..self.clone()
        })
    }
}
