//! What a device's readings say of its safe values.

use std::collections::BTreeSet;

use fabric_schemas::manifest::{Description, same_value};
use fabric_schemas::{Object, ResourceId};

/// A field of a resource's state.
pub type Field = (ResourceId, String);

/// A field that could not be read is in neither set.
#[derive(Debug, Default)]
pub struct Showing {
    /// The first field that is away from its safe value, in words.
    pub finding: Option<String>,
    pub(super) safe: BTreeSet<Field>,
    /// Away, and not meant to go back by themselves.
    pub(super) steady: BTreeSet<Field>,
    declared: usize,
}

impl Showing {
    pub fn of<'a>(device: &Description, read: impl Fn(&ResourceId) -> Option<&'a Object>) -> Self {
        let mut showing = Self::default();
        for (resource, fields) in &device.fabric.safe_values {
            showing.declared += fields.len();
            for (field, safe) in fields {
                let value = read(resource).and_then(|state| state.get(field));
                let Some(value) = value.filter(|it| !it.is_null()) else {
                    continue;
                };
                let key = (resource.clone(), field.clone());
                if same_value(value, safe) {
                    showing.safe.insert(key);
                    continue;
                }
                let finding = || format!("{field} reads {value}, not {safe}");
                showing.finding.get_or_insert_with(finding);
                if !ends_by_itself(device, &key) {
                    showing.steady.insert(key);
                }
            }
        }
        showing
    }

    /// False too if the device declares no safe value, or one of them could not be read.
    pub fn is_safe(&self) -> bool {
        self.declared > 0 && self.safe.len() == self.declared
    }
}

fn ends_by_itself(device: &Description, (resource, field): &Field) -> bool {
    if (device.fabric.stays_on.get(resource)).is_some_and(|it| it.contains(field)) {
        return false;
    }
    let resource = device.resource(resource).into_iter();
    let mut drifting = resource.flat_map(|it| &it.hash_exclusions);
    drifting.any(|pointer| pointer.trim_start_matches('/') == field)
}
