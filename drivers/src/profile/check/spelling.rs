//! Mistakes in the keys that say how a value is spelled.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{Checked, KeyPath};
use crate::profile::file::{Kind, Shape};
use crate::wire::{Field, MAX_NUMBER_CHARS, Pattern, plain, spellings};

const MAX_DECIMALS: u8 = 15;
/// The keys that say how a number is written as text.
pub const SHAPES: [&str; 6] = ["width", "pad", "plus", "exponent", "decimal_comma", "hex"];
/// The keys that hold for a number that is read, as for one that is sent.
pub const BOTH_WAYS: [&str; 4] = ["decimal_comma", "hex", "binary", "byte_order"];

pub fn spelling(shape: &Shape, place: &KeyPath) -> Checked {
    let field = shape.wire;
    let misfit = |key: &str, fits: bool| {
        let message = format!(
            "`wire.{key}` does not suit `{}`; remove it, or change `type`",
            shape.name
        );
        place.at(key).require(fits, message)
    };
    let (is_numeric, has_words) = (shape.kind.is_numeric(), !field.words.is_empty());
    misfit("decimals", is_numeric || field.decimals.is_none())?;
    let has_numbers = is_numeric || shape.kind == Kind::Array;
    misfit("scale", has_numbers || field.scale.is_none())?;
    misfit("offset", has_numbers || field.offset.is_none())?;
    misfit("digits", is_numeric || field.digits.is_none())?;
    misfit("units", has_numbers || field.units.is_empty())?;
    misfit("set_words", !is_numeric || field.set_words.is_empty())?;
    misfit("words", !has_numbers || !has_words)?;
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
    place.at("digits").require(
        field
            .digits
            .is_none_or(|digits| (1..=MAX_DECIMALS).contains(&digits)),
        format!("write 1 to {MAX_DECIMALS}"),
    )?;
    padding(field, place)?;
    coding(field, place)?;
    units(field, place)?;
    array(shape, place)?;
    words(shape.kind, &field.words, &place.at("words"))?;
    words(shape.kind, &field.set_words, &place.at("set_words"))?;
    place.at("set_words").require(
        shape.kind == Kind::Boolean
            || field
                .set_words
                .keys()
                .all(|it| field.words.contains_key(it)),
        "each of these values must be read too; add it to `wire.words`",
    )
}

fn padding(field: &Field, place: &KeyPath) -> Checked {
    place.at("width").require(
        (field.width).is_none_or(|width| (1..=MAX_NUMBER_CHARS).contains(&width.into())),
        format!("write 1 to {MAX_NUMBER_CHARS}"),
    )?;
    place.at("pad").require(
        (field.pad).is_none_or(|pad| field.width.is_some() && "0 ".contains(pad)),
        "write \"0\" or \" \", and the `wire.width` that it fills",
    )
}

/// The keys for a number that is not in decimal digits.
pub fn coding(field: &Field, place: &KeyPath) -> Checked {
    place.at("byte_order").require(
        field.byte_order.is_none() || field.binary.is_some(),
        "this is the order of the bytes of `wire.binary`; add that, or remove it",
    )?;
    let is_decimal = field.plus || field.exponent || field.decimal_comma;
    place.at("binary").require(
        field.binary.is_none() || !is_decimal && field.width.is_none() && field.format.is_none(),
        "bytes have no `width`, `plus`, `exponent`, `decimal_comma` or `as`; remove that key",
    )?;
    let has_decimals = field.binary.is_none() && field.decimals.is_some_and(|it| it > 0);
    place.at("hex").require(
        !field.hex || !is_decimal && !has_decimals && field.format.is_none(),
        "a hexadecimal number has no `decimals`, `plus`, `exponent`, `decimal_comma` or `as`; \
         remove that key",
    )?;
    (place.at("bits")).require(
        field.bits != Some(0),
        "write the bits to read, such as 0x40",
    )
}

fn array(shape: &Shape, place: &KeyPath) -> Checked {
    let field = shape.wire;
    let is_single = matches!(
        shape.kind,
        Kind::Number | Kind::Integer | Kind::Boolean | Kind::String
    );
    let message = "this reads many numbers; write `type = \"array\"`";
    place.require(!(field.is_array() && is_single), message)?;
    let is_number =
        |c: char| c.is_ascii_digit() || "+-.".contains(c) || c == ',' && field.decimal_comma;
    place.at("list").require(
        (field.list.iter()).all(|between| !between.is_empty() && !between.contains(is_number)),
        "write what stands between the numbers, such as \",\"; it can be no part of one",
    )?;
    let is_block = field.reply.as_ref().is_some_and(Pattern::is_of_a_block);
    place.at("reply").require(
        !is_block || field.binary.is_some() && field.list.is_none() && !field.hex,
        "a block needs `wire.binary`, the type of its numbers, and no `list` or `hex`",
    )
}

fn units(field: &Field, place: &KeyPath) -> Checked {
    let is_listed = !field.units.is_empty();
    place.at("reply").require(
        is_listed || !field.reply.as_ref().is_some_and(Pattern::has_unit),
        "add `wire.units`, with how many of the declared unit each of the instrument's is, \
         as in `{ V = 1, mV = 0.001 }`",
    )?;
    let place = place.at("units");
    place.require(
        !is_listed || field.reply.as_ref().is_some_and(Pattern::always_has_unit),
        "write `{unit}` where `wire.reply` has the unit",
    )?;
    place.require(
        !is_listed || field.scale.is_none() && field.offset.is_none(),
        "`wire.units` convert what is read, so `wire.scale` and `wire.offset` would convert it \
         twice; remove them, and declare the unit in which the value is sent",
    )?;
    field.units.iter().try_for_each(|(unit, factor)| {
        let place = place.at(unit);
        let message = "a unit is one word that does not begin like a number";
        place.require(Pattern::is_unit(unit), message)?;
        let message = "write a factor from 1e-15 to 1e15";
        place.require((1e-15..=1e15).contains(factor), message)
    })
}

fn words(kind: Kind, words: &BTreeMap<String, Value>, place: &KeyPath) -> Checked {
    place.require(
        kind != Kind::Boolean || words.is_empty() || words.keys().eq(["false", "true"]),
        "write `{ true = \"…\", false = \"…\" }`",
    )?;
    let is_word = |word: &Value| !word.is_array() && !word.is_object();
    place.require(
        (words.values().map(spellings)).all(|all| !all.is_empty() && all.iter().all(is_word)),
        "a word is a text, a number, true or false; or write a list of them",
    )?;
    place.require(
        are_distinct(words),
        "two values share a word, so a reading would be a guess; give each its own",
    )
}

pub fn are_distinct(words: &BTreeMap<String, Value>) -> bool {
    let mut seen = BTreeSet::new();
    (words.values().flat_map(spellings)).all(|word| seen.insert(plain(word)))
}
