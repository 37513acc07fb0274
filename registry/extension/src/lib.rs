//! Extension profiles: an organisation's own capability classes, events and data.
//!
//! A profile is schemas and nothing else. It can refuse what the facility would have let
//! through, and has no way to let through what the facility would have refused.

mod pins;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use ed25519_dalek::SigningKey;
use fabric_envelope::contract::schema;
use fabric_evidence::Signature;
use fabric_evidence::signer::Signer;
use fabric_schemas::extension::{Uri, Version};
use fabric_schemas::manifest::RiskClass;
use fabric_schemas::published::definition;
use fabric_schemas::{CapabilityId, Digest, Object, json};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::pins::{MAX_PINS, Pin, Pins};

/// Of a profile's file.
pub const FORMAT: u32 = 1;
const MAX_PROFILE_BYTES: usize = 64 * 1024;

/// An organisation's own capability classes, events and data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Extension profile")]
pub struct Profile {
    #[schemars(extend("const" = FORMAT))]
    pub format: u32,
    pub uri: Uri,
    #[schemars(with = "String", extend("$ref" = definition("extension_version")))]
    pub version: Version,
    /// Whether a command that depends on it is wrong at a facility that does not know it.
    pub critical: bool,
    /// Features that `mhs.hello` must list.
    #[serde(default)]
    pub requires: Vec<String>,
    /// Who signs, for people. Only the key proves it.
    pub approved_by: String,
    pub schema: Definitions,
    /// Signing sets this and `signature`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schema_digest: Option<Digest>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub signature: Option<Signature>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Definitions {
    /// The schema of the data that a command may carry.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Object>")]
    pub data: Option<Value>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub classes: BTreeMap<CapabilityId, Class>,
    /// The schema of each event's data.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(with = "BTreeMap<String, Object>")]
    pub events: BTreeMap<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Class {
    pub summary: String,
    /// The least that a device may declare for it.
    pub risk_class: RiskClass,
    #[schemars(with = "Object")]
    pub input_schema: Value,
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
