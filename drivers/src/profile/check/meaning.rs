//! Mistakes in the keys that say what a reading means: its validity, its conversion and its steps.

use super::spelling::coding;
use super::{Checked, KeyPath, MAX_ENTRIES, all, wire};
use crate::profile::file::{Kind, Shape};
use crate::wire::{Condition, Field, Pattern, Protocol, Term};

const MAX_TABLE_ENTRIES: usize = 256;
/// They need a query of the value's own.
pub const OF_QUERIES: [&str; 4] = ["valid", "minus", "times", "add"];

pub fn meaning(protocol: &dyn Protocol, shape: &Shape, place: &KeyPath) -> Checked {
    let field = shape.wire;
    let is_single_number = shape.kind.is_numeric();
    let has_numbers = is_single_number || shape.kind == Kind::Array;
    let misfits = [
        ("minus", has_numbers || field.minus.is_empty()),
        ("times", has_numbers || field.times.is_empty()),
        ("add", has_numbers || field.add.is_empty()),
        ("table", is_single_number || field.table.is_none()),
        ("step", is_single_number || field.step.is_none()),
        ("round", is_single_number || !field.round),
        (
            "column",
            shape.kind == Kind::Array || field.column.is_none(),
        ),
    ];
    all(misfits.map(|(key, fits)| {
        let name = shape.name;
        let message = format!("`wire.{key}` does not suit `{name}`; remove it, or change `type`");
        place.at(key).require(fits, message)
    }))?;
    place.at("column").require(
        match (field.column, field.columns) {
            (Some(column), Some(columns)) => (1..=columns).contains(&column),
            (column, columns) => column == columns,
        },
        "write how many `columns` the reply has, and which `column` this is, from 1",
    )?;
    place.at("step").require(
        field.step.is_none_or(|step| step > 0.0),
        "write a step above 0, in the declared unit",
    )?;
    place.at("round").require(
        !field.round || field.steps().is_some(),
        "there are no steps to round to that are known before the instrument is asked; \
         add `wire.step`, or `wire.decimals` with a fixed scale",
    )?;
    all([table(field, place), sources(protocol, field, place)])
}

fn table(field: &Field, place: &KeyPath) -> Checked {
    let Some(table) = &field.table else {
        return Ok(());
    };
    let place = place.at("table");
    place.require(
        (1..=MAX_TABLE_ENTRIES).contains(&table.entries().len()),
        format!("write 1 to {MAX_TABLE_ENTRIES} entries"),
    )?;
    let is_converted = field.scale.or(field.offset).or(field.step).is_some()
        || field.terms().next().is_some()
        || !field.units.is_empty();
    place.require(
        !is_converted,
        "a table holds the values themselves, in the declared unit; remove `scale`, `offset`, \
         `step`, `units`, `minus`, `times` and `add`",
    )
}

/// The conditions and terms of a field.
pub fn sources(protocol: &dyn Protocol, field: &Field, place: &KeyPath) -> Checked {
    place.require(
        field.valid.len() + field.terms().count() + field.no_value.len() <= MAX_ENTRIES,
        format!("write at most {MAX_ENTRIES} conditions, terms and entries of `no_value`"),
    )?;
    for (index, each) in field.valid.iter().enumerate() {
        condition(protocol, each, &place.at("valid").at(index))?;
    }
    for (key, terms) in [
        ("minus", &field.minus),
        ("times", &field.times),
        ("add", &field.add),
    ] {
        for (index, term) in terms.iter().enumerate() {
            let place = place.at(key).at(index);
            match term {
                Term::Constant(number) => {
                    place.require(key != "times" || *number != 0.0, "a factor cannot be 0")?;
                }
                Term::Read { source: read, .. } => source(protocol, read, true, &place)?,
            }
        }
    }
    Ok(())
}

pub fn condition(protocol: &dyn Protocol, condition: &Condition, place: &KeyPath) -> Checked {
    place.require(
        condition.has_test() || condition.source.reply.is_some(),
        "this tests nothing; add `equals`, `one_of`, `bits_clear`, `bits_set`, or a `reply` to fit",
    )?;
    place.require(
        (condition.allowed()).all(|it| it.is_number() || it.is_string() || it.is_boolean()),
        "`equals` is one number, text or boolean, and `one_of` a list of them",
    )?;
    source(protocol, &condition.source, condition.has_test(), place)
}

fn source(protocol: &dyn Protocol, source: &Field, has_value: bool, place: &KeyPath) -> Checked {
    let is_nested = |key: &str| OF_QUERIES.contains(&key) || key == "list" || key == "column";
    let is_allowed = |key: &str| wire::is_for_reading(key) && !is_nested(key);
    wire::only(source, is_allowed, "a condition or a term", place)?;
    wire::all_offered(protocol, source, place)?;
    place.at("reply").require(
        !has_value || source.reply.as_ref().is_none_or(Pattern::has_value),
        "write `{value}` where the reply has the value",
    )?;
    place
        .at("scale")
        .require(source.scale != Some(0.0), "a factor cannot be 0")?;
    coding(source, place)?;
    table(source, place)?;
    match source.query {
        Some(_) => wire::request(protocol, source, place),
        None => Ok(()),
    }
}
