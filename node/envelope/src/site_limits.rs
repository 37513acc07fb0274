//! The operator's overlay (`site-limits.json`). It narrows a device's limits and never widens one.

use std::collections::BTreeMap;
use std::fmt;

use fabric_schemas::manifest::{LimitRule, LimitSource};
use fabric_schemas::published::definition;
use fabric_schemas::{CapabilityId, DeviceId, Name, SPEC_VERSION, Timestamp, json};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

/// A lab's own limits on its devices. They can only tighten what a device declares, which its
/// bench checks as it starts.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Site limits")]
pub struct SiteLimits {
    #[serde(rename = "$schema")]
    pub schema: Option<String>,
    #[serde(default, deserialize_with = "readable_version")]
    #[schemars(extend("$ref" = definition("spec_version")))]
    pub openmhs: Option<String>,
    #[schemars(length(max = 200))]
    pub site: Option<String>,
    pub issued_by: Option<Issuer>,
    pub issued_at: Option<Timestamp>,
    #[schemars(length(max = 4000))]
    pub notes: Option<String>,
    #[serde(deserialize_with = "by_device")]
    #[schemars(schema_with = "by_device_schema")]
    devices: Vec<(String, Overlay)>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Issuer {
    #[schemars(length(min = 1, max = 200))]
    pub id: String,
    #[schemars(length(max = 200))]
    pub contact: Option<String>,
}

impl SiteLimits {
    /// Every rule for this device, whether it is listed under the device's id or its name.
    pub fn overlay(&self, device: &DeviceId) -> Overlay {
        let listed = self.devices.iter().filter(|(key, _)| names(key, device));
        let rules = listed.flat_map(|(_, overlay)| overlay.rules.clone());
        Overlay {
            rules: rules.collect(),
        }
    }

    /// The keys of `devices`. One that [`names`] no device limits nothing, and is a mistake.
    pub fn devices(&self) -> impl Iterator<Item = &str> {
        self.devices.iter().map(|(key, _)| key.as_str())
    }
}

/// Whether a key of `devices`, which is an id or a bare name, means this device.
pub fn names(key: &str, device: &DeviceId) -> bool {
    *device == key || device.path().rsplit('/').next() == Some(key)
}

/// One device's site limits.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Overlay {
    pub(crate) rules: Vec<SiteRule>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub(crate) struct SiteRule {
    pub capability_id: CapabilityId,
    pub path: String,
    pub rule: LimitRule,
}

impl<'de> Deserialize<'de> for Overlay {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(OverlayVisitor)
    }
}

struct OverlayVisitor;

impl<'de> Visitor<'de> for OverlayVisitor {
    type Value = Overlay;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("limits by writable field or by capability id")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Overlay, A::Error> {
        let mut rules = Vec::new();
        while let Some(key) = map.next_key::<String>()? {
            let (capability_id, by_path) = if key.starts_with("cap.") || key.starts_with("x-cap.") {
                (key.parse().map_err(de::Error::custom)?, map.next_value()?)
            } else {
                let configure = CapabilityId::literal(CapabilityId::CONFIGURE);
                (configure, BTreeMap::from([(key, map.next_value()?)]))
            };
            for (path, OperatorRule(rule)) in by_path {
                rules.push(SiteRule {
                    capability_id: capability_id.clone(),
                    path,
                    rule,
                });
            }
        }
        if rules.is_empty() {
            return Err(de::Error::custom(
                "this device has no limits; give it one or remove it",
            ));
        }
        Ok(Overlay { rules })
    }
}

#[derive(Deserialize)]
#[serde(try_from = "LimitRule")]
struct OperatorRule(LimitRule);

impl TryFrom<LimitRule> for OperatorRule {
    type Error = &'static str;

    fn try_from(mut rule: LimitRule) -> Result<Self, Self::Error> {
        if rule.min.is_none() && rule.max.is_none() && rule.allowed.is_none() {
            return Err("this rule limits nothing; give it `min`, `max` or `allowed`");
        }
        if *rule.source.get_or_insert(LimitSource::Operator) != LimitSource::Operator {
            return Err("the `source` of a site limit is \"operator\"; say so or leave it out");
        }
        Ok(Self(rule))
    }
}

// A list, not a map: if a device is listed twice, both entries hold.
fn by_device<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<(String, Overlay)>, D::Error> {
    struct Devices;

    impl<'de> Visitor<'de> for Devices {
        type Value = Vec<(String, Overlay)>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("limits by device name or id")
        }

        fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
            let mut devices = Vec::new();
            while let Some(key) = map.next_key::<String>()? {
                if key.parse::<Name>().is_err() && key.parse::<DeviceId>().is_err() {
                    return Err(de::Error::custom(format!(
                        "{:?} names no device; write a name (psu) or an id (mhs://demo/b1/psu)",
                        json::abridge(&key, 80)
                    )));
                }
                devices.push((key, map.next_value()?));
            }
            Ok(devices)
        }
    }

    from.deserialize_map(Devices)
}

/// The shape that [`by_device`] and [`OverlayVisitor`] read.
fn by_device_schema(generator: &mut SchemaGenerator) -> Schema {
    let shared = |name| json_schema!({"$ref": definition(name)});
    let rule = json_schema!({
        "$ref": definition("rule"),
        "properties": {"source": {"const": "operator"}},
        "anyOf": [{"required": ["min"]}, {"required": ["max"]}, {"required": ["allowed"]}],
    });
    let by_input = json_schema!({
        "type": "object",
        "minProperties": 1,
        "propertyNames": shared("path"),
        "additionalProperties": rule,
    });
    let field = json_schema!({"$ref": definition("path"), "not": {"pattern": r"^cap\."}});
    let overlay = json_schema!({
        "description": "Under a capability id, rules for its inputs. \
                        Under any other key, the rule for that writable field.",
        "type": "object",
        "minProperties": 1,
        "propertyNames": {"anyOf": [shared("capability_id"), field]},
        "patternProperties": {(CapabilityId::PATTERN): by_input},
        "additionalProperties": rule,
    });
    // The specification's names may also have dots.
    let name = json_schema!({"pattern": "^[a-z0-9][a-z0-9_.-]{0,63}$"});
    json_schema!({
        "type": "object",
        "minProperties": 1,
        "propertyNames": {"anyOf": [generator.subschema_for::<DeviceId>(), name]},
        "additionalProperties": overlay,
    })
}

fn readable_version<'de, D: Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    let parts = |version: &str| {
        let (major, minor) = version.split_once('.')?;
        Some((major.parse::<u32>().ok()?, minor.parse::<u32>().ok()?))
    };
    let version = String::deserialize(from)?;
    if parts(&version).is_none() || parts(&version) > parts(SPEC_VERSION) {
        return Err(de::Error::custom(format!(
            "these site limits are for OpenMHS {:?}; this program reads up to \"{SPEC_VERSION}\"",
            json::abridge(&version, 20)
        )));
    }
    Ok(Some(version))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_gets_the_rules_under_its_id_and_under_its_name() {
        let text = r#"{"openmhs": "0.9", "devices": {
            "psu": {"voltage": {"max": 5}},
            "mhs://demo/b1/psu": {"cap.device.configure.v1": {"voltage": {"min": 1}}},
            "pump": {"cap.actuation.pump.v1": {"volume": {"max": 10}}}}}"#;
        let limits: SiteLimits = serde_json::from_str(text).unwrap();
        let count = |id| limits.overlay(&DeviceId::literal(id)).rules.len();
        assert_eq!(count("mhs://demo/b1/psu"), 2);
        assert_eq!(count("mhs://demo/b2/psu"), 1);
        assert_eq!(count("mhs://demo/psu/laser"), 0);
    }

    #[test]
    fn a_mistake_is_named() {
        for (devices, complaint) in [
            (r#"{"psu": {"voltage": {"maxx": 5}}}"#, "maxx"),
            (r#"{"psu": {"voltage": {"unit": "V"}}}"#, "limits nothing"),
            (
                r#"{"psu": {"v": {"max": 5, "source": "vendor_doc"}}}"#,
                "operator",
            ),
            (r#"{"psu": {"cap.pump": {}}}"#, "a capability id"),
            (r#"{"psu": {}}"#, "has no limits"),
            (r#"{"b1/psu": {"voltage": {"max": 5}}}"#, "names no device"),
            (r#"{}, "openmhs": "0.10""#, "OpenMHS \"0.10\""),
        ] {
            let text = format!(r#"{{"devices": {devices}}}"#);
            let error = serde_json::from_str::<SiteLimits>(&text).unwrap_err();
            assert!(error.to_string().contains(complaint), "{error}");
        }
    }
}
