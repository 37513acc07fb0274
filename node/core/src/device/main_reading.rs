//! The one number that stands for a device in its status. It costs no read of its own.

use fabric_envelope::instrument::Sample;
use fabric_schemas::ResourceId;
use fabric_schemas::manifest::{Description, Resource};
use fabric_schemas::status::MainReading;
use fabric_schemas::time::millis;

/// None if the sample lacks the device's main field.
///
/// Of several candidates it takes the first with a good value, since a multimeter has one only for
/// the function that it is set to.
pub fn pick(description: &Description, read: &ResourceId, sample: &Sample) -> Option<MainReading> {
    let (resource, mut fields) = candidates(description)?;
    if resource.resource_id != *read {
        return None;
    }
    fields.retain(|field| sample.state.contains_key(*field));
    let good_value = |field: &str| match sample.quality.contains_key(field) {
        true => None,
        false => sample.state.get(field)?.as_f64(),
    };
    let good = fields.iter().find(|field| good_value(field).is_some());
    let field = *good.or(fields.first())?;
    Some(MainReading {
        field: field.clone(),
        value: good_value(field),
        unit: resource.unit_of(field).map(str::to_owned),
        age_ms: millis(sample.age),
    })
}

/// The metrics of the first resource that has some. A device without any gives one number of its
/// first resource: if it can, one that is measured and has a unit.
fn candidates(description: &Description) -> Option<(&Resource, Vec<&String>)> {
    for resource in &description.resources {
        let metrics = description.fabric.metrics.get(&resource.resource_id);
        let metrics = metrics.into_iter().flatten();
        let numbers: Vec<_> = metrics.filter(|it| is_number(resource, it)).collect();
        if !numbers.is_empty() {
            return Some((resource, numbers));
        }
    }
    let resource = description.resources.first()?;
    let numbers = resource
        .fields()
        .filter(|(field, _)| is_number(resource, field));
    let (field, _) = numbers.min_by_key(|(field, schema)| {
        (
            resource.unit_of(field).is_none(),
            schema["readOnly"] != true,
        )
    })?;
    Some((resource, vec![field]))
}

fn is_number(resource: &Resource, field: &str) -> bool {
    let declared = &resource.state_schema["properties"][field]["type"];
    let types = declared
        .as_array()
        .map_or(std::slice::from_ref(declared), Vec::as_slice);
    types.iter().any(|it| it == "number" || it == "integer")
}
