//! The profiles that a facility knows, and what they make of a command or an event.

use fabric_envelope::contract::schema;
use fabric_evidence::signer::Signer;
use fabric_schemas::extension::ExtensionRef;
use fabric_schemas::manifest::Binding;
use fabric_schemas::{Code, MhsError, Object, json};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Profile, Uri};

pub const MAX_PINS: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Pin {
    pub profile: Profile,
    /// The operator names it. A key that came with the profile would prove nothing.
    pub signed_by: Signer,
}

/// One for each major version of a URI.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pins(Vec<Pin>);

impl Pin {
    fn is(&self, uri: &Uri, major: u64) -> bool {
        self.profile.uri == *uri && self.profile.version.major == major
    }
}

impl Pins {
    pub fn all(&self) -> &[Pin] {
        &self.0
    }

    /// Adds a verified profile, or moves its major version forward. False if nothing changed.
    pub fn pin(&mut self, pin: Pin) -> Result<bool, MhsError> {
        let (uri, version) = (&pin.profile.uri, &pin.profile.version);
        let refuse =
            |reason, message| Err(MhsError::new(Code::InvalidParams, message).reason(reason));
        for Pin {
            profile,
            signed_by: key,
        } in &self.0
        {
            let mut classes = pin.profile.schema.classes.keys();
            if profile.uri == *uri && *key != pin.signed_by {
                let message = format!("{uri} is pinned to the key {key}; unpin it to change keys");
                return refuse("extension_key_changed", message);
            }
            if profile.uri != *uri
                && let Some(id) = classes.find(|id| profile.schema.classes.contains_key(*id))
            {
                let message = format!("{} defines {id} already", profile.uri);
                return refuse("extension_class_taken", message);
            }
        }
        let is_full = self.0.len() >= MAX_PINS;
        match self.0.iter_mut().find(|held| held.is(uri, version.major)) {
            Some(held) if *held == pin => return Ok(false),
            Some(held) if held.profile.version.cmp_precedence(version).is_ge() => {
                let held = &held.profile.version;
                let message = format!("{uri} is pinned at {held}; a change needs a later version");
                return refuse("extension_not_newer", message);
            }
            Some(held) => *held = pin,
            None if is_full => {
                let message = format!("a facility pins at most {MAX_PINS} profiles");
                return refuse("too_many_extensions", message);
            }
            None => self.0.push(pin),
        }
        Ok(true)
    }

    pub fn unpin(&mut self, uri: &Uri, major: u64) -> Result<(), MhsError> {
        let found = self.0.iter().position(|pin| pin.is(uri, major));
        let message = || format!("version {major} of {uri} is not pinned");
        let missing = || MhsError::new(Code::InvalidParams, message()).reason("extension_unknown");
        self.0.remove(found.ok_or_else(missing)?);
        Ok(())
    }

    /// Whether the profiles that a command names, or its binding depends on, let it go on.
    pub fn admit_command(
        &self,
        uses: &[ExtensionRef],
        binding: Option<&Binding>,
        input: &Value,
    ) -> Result<(), MhsError> {
        let needed = binding.and_then(|binding| binding.guards.extension.as_ref());
        needed.map(|needed| self.resolve(needed)).transpose()?;
        let nothing = Object::new().into();
        for used in uses {
            let Some(profile) = self.resolve(used)? else {
                continue;
            };
            match (&profile.schema.data, &used.data) {
                (Some(defined), data) => conform(
                    profile,
                    "the data",
                    defined,
                    data.as_ref().unwrap_or(&nothing),
                )?,
                (None, Some(_)) => return Err(invalid(profile, "it defines no data")),
                (None, None) => {}
            }
        }
        binding.map_or(Ok(()), |binding| self.admit_class(binding, input))
    }

    /// A pinned class holds for every device that binds it, whatever the device depends on.
    fn admit_class(&self, binding: &Binding, input: &Value) -> Result<(), MhsError> {
        let id = &binding.capability_id;
        for Pin { profile, .. } in &self.0 {
            let Some(class) = profile.schema.classes.get(id) else {
                continue;
            };
            if binding.semantics.risk_class.unwrap_or_default() < class.risk_class {
                let least = class.risk_class;
                let why = format!("{id} is of risk class {least:?}, and the device declares less");
                return Err(invalid(profile, &why));
            }
            conform(profile, "the input", &class.input_schema, input)?;
        }
        Ok(())
    }

    pub fn admit_event(&self, used: &ExtensionRef, name: &str) -> Result<(), MhsError> {
        let Some(profile) = self.resolve(used)? else {
            return Ok(());
        };
        let undefined = || invalid(profile, &format!("it defines no event {name:?}"));
        let defined = profile.schema.events.get(name).ok_or_else(undefined)?;
        let nothing = Object::new().into();
        conform(
            profile,
            "the data",
            defined,
            used.data.as_ref().unwrap_or(&nothing),
        )
    }

    /// The pinned profile, or None if it is unknown and not critical. If another major version is
    /// pinned as critical, this one counts as critical too, whatever the caller says.
    fn resolve(&self, used: &ExtensionRef) -> Result<Option<&Profile>, MhsError> {
        let (uri, major) = (&used.uri, used.version.major);
        if let Some(pin) = self.0.iter().find(|pin| pin.is(uri, major)) {
            return Ok(Some(&pin.profile));
        }
        let is_critical = |pin: &Pin| pin.profile.uri == *uri && pin.profile.critical;
        if !used.critical && !self.0.iter().any(is_critical) {
            return Ok(None);
        }
        let message = format!("version {major} of the critical profile {uri} is not pinned here");
        Err(MhsError::new(Code::UnsupportedFeature, message)
            .reason("extension_unknown")
            .detail("uri", uri)
            .remedy("Ask an operator to pin it: `labfabric extensions pin`."))
    }
}

fn conform(profile: &Profile, what: &str, defined: &Value, value: &Value) -> Result<(), MhsError> {
    let validator = schema::validator(defined).map_err(|why| invalid(profile, &why))?;
    validator.validate(value).map_err(|error| {
        let place = error.instance_path().as_str();
        invalid(profile, &format!("{what}{place}: {}", error.masked()))
    })
}

fn invalid(profile: &Profile, why: &str) -> MhsError {
    let why = json::abridge(why, 300);
    let message = format!("{} {} refuses this: {why}", profile.uri, profile.version);
    let error = MhsError::new(Code::InputInvalid, message).reason("extension_invalid");
    error.detail("uri", &profile.uri)
}
