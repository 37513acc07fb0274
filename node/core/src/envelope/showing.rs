//! What a device's readings say of its safe values.

use std::sync::Arc;

use fabric_schemas::ResourceId;
use fabric_schemas::manifest::{Description, same_value};
use serde_json::Value;

/// A field of a resource's state.
pub type Field = (ResourceId, String);

/// The fields that a device declares a safe value for.
#[derive(Clone, Debug)]
pub struct SafeFields(Arc<[SafeField]>);

#[derive(Debug)]
struct SafeField {
    field: Field,
    safe: Value,
    /// It is meant to go back to its safe value by itself.
    drifts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Level {
    Unread,
    Safe,
    Away,
}

impl SafeFields {
    pub fn of(device: &Description) -> Self {
        let mut fields = Vec::new();
        for (resource, values) in &device.fabric.safe_values {
            fields.extend(values.iter().map(|(field, safe)| SafeField {
                field: (resource.clone(), field.clone()),
                safe: safe.clone(),
                drifts: drifts(device, resource, field),
            }));
        }
        Self(fields.into())
    }

    pub fn showing<'a>(&self, read: impl Fn(&ResourceId, &str) -> Option<&'a Value>) -> Showing {
        let mut first_away = None;
        let level = |declared: &SafeField| {
            let (resource, field) = &declared.field;
            match read(resource, field) {
                None | Some(Value::Null) => Level::Unread,
                Some(value) if same_value(value, &declared.safe) => Level::Safe,
                Some(value) => {
                    first_away.get_or_insert_with(|| value.clone());
                    Level::Away
                }
            }
        };
        Showing {
            levels: self.0.iter().map(level).collect(),
            fields: self.clone(),
            first_away,
        }
    }
}

#[derive(Debug)]
pub struct Showing {
    fields: SafeFields,
    /// One for each of `fields`.
    levels: Vec<Level>,
    first_away: Option<Value>,
}

impl Showing {
    fn at(&self, level: Level) -> impl Iterator<Item = &SafeField> {
        let levels = self.fields.0.iter().zip(&self.levels);
        levels.filter_map(move |(field, shown)| (*shown == level).then_some(field))
    }

    /// False too if the device declares no safe value, or one of them could not be read.
    pub fn is_safe(&self) -> bool {
        !self.levels.is_empty() && self.levels.iter().all(|it| *it == Level::Safe)
    }

    /// Some field is away from its safe value.
    pub fn is_on(&self) -> bool {
        self.first_away.is_some()
    }

    /// The first such field, in words.
    pub fn finding(&self) -> Option<String> {
        let (declared, value) = self.at(Level::Away).next().zip(self.first_away.as_ref())?;
        let (_, field) = &declared.field;
        Some(format!("{field} reads {value}, not {}", declared.safe))
    }

    pub fn safe(&self) -> impl Iterator<Item = &Field> {
        self.at(Level::Safe).map(|it| &it.field)
    }

    /// The fields that are away, and are not meant to go back by themselves.
    pub(super) fn steady(&self) -> impl Iterator<Item = &Field> {
        let steady = self.at(Level::Away).filter(|it| !it.drifts);
        steady.map(|it| &it.field)
    }
}

fn drifts(device: &Description, resource: &ResourceId, field: &String) -> bool {
    if (device.fabric.stays_on.get(resource)).is_some_and(|it| it.contains(field)) {
        return false;
    }
    is_measured(device, resource, field)
}

/// Whether the field changes with no command.
pub(super) fn is_measured(device: &Description, resource: &ResourceId, field: &str) -> bool {
    let resource = device.resource(resource).into_iter();
    let mut drifting = resource.flat_map(|it| &it.hash_exclusions);
    drifting.any(|pointer| pointer.trim_start_matches('/') == field)
}
