//! Mistakes in an action.

use fabric_schemas::catalogue;
use fabric_schemas::manifest::{Limit, Verb};
use fabric_schemas::{CapabilityId, json};
use fabric_source::Mistake;
use serde_json::Value;

use super::{Checked, KeyPath, all, limited, meaning, shape, value, wire};
use crate::profile::driver::SAMPLED_AT;
use crate::profile::file::{Action, Failing, File, Input, Kind, Output, Resource, Shape};

pub fn check(file: &File, resource: &Resource, action: &Action, place: &KeyPath) -> Checked {
    let inputs: Vec<_> = action.inputs.iter().map(|i| i.name.as_str()).collect();
    let is_confirmed = action.wire.ack.is_some()
        || action.wire.send.is_empty()
        || !action.inputs.is_empty() && action.inputs.iter().all(|i| i.readback.is_some());
    all([
        wire::commands(file.protocol(), &action.wire, &inputs, &place.at("wire")),
        wire::heard(file, is_confirmed, "`readback` on each input", place),
        place.each(
            "input",
            &action.inputs,
            |i| &i.name,
            |entry, place| input(file, action, entry, place),
        ),
        place.each(
            "output",
            &action.outputs,
            |o| &o.name,
            |entry, place| output(file, action, entry, place),
        ),
        class(resource, action, place),
        check_ending(file, resource, action, place),
    ])
}

fn input(file: &File, action: &Action, input: &Input, place: &KeyPath) -> Checked {
    let (own, name) = (input.shape(), &input.name);
    shape(&own, place)?;
    (place.at("type")).require(input.kind != Kind::Array, "an input is a single value")?;
    wire::input(file.protocol(), &own, &action.wire.send, &place.at("wire"))?;
    limited(&own, input.limit.is_some(), place)?;
    let is_sent = (action.wire.send.iter()).any(|t| t.placeholders().any(|used| used == name));
    let is_fixed = matches!(&input.limit, Some(Limit::Rule(rule))
        if rule.allowed.as_ref().is_some_and(|allowed| allowed.len() == 1));
    place.require(
        is_sent || is_fixed,
        format!(
            "the instrument would never hear of `{name}`; put `{{{name}}}` in `wire.send`, \
             or allow one value only, with `limit = {{ allowed = […] }}`"
        ),
    )?;
    place.at("budget").require(
        (input.budget.as_ref()).is_none_or(|budget| budget.per.is_some()),
        "a budget needs `per`: session, rolling_1h, rolling_24h or rolling_7d",
    )
}

fn output(file: &File, action: &Action, output: &Output, place: &KeyPath) -> Checked {
    let own = output.shape();
    shape(&own, place)?;
    expectation(action, output, &place.at("expect"))?;
    match (&output.input, &output.value, &output.wire.query) {
        (None, None, _) if output.wire.query.is_some() || output.is_replied() => {
            place.require(
                !output.is_replied() || !action.wire.send.is_empty(),
                "this action sends nothing that could be replied to; add `wire.query`",
            )?;
            return wire::output(file.protocol(), &own, &place.at("wire"));
        }
        (None, Some(constant), None) => value(&own, constant, &place.at("value"))?,
        (Some(name), None, None) => {
            let place = place.at("input");
            let input = named_input(action, name, &place)?;
            place.require(
                (input.kind, &input.unit) == (output.kind, &output.unit),
                format!("give this output the `type` and `unit` of the input `{name}`"),
            )?;
        }
        _ => {
            return Err(place.mistake(
                "an output needs one of `wire.query`, `input` and `value`; \
                 or `wire.reply` or `wire.pointer` alone, to be read from the action's reply",
            ));
        }
    }
    wire::unused(
        &output.wire,
        "an output that is not read",
        &place.at("wire"),
    )
}

fn expectation(action: &Action, output: &Output, place: &KeyPath) -> Checked {
    let Some(expect) = &output.expect else {
        return Ok(());
    };
    let input = named_input(action, &expect.input, place)?;
    place.require(
        output.input.is_none() && output.value.is_none(),
        "`expect` checks what the instrument reports, and this output is not read; remove it",
    )?;
    place.require(
        input.kind.is_numeric() && output.kind.is_numeric() && input.unit == output.unit,
        "`expect` needs a numeric output in the unit of a numeric input",
    )?;
    let mut tolerances = expect.tolerance.iter().chain(&expect.tolerance_percent);
    place.require(
        tolerances.all(|it| it.is_finite() && *it >= 0.0),
        "write a tolerance of 0 or more",
    )
}

fn named_input<'a>(action: &'a Action, name: &str, place: &KeyPath) -> Result<&'a Input, Mistake> {
    let known = action.inputs.iter().map(|input| input.name.as_str());
    (action.input(name)).ok_or_else(|| place.unknown(name, "an input of this action", known))
}

fn class(resource: &Resource, action: &Action, place: &KeyPath) -> Checked {
    let (id, sends) = (&action.capability, !action.wire.send.is_empty());
    let Some(class) = catalogue::class(id) else {
        if id.as_str().starts_with("cap.") {
            let suitable = catalogue::classes()
                .iter()
                .filter(|c| c.binds_to(&resource.kind));
            let known = suitable.map(|class| class.id.as_str());
            return Err((place.at("capability")).unknown(id.as_str(), "in the catalogue", known));
        }
        place.at("capability").require(
            !id.matches("x-cap.mhs-test.*") && !id.matches("x-cap.labfabric.*"),
            "this name is reserved; write `x-cap.<your lab>.<action>.v1`",
        )?;
        let ending = action.follow_ms.map_or("until", |_| "follow_ms");
        place.at(ending).require(
            !action.has_an_end() || action.max_duration_ms.is_some(),
            "add `max_duration_ms`, so that the action cannot run for ever",
        )?;
        let reads = action.outputs.iter().any(|o| o.wire.query.is_some());
        return place.require(sends || reads, "add `wire.send`, the action's commands");
    };
    place.at("capability").require(
        *id != CapabilityId::CONFIGURE,
        "this class is made from the properties that have `wire.set`; remove the action",
    )?;
    let (kind, kinds) = (&resource.kind, class.resource_kinds.join(", "));
    place.at("capability").require(
        class.binds_to(kind),
        format!("{id} does not suit a resource of kind {kind}; write one of: {kinds}"),
    )?;
    // Reads and stops are let through while a stop is latched.
    if class.verb == Verb::Read || action.is_stop() {
        let does = if action.is_stop() {
            "sends what `[stop]` says"
        } else {
            "may only query"
        };
        let message = format!("{id} {does}; remove `wire.send`");
        place.at("wire").require(!sends, message)?;
    } else {
        place.require(sends, "add `wire.send`, the action's commands")?;
    }
    let inputs: Vec<_> = action.inputs.iter().map(Input::shape).collect();
    let outputs: Vec<_> = action.outputs.iter().map(Output::shape).collect();
    fields(&class.input_schema, "input", &inputs, place)?;
    fields(&class.output_schema, "output", &outputs, place)
}

/// The declared inputs or outputs must be the class's, in its types and units.
fn fields(schema: &Value, key: &str, declared: &[Shape], action: &KeyPath) -> Checked {
    let known = || schema["properties"].as_object().into_iter().flatten();
    for (index, shape) in declared.iter().enumerate() {
        let (name, place) = (shape.name, action.at(key).at(index));
        let Some(field) = schema["properties"].get(name) else {
            let (what, names) = (
                format!("an {key} of this class"),
                known().map(|(n, _)| &**n),
            );
            return Err(place.at("name").unknown(name, &what, names));
        };
        let kind = &field["type"];
        place.at("type").require(
            *kind == json::to_value(&shape.kind),
            format!("in this class `{name}` has `type = {kind}`"),
        )?;
        let of_items = field["items"][catalogue::UNIT].as_str();
        if let Some(unit) = field[catalogue::UNIT].as_str().or(of_items) {
            place.at("unit").require(
                shape.unit == Some(unit),
                format!(
                    "in this class `{name}` has `unit = \"{unit}\"`; \
                     `wire.scale` converts it to the instrument's"
                ),
            )?;
        }
    }
    let required = schema["required"].as_array().into_iter().flatten();
    for name in required.filter_map(Value::as_str) {
        action.require(
            name == SAMPLED_AT || declared.iter().any(|shape| shape.name == name),
            format!("this class needs the {key} `{name}`; add a `[[resource.action.{key}]]`"),
        )?;
    }
    Ok(())
}

fn check_ending(file: &File, resource: &Resource, action: &Action, place: &KeyPath) -> Checked {
    if let Some(every_ms) = action.follow_ms {
        let place = place.at("follow_ms");
        let can_follow = file.adapter.is_some() && !action.wire.send.is_empty();
        let message = "only a command in the `wire.send` of an `[adapter]` can be followed";
        place.require(can_follow, message)?;
        let message = "an action ends in one way; remove `until` or `follow_ms`";
        place.require(action.until.is_none(), message)?;
        let message = "write 10 to 60000 milliseconds";
        place.require((10..=60_000).contains(&every_ms), message)?;
    }
    if let Some(until) = &action.until {
        let place = place.at("until");
        let message = "only an action with `wire.send` has an end to wait for; remove `until`";
        place.require(!action.wire.send.is_empty(), message)?;
        let Some(property) = resource.property(&until.property) else {
            let known = resource.properties.iter().map(|p| p.name.as_str());
            return Err(place.unknown(&until.property, "a property of this resource", known));
        };
        let message = "write the value that the property has at the end, or a list of them";
        (place.at("equals")).require(!until.equals.is_empty(), message)?;
        for end in &until.equals {
            value(&property.shape(), end, &place.at("equals"))?;
        }
        for (index, failing) in until.fails.iter().enumerate() {
            let place = place.at("fails").at(index);
            match failing {
                Failing::Value(failed) => value(&property.shape(), failed, &place)?,
                Failing::Condition(it) => meaning::condition(file.protocol(), it, &place)?,
            }
        }
        let message = "write 10 to 60000 milliseconds";
        (place.at("every_ms")).require((10..=60_000).contains(&until.every_ms), message)?;
    }
    let Some(progress) = &action.progress else {
        return Ok(());
    };
    let place = place.at("progress");
    let whole = named_input(action, &progress.of_input, &place)?;
    let done = action.output(&progress.output);
    place.require(
        action.until.is_some()
            && whole.kind.is_numeric()
            && done.is_some_and(|o| o.kind.is_numeric() && o.wire.query.is_some())
            && done.is_some_and(|o| o.unit == whole.unit),
        "`progress` needs `until`, and an output with `wire.query` in the unit of a numeric input",
    )
}
