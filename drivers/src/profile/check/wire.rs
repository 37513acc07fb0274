//! Mistakes under the `wire` keys. Each protocol checks the rules that are its alone.

use super::meaning::{self, meaning};
use super::spelling::{self, spelling};
use super::{Checked, KeyPath, MAX_ENTRIES, all};
use crate::profile::file::{File, Kind, Shape};
use crate::wire::{Commands, Field, MAX_SLOW_REPLY_MS, Message, Protocol, SERIAL, VALUE};

/// The keys that not every protocol has.
const PARTICULAR: [&str; 8] = [
    "reply",
    "pointer",
    "ack",
    "as",
    "block",
    "before",
    "binary",
    "accept_uncertain",
];
const READING: &[&str] = &[
    "query",
    "reply",
    "pointer",
    "as",
    "words",
    "scale",
    "offset",
    "units",
    "list",
    "bits",
    "before",
    "timeout_ms",
    "no_value",
    "valid",
    "accept_uncertain",
    "minus",
    "times",
    "add",
    "table",
    "column",
];

pub fn is_for_reading(key: &str) -> bool {
    READING.contains(&key) || spelling::BOTH_WAYS.contains(&key)
}

pub fn protocol(file: &File, root: &KeyPath) -> Checked {
    let mut tables = file.protocols();
    let (Some(protocol), None) = (tables.next(), tables.next()) else {
        let second = file.protocols().nth(1).map_or("resource", |it| it.name());
        return Err(root.at(second).mistake(
            "a profile has one of the tables [text], [modbus], [mqtt], [http], [opcua] and [adapter]",
        ));
    };
    let place = root.at(protocol.name());
    protocol.check().map_err(|(keys, why)| {
        (keys.iter().fold(place.clone(), |place, key| place.at(key))).mistake(why)
    })?;
    let Some(identity) = protocol.identity() else {
        return Ok(());
    };
    let place = place.at("identity");
    query(protocol, &identity.field(), &place)?;
    place.require(
        identity.equals.is_some() != identity.contains.as_ref().is_some_and(|it| !it.is_empty()),
        "write what the right instrument's answer `equals`, or else what it `contains`",
    )
}

/// No command of the profile may come back to it as a reading or an acknowledgement.
pub fn loops(file: &File, root: &KeyPath) -> Checked {
    let (protocol, queries) = (file.protocol(), file.queries());
    let check = |message: &Message, place: KeyPath| {
        (protocol.check_loop(message, &queries)).map_err(|why| place.mistake(why))
    };
    let check_all = |commands: &Commands, owner: KeyPath| {
        let mut sent = commands.send.iter().enumerate();
        sent.try_for_each(|(index, message)| check(message, owner.at("wire").at("send").at(index)))
    };
    if let Some((key, message)) = protocol.own_message() {
        check(message, root.at(protocol.name()).at(key))?;
    }
    for (index, resource) in file.resources.iter().enumerate() {
        let place = root.at("resource").at(index);
        for (index, property) in resource.properties.iter().enumerate() {
            if let Some(set) = &property.wire.set {
                check(set, place.at("property").at(index).at("wire").at("set"))?;
            }
        }
        for (index, action) in resource.actions.iter().enumerate() {
            check_all(&action.wire, place.at("action").at(index))?;
        }
    }
    if let Some(hook) = file.simulation.as_ref().and_then(|it| it.wire.as_ref()) {
        check_all(hook, root.at("simulation"))?;
    }
    (file.stop.iter()).try_for_each(|stop| check_all(&stop.wire, root.at("stop")))
}

/// Where only a broker says that it has a command, the instrument itself must confirm it.
pub fn heard(file: &File, is_confirmed: bool, otherwise: &str, place: &KeyPath) -> Checked {
    let message = format!(
        "nothing would show that the instrument got this, and not only its broker; \
         add {otherwise}, or `wire.ack` and the topic in `acks`"
    );
    place.require(
        is_confirmed || file.protocol().hears_the_instrument(),
        message,
    )
}

fn message(protocol: &dyn Protocol, message: &Message, known: &[&str], place: &KeyPath) -> Checked {
    let mut names = message.placeholders();
    if let Some(name) = names.find(|name| *name != SERIAL && !known.contains(name)) {
        return Err(place.unknown(name, "a placeholder here", known.iter().copied()));
    }
    place.require(
        protocol.name() == "text" || message.ack.is_none() && message.wait_ms.is_none(),
        "only a command of `[text]` has its own `ack` and `wait_ms`; remove them",
    )?;
    protocol
        .check_message(message)
        .map_err(|why| place.mistake(why))?;
    // A command with no placeholders is built here, so that a mistake in it shows now and not
    // during a stop.
    let order = message.constant().ok();
    (order.map_or(Ok(()), |order| protocol.check_order(&order))).map_err(|why| place.mistake(why))
}

pub fn commands(
    protocol: &dyn Protocol,
    commands: &Commands,
    known: &[&str],
    place: &KeyPath,
) -> Checked {
    offered(protocol, "ack", commands.ack.is_some(), place)?;
    place.at("timeout_ms").require(
        protocol.name() == "text" || commands.timeout_ms.is_none(),
        "only commands of `[text]` have their own `wire.timeout_ms`; remove it",
    )?;
    timeout(commands.timeout_ms, place)?;
    let place = place.at("send");
    let too_many = format!("write at most {MAX_ENTRIES} commands");
    place.require(commands.send.len() <= MAX_ENTRIES, too_many)?;
    (commands.send.iter().enumerate())
        .try_for_each(|(index, each)| message(protocol, each, known, &place.at(index)))
}

fn timeout(timeout_ms: Option<u32>, place: &KeyPath) -> Checked {
    place.at("timeout_ms").require(
        timeout_ms.is_none_or(|ms| (1..=MAX_SLOW_REPLY_MS).contains(&ms)),
        format!("write 1 to {MAX_SLOW_REPLY_MS} milliseconds"),
    )
}

fn given(field: &Field) -> impl Iterator<Item = &'static str> {
    let keys = [
        ("query", field.query.is_some()),
        ("reply", field.reply.is_some()),
        ("pointer", field.pointer.is_some()),
        ("set", field.set.is_some()),
        ("ack", field.ack.is_some()),
        ("as", field.format.is_some()),
        ("words", !field.words.is_empty()),
        ("decimals", field.decimals.is_some()),
        ("scale", field.scale.is_some()),
        ("offset", field.offset.is_some()),
        ("also_allow", !field.also_allow.is_empty()),
        ("set_words", !field.set_words.is_empty()),
        ("units", !field.units.is_empty()),
        ("list", field.list.is_some()),
        ("bits", field.bits.is_some()),
        ("digits", field.digits.is_some()),
        ("width", field.width.is_some()),
        ("pad", field.pad.is_some()),
        ("plus", field.plus),
        ("exponent", field.exponent),
        ("decimal_comma", field.decimal_comma),
        ("hex", field.hex),
        ("binary", field.binary.is_some()),
        ("byte_order", field.byte_order.is_some()),
        ("before", !field.before.is_empty()),
        ("timeout_ms", field.timeout_ms.is_some()),
        ("block", field.block.is_some()),
        ("no_value", !field.no_value.is_empty()),
        ("valid", !field.valid.is_empty()),
        ("accept_uncertain", field.accept_uncertain),
        ("minus", !field.minus.is_empty()),
        ("times", !field.times.is_empty()),
        ("add", !field.add.is_empty()),
        ("table", field.table.is_some()),
        ("step", field.step.is_some()),
        ("round", field.round),
        ("column", field.column.or(field.columns).is_some()),
    ];
    keys.into_iter()
        .filter_map(|(key, is_given)| is_given.then_some(key))
}

fn offered(protocol: &dyn Protocol, key: &str, is_given: bool, place: &KeyPath) -> Checked {
    let message = format!(
        "`wire.{key}` has no meaning with this `[{}]`; remove it",
        protocol.name()
    );
    // A protocol that has no reply patterns moves numbers, and not their spellings.
    let needed = if key == "list" || spelling::SHAPES.contains(&key) {
        "reply"
    } else {
        key
    };
    let is_offered = !PARTICULAR.contains(&needed) || protocol.keys().contains(&needed);
    place.at(key).require(!is_given || is_offered, message)
}

pub fn all_offered(protocol: &dyn Protocol, field: &Field, place: &KeyPath) -> Checked {
    given(field).try_for_each(|key| offered(protocol, key, true, place))?;
    protocol
        .check_field(field)
        .map_err(|why| place.mistake(why))
}

/// Refuses a key that would silently do nothing on `what`.
pub fn only(field: &Field, allowed: impl Fn(&str) -> bool, what: &str, place: &KeyPath) -> Checked {
    given(field).try_for_each(|key| {
        let message = format!("`wire.{key}` has no meaning on {what}; remove it");
        place.at(key).require(allowed(key), message)
    })
}

pub fn unused(field: &Field, what: &str, place: &KeyPath) -> Checked {
    only(field, |_| false, what, place)
}

pub fn property(protocol: &dyn Protocol, shape: &Shape, place: &KeyPath) -> Checked {
    let field = shape.wire;
    match &field.set {
        Some(set) => {
            only(field, |key| key != "block", "a property", place)?;
            message(protocol, set, &[VALUE], &place.at("set"))?;
            let has_value = set.placeholders().any(|name| name == VALUE);
            (place.at("set")).require(has_value, "write `{value}` where the value goes")?;
            let sets_all_bits = field.query.as_ref() == Some(&set.to.written);
            place.at("bits").require(
                field.bits.is_none() || !sets_all_bits || !field.set_words.is_empty(),
                "a write would set other bits than these; remove `wire.set`, or give the whole \
                 number for each value in `wire.set_words`",
            )?;
            no_free_text_in_target(protocol, shape, VALUE, set, &place.at("set"))?;
        }
        None => only(field, is_for_reading, "a value that is only read", place)?,
    }
    query(protocol, field, place)?;
    all([spelling(shape, place), meaning(protocol, shape, place)])
}

pub fn output(protocol: &dyn Protocol, shape: &Shape, place: &KeyPath) -> Checked {
    let field = shape.wire;
    if let Some(media_type) = &field.block {
        only(
            field,
            |key| ["query", "block", "before", "timeout_ms"].contains(&key),
            "a block",
            place,
        )?;
        place.at("block").require(
            shape.kind == Kind::String && media_type.split_once('/').is_some(),
            "write a media type, such as \"application/octet-stream\", and `type = \"string\"`: \
             the output is the digest of the block's artifact",
        )?;
    } else {
        only(field, is_for_reading, "a value that is only read", place)?;
    }
    match field.query {
        Some(_) => query(protocol, field, place)?,
        None => {
            let what = "an output with no `wire.query`";
            only(
                field,
                |key| !meaning::OF_QUERIES.contains(&key),
                what,
                place,
            )?;
            place.require(shape.kind != Kind::Array, "an array needs `wire.query`")?;
            reply(protocol, field, place)?;
        }
    }
    all([spelling(shape, place), meaning(protocol, shape, place)])
}

pub fn input(protocol: &dyn Protocol, shape: &Shape, sent: &[Message], place: &KeyPath) -> Checked {
    let allowed = [
        "words",
        "decimals",
        "digits",
        "scale",
        "offset",
        "also_allow",
        "table",
        "step",
        "round",
        "no_value",
        "minus",
        "times",
        "add",
    ];
    place.require(
        shape.wire.sources().all(|source| source.query.is_some()),
        "an input has no reply of its own; give each term its `query`",
    )?;
    let is_allowed = |key: &str| {
        allowed.contains(&key)
            || spelling::SHAPES.contains(&key)
            || spelling::BOTH_WAYS.contains(&key)
    };
    only(shape.wire, is_allowed, "an input", place)?;
    all_offered(protocol, shape.wire, place)?;
    (sent.iter())
        .try_for_each(|it| no_free_text_in_target(protocol, shape, shape.name, it, place))?;
    all([spelling(shape, place), meaning(protocol, shape, place)])
}

/// In a topic or a path, even letters would let a caller choose where a command goes.
fn no_free_text_in_target(
    protocol: &dyn Protocol,
    shape: &Shape,
    placeholder: &str,
    message: &Message,
    place: &KeyPath,
) -> Checked {
    let is_free_text = shape.kind == Kind::String && shape.wire.words.is_empty();
    let is_in_target =
        protocol.name() != "text" && message.to.placeholders().any(|it| it == placeholder);
    let message = format!(
        "a caller's text may not choose a topic or a path; give `{}` its `wire.words`, \
         or send it in `value`",
        shape.name
    );
    place.require(!(is_free_text && is_in_target), message)
}

pub fn interlock(protocol: &dyn Protocol, field: &Field, place: &KeyPath) -> Checked {
    let allowed = [
        "query",
        "reply",
        "pointer",
        "as",
        "words",
        "bits",
        "before",
        "valid",
        "accept_uncertain",
    ];
    let is_allowed = |key: &str| allowed.contains(&key) || spelling::BOTH_WAYS.contains(&key);
    only(field, is_allowed, "an interlock", place)?;
    spelling::coding(field, place)?;
    meaning::sources(protocol, field, place)?;
    query(protocol, field, place)?;
    place.at("words").require(
        field.words.keys().eq(["closed", "open"]) && spelling::are_distinct(&field.words),
        "write `wire.words = { closed = …, open = … }` with the instrument's two answers",
    )
}

fn query(protocol: &dyn Protocol, field: &Field, place: &KeyPath) -> Checked {
    request(protocol, field, place)?;
    reply(protocol, field, place)
}

pub fn request(protocol: &dyn Protocol, field: &Field, place: &KeyPath) -> Checked {
    let query = field.query.as_ref();
    let query =
        query.ok_or_else(|| place.mistake("add `wire.query`, which says how to read it"))?;
    timeout(field.timeout_ms, place)?;
    let too_many = format!("write at most {MAX_ENTRIES} commands");
    place
        .at("before")
        .require(field.before.len() <= MAX_ENTRIES, too_many)?;
    for (index, step) in field.before.iter().enumerate() {
        message(protocol, step, &[], &place.at("before").at(index))?;
    }
    (protocol.check_query(query, field.format)).map_err(|why| place.at("query").mistake(why))
}

fn reply(protocol: &dyn Protocol, field: &Field, place: &KeyPath) -> Checked {
    all_offered(protocol, field, place)?;
    place.at("pointer").require(
        field
            .pointer
            .iter()
            .all(|it| it.is_empty() || it.starts_with('/')),
        "write a JSON pointer, such as \"/sensors/0/celsius\"",
    )?;
    place.at("reply").require(
        field.reply.as_ref().is_none_or(|reply| reply.has_value()),
        "write `{value}` where the reply has the value",
    )
}
