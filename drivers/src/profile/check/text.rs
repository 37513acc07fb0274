//! Mistakes under the `text` keys.

use std::collections::BTreeSet;

use super::{Checked, MAX_ENTRIES, Place};
use crate::profile::file::{Kind, Shape};
use crate::text::{Commands, Field, Settings, Template, VALUE};

const MAX_WAIT_MS: u32 = 120_000;
const MAX_END_BYTES: usize = 32;
const MAX_DECIMALS: u8 = 15;

pub fn settings(settings: &Settings, place: &Place) -> Checked {
    for (key, ms, least) in [
        ("timeout_ms", settings.timeout_ms, 1),
        ("idle_gap_ms", settings.idle_gap_ms.unwrap_or(1), 1),
        ("min_gap_ms", settings.min_gap_ms, 0),
        ("gap_after_set_ms", settings.gap_after_set_ms, 0),
        ("startup_ms", settings.startup_ms, 0),
    ] {
        let message = format!("write {least} to {MAX_WAIT_MS} milliseconds");
        (place.at(key)).require((least..=MAX_WAIT_MS).contains(&ms), message)?;
    }
    for (key, end, least) in [
        ("send_terminator", Some(&settings.send_terminator), 0),
        ("reply_terminator", settings.reply_terminator.as_ref(), 1),
        ("prompt", settings.prompt.as_ref(), 1),
    ] {
        let Some(end) = end else { continue };
        let message = format!("write {least} to {MAX_END_BYTES} characters");
        (place.at(key)).require((least..=MAX_END_BYTES).contains(&end.len()), message)?;
        place.at(key).require(
            !end.contains("\\r") && !end.contains("\\n"),
            "this is a backslash and a letter; write \"\\r\" or \"\\n\" in double quotes",
        )?;
    }
    if let Some(gap) = settings.idle_gap_ms {
        let place = place.at("idle_gap_ms");
        place.require(
            settings.prompt.is_none() && settings.reply_terminator.is_none(),
            "a reply ends either in a pause, or in `reply_terminator` or `prompt`; remove one",
        )?;
        place.require(gap < settings.timeout_ms, "write less than `timeout_ms`")?;
    }
    let Some(identity) = &settings.identity else {
        return Ok(());
    };
    let place = place.at("identity");
    one_command(settings, &identity.query, &place.at("query"))?;
    let contains = &identity.contains;
    place.at("contains").require(
        contains.trim().len() >= 3
            && contains.trim() == contains
            && !identity.query.contains(contains),
        "write at least 3 characters, without spaces around them, that are in the \
         instrument's answer to this query, in no other answer, and not in the query itself",
    )
}

fn one_command(settings: &Settings, command: &str, place: &Place) -> Checked {
    if let Some(c) = command
        .chars()
        .find(|c| !c.is_ascii() && !c.is_alphanumeric() && *c != '°')
    {
        let code = u32::from(c);
        let message =
            format!("`{c}` (U+{code:04X}) only looks like a plain character; type it again");
        return Err(place.mistake(message));
    }
    place.require(
        !command.trim().is_empty() && !settings.splits(command),
        "write one command, without its terminator",
    )
}

fn template(settings: &Settings, template: &Template, known: &[&str], place: &Place) -> Checked {
    one_command(settings, &template.written, place)?;
    match template.placeholders().find(|name| !known.contains(name)) {
        Some(name) => Err(place.unknown(name, "a placeholder here", known.iter().copied())),
        None => Ok(()),
    }
}

pub fn commands(
    settings: &Settings,
    commands: &Commands,
    known: &[&str],
    place: &Place,
) -> Checked {
    let place = place.at("send");
    let message = format!("write at most {MAX_ENTRIES} commands");
    place.require(commands.send.len() <= MAX_ENTRIES, message)?;
    (commands.send.iter().enumerate())
        .try_for_each(|(index, each)| template(settings, each, known, &place.at(index)))
}

/// Refuses a key that would silently do nothing on `what`.
fn only(field: &Field, allowed: &[&str], what: &str, place: &Place) -> Checked {
    for (key, is_given) in [
        ("query", field.query.is_some()),
        ("reply", field.reply.is_some()),
        ("set", field.set.is_some()),
        ("ack", field.ack.is_some()),
        ("words", !field.words.is_empty()),
        ("decimals", field.decimals.is_some()),
        ("scale", field.scale.is_some()),
        ("also_allow", !field.also_allow.is_empty()),
    ] {
        let message = format!("`text.{key}` has no meaning on {what}; remove it");
        (place.at(key)).require(!is_given || allowed.contains(&key), message)?;
    }
    Ok(())
}

pub fn unused(field: &Field, what: &str, place: &Place) -> Checked {
    only(field, &[], what, place)
}

pub fn property(settings: &Settings, shape: &Shape, place: &Place) -> Checked {
    let Some(set) = &shape.text.set else {
        return reading(settings, shape, place);
    };
    query(settings, shape.text, place)?;
    template(settings, set, &[VALUE], &place.at("set"))?;
    let message = "write `{value}` where the value goes";
    (place.at("set")).require(set.placeholders().next().is_some(), message)?;
    spelling(shape, place)
}

pub fn reading(settings: &Settings, shape: &Shape, place: &Place) -> Checked {
    let allowed = ["query", "reply", "words", "scale"];
    only(shape.text, &allowed, "a value that is only read", place)?;
    query(settings, shape.text, place)?;
    spelling(shape, place)
}

pub fn input(shape: &Shape, place: &Place) -> Checked {
    let allowed = ["words", "decimals", "scale", "also_allow"];
    only(shape.text, &allowed, "an input", place)?;
    spelling(shape, place)
}

pub fn interlock(settings: &Settings, field: &Field, place: &Place) -> Checked {
    only(field, &["query", "reply", "words"], "an interlock", place)?;
    query(settings, field, place)?;
    place.at("words").require(
        field.words.keys().eq(["closed", "open"]) && field.words["closed"] != field.words["open"],
        "write `text.words = { closed = \"…\", open = \"…\" }` with the instrument's two answers",
    )
}

fn query(settings: &Settings, field: &Field, place: &Place) -> Checked {
    let query = field.query.as_ref();
    let query =
        query.ok_or_else(|| place.mistake("add `text.query`, the command that reads it"))?;
    one_command(settings, query, &place.at("query"))?;
    place.at("reply").require(
        field.reply.as_ref().is_none_or(|reply| reply.has_value()),
        "write `{value}` where the reply has the value",
    )
}

fn spelling(shape: &Shape, place: &Place) -> Checked {
    let field = shape.text;
    let misfit = |key: &str, fits: bool| {
        let message = format!(
            "`text.{key}` does not suit `{}`; remove it, or change `type`",
            shape.name
        );
        place.at(key).require(fits, message)
    };
    let (is_numeric, has_words) = (shape.kind.is_numeric(), !field.words.is_empty());
    misfit("decimals", is_numeric || field.decimals.is_none())?;
    misfit("scale", is_numeric || field.scale.is_none())?;
    misfit("words", !is_numeric || !has_words)?;
    let is_free_text = shape.kind == Kind::String && !has_words;
    misfit("also_allow", is_free_text || field.also_allow.is_empty())?;

    place.at("decimals").require(
        field
            .decimals
            .is_none_or(|decimals| decimals <= MAX_DECIMALS),
        format!("write 0 to {MAX_DECIMALS}"),
    )?;
    place.at("scale").require(
        field
            .scale
            .is_none_or(|scale| (1e-15..=1e15).contains(&scale)),
        "write a factor from 1e-15 to 1e15",
    )?;
    place.at("also_allow").require(
        !field
            .also_allow
            .contains(|c: char| c.is_control() || c == ';'),
        "`;` and control characters would let a caller add a command; remove them",
    )?;
    let place = place.at("words");
    place.require(
        shape.kind != Kind::Boolean || !has_words || field.words.keys().eq(["false", "true"]),
        "write `text.words = { true = \"…\", false = \"…\" }`",
    )?;
    place.require(
        BTreeSet::from_iter(field.words.values()).len() == field.words.len(),
        "two values share a word, so a reading would be a guess; give each its own",
    )
}
