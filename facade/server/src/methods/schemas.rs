//! The schemas that the endpoint validates against (PROTO-022, CORE-185).

use fabric_schemas::catalogue::Class;
use fabric_schemas::manifest::{Binding, Description};
use fabric_schemas::{CapabilityId, Digest, MhsError, catalogue, json, published};
use serde_json::Value;

use super::{Answer, Call, Serve};
use fabric_access::rights::is_binding;
use fabric_facade::invalid_param;
use fabric_facade::methods::{GetSchema, SchemaDocument};

/// Where the specification's own `$id`s live. Ours answer to those too.
const SPECIFICATION_BASE: &str = "https://openmhs.invalid/schema/0.9/";
pub const MEDIA_TYPE: &str = "application/schema+json";

impl Serve for GetSchema {
    async fn serve(self, call: &Call<'_>) -> Answer<Self> {
        let schema = document(call, &self)?;
        let found = SchemaDocument {
            digest: Digest::of_json(&schema),
            schema,
            reference: self.reference,
            media_type: MEDIA_TYPE.to_owned(),
        };
        Ok(found.into())
    }
}

/// The document that the call's `ref` addresses.
pub fn document(call: &Call<'_>, params: &GetSchema) -> Result<Value, MhsError> {
    let found = match params.reference.parse() {
        Ok(capability) => class(call, &capability, params)?,
        Err(_) => shipped(&params.reference).cloned(),
    };
    found.ok_or_else(|| {
        let names = published::names().collect::<Vec<_>>().join(", ");
        let cause = format!("name a capability that a device binds, or one of {names}");
        invalid_param("ref", &cause).detail("ref", json::abridge(&params.reference, 256))
    })
}

fn shipped(reference: &str) -> Option<&'static Value> {
    let file = reference
        .strip_prefix(SPECIFICATION_BASE)
        .unwrap_or(reference);
    published::schema(file.strip_suffix(".schema.json").unwrap_or(file)).or_else(|| {
        let mut schemas = published::names().filter_map(published::schema);
        schemas.find(|schema| schema["$id"] == reference)
    })
}

/// The class document: as the catalogue has it, or with one binding's effective schemas.
fn class(
    call: &Call<'_>,
    id: &CapabilityId,
    params: &GetSchema,
) -> Result<Option<Value>, MhsError> {
    let named = params.device_id.as_ref();
    let resource = params.resource.as_ref();
    let devices = match named {
        Some(device) => vec![call.readable_device(device)?],
        None => call.readable_devices(),
    };
    let descriptions = devices.iter().map(|device| &device.description);
    let mut bindings = descriptions
        .flat_map(|device| std::iter::repeat(device).zip(&device.capabilities))
        .filter(|(_, binding)| is_binding(binding, id, resource));
    let Some(first) = bindings.next() else {
        return Ok(None);
    };
    if named.is_none()
        && resource.is_none()
        && let Some(class) = catalogue::class(id)
    {
        return Ok(Some(json::to_value(class)));
    }
    let document = effective(first);
    if bindings.any(|other| effective(other) != document) {
        let cause =
            format!("{id} has several bindings that differ: name `device_id` and `resource`");
        return Err(invalid_param("resource", &cause).reason("resource_required"));
    }
    Ok(Some(document))
}

fn effective((device, binding): (&Description, &Binding)) -> Value {
    let mut document = match catalogue::class(&binding.capability_id) {
        Some(class) => json::to_value(class),
        None => json::to_value(&Class::of_extension(device, binding)),
    };
    for (name, schema) in [
        ("input_schema", &binding.input_schema),
        ("output_schema", &binding.output_schema),
    ] {
        if let Some(schema) = schema {
            document[name] = schema.clone();
        }
    }
    document
}
