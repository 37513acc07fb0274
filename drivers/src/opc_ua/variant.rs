//! OPC UA's typed values, to and from JSON.

use opcua::types::Variant;
use serde_json::Value;

use crate::wire::{Format, Outgoing, plain};

/// A command's values, each in the type that the profile gives it.
pub fn arguments(order: &Outgoing) -> Result<Vec<Variant>, String> {
    let typed = order.arguments().iter().zip(&order.message.formats);
    typed
        .map(|(value, format)| from_json(value, *format))
        .collect()
}

fn from_json(value: &Value, format: Format) -> Result<Variant, String> {
    let number = || format.hold(value);
    Ok(match format {
        Format::String => plain(value).into_owned().into(),
        Format::Boolean => (number()? == 1.0).into(),
        Format::Int8 => (number()? as i8).into(),
        Format::Uint8 => (number()? as u8).into(),
        Format::Int16 | Format::Hex16 => (number()? as i16).into(),
        Format::Uint16 => (number()? as u16).into(),
        Format::Int32 => (number()? as i32).into(),
        Format::Uint32 => (number()? as u32).into(),
        Format::Int64 => (number()? as i64).into(),
        Format::Float32 => (number()? as f32).into(),
        Format::Float64 => number()?.into(),
    })
}

/// Null for a number that is not finite, and for a type that no profile can use.
pub fn to_json(variant: &Variant) -> Value {
    match variant {
        Variant::Boolean(it) => (*it).into(),
        Variant::SByte(it) => (*it).into(),
        Variant::Byte(it) => (*it).into(),
        Variant::Int16(it) => (*it).into(),
        Variant::UInt16(it) => (*it).into(),
        Variant::Int32(it) => (*it).into(),
        Variant::UInt32(it) => (*it).into(),
        Variant::Int64(it) => (*it).into(),
        Variant::UInt64(it) => (*it).into(),
        // Through its digits, so that 0.1 stays 0.1.
        Variant::Float(it) => it.to_string().parse().unwrap_or_default(),
        Variant::Double(it) => (*it).into(),
        Variant::String(it) => it.as_ref().into(),
        Variant::LocalizedText(it) => it.text.as_ref().into(),
        Variant::Array(array) => array.values.iter().map(to_json).collect(),
        _ => Value::Null,
    }
}
