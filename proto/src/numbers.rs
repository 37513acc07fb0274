//! Pins every field's number and type. Processes of other releases, and stored raft logs, rely on them.

use std::collections::BTreeSet;

use prost::Message;
use prost_types::field_descriptor_proto::Label;
use prost_types::{DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorSet};

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
const PINNED: &str = include_str!("../numbers.txt");

/// One line for each message and enum, with those inside the messages.
fn describe(
    scope: &str,
    messages: &[DescriptorProto],
    enums: &[EnumDescriptorProto],
) -> Vec<String> {
    let mut lines = Vec::new();
    for message in messages {
        let name = format!("{scope}.{}", message.name());
        let fields: Vec<_> = message.field.iter().map(describe_field).collect();
        lines.push(format!("{name} {{{}}}", fields.join(", ")));
        lines.extend(describe(&name, &message.nested_type, &message.enum_type));
    }
    for enumeration in enums {
        let values = enumeration.value.iter();
        let values: Vec<_> = values
            .map(|it| format!("{} {}", it.number(), it.name()))
            .collect();
        lines.push(format!(
            "{scope}.{} {{{}}}",
            enumeration.name(),
            values.join(", ")
        ));
    }
    lines
}

fn describe_field(field: &FieldDescriptorProto) -> String {
    let kind = match field.type_name().rsplit_once('.') {
        Some((_, name)) => name.to_owned(),
        None => format!("{:?}", field.r#type()).to_lowercase(),
    };
    let shape = match field.label() {
        Label::Repeated => "[]",
        _ if field.proto3_optional() => "?",
        _ => "",
    };
    format!("{} {}: {kind}{shape}", field.number(), field.name())
}

#[test]
fn every_field_has_its_pinned_number_and_type() {
    let files = FileDescriptorSet::decode(DESCRIPTORS).unwrap().file;
    let defined: BTreeSet<String> = files
        .iter()
        .flat_map(|file| describe(file.package(), &file.message_type, &file.enum_type))
        .collect();
    let pinned: BTreeSet<String> = PINNED.lines().map(str::to_owned).collect();
    let gone = pinned
        .difference(&defined)
        .map(|line| format!("- {line}\n"));
    let new = defined
        .difference(&pinned)
        .map(|line| format!("+ {line}\n"));
    let changes: String = gone.chain(new).collect();
    assert!(
        changes.is_empty(),
        "the messages differ from proto/numbers.txt. Record new fields and new names there. \
         A number or a type that was released must stay.\n{changes}"
    );
}
