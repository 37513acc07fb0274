//! The mistakes in a profile that its types cannot rule out, each with its line and its fix.

mod action;
mod contract;
mod meaning;
mod spelling;
mod wire;

use std::collections::BTreeSet;
use std::fmt::Display;

use fabric_schemas::catalogue;
use fabric_schemas::manifest::{RiskClass, check_sample_ms, same_value};
use fabric_source::{Mistake, Source, suggest};
use serde_json::Value;

use super::describe::describe;
use super::file::{File, Kind, Property, Resource, Shape, Stop};
use super::world;

/// How many entries any one list may have.
const MAX_ENTRIES: usize = 64;

type Checked = Result<(), Mistake>;

/// The mistakes of checks that do not depend on each other.
fn all(checks: impl IntoIterator<Item = Checked>) -> Checked {
    Mistake::gather(checks.into_iter().filter_map(Result::err))
}

/// A key of the file.
#[derive(Clone)]
struct KeyPath<'a> {
    source: &'a Source,
    keys: Vec<String>,
    /// The keys that could not be read, and so are missing from what is checked.
    left_out: &'a [Vec<String>],
}

impl KeyPath<'_> {
    fn at(&self, key: impl Display) -> Self {
        let mut inner = self.clone();
        inner.keys.push(key.to_string());
        inner
    }

    fn mistake(&self, message: impl Display) -> Mistake {
        let keys: Vec<_> = self.keys.iter().map(String::as_str).collect();
        self.source.mistake_at(&keys, message)
    }

    fn require(&self, holds: bool, message: impl Display) -> Checked {
        holds.then_some(()).ok_or_else(|| self.mistake(message))
    }

    /// Skips `check` if a key under this one was left out. It would blame what only follows from
    /// that.
    fn if_whole(&self, check: impl FnOnce() -> Checked) -> Checked {
        match self.left_out.iter().any(|it| it.starts_with(&self.keys)) {
            true => Ok(()),
            false => check(),
        }
    }

    /// Like [`Self::if_whole`], for a check that does not look under `key`.
    fn if_whole_but(&self, key: &str, check: impl FnOnce() -> Checked) -> Checked {
        let unused = self.at(key).keys;
        let matters = |it: &Vec<String>| it.starts_with(&self.keys) && !it.starts_with(&unused);
        match self.left_out.iter().any(matters) {
            true => Ok(()),
            false => check(),
        }
    }

    /// Checks each entry of the list at `key`, and that no two share a name.
    fn each<T>(
        &self,
        key: &str,
        entries: &[T],
        name: impl Fn(&T) -> &str,
        check: impl Fn(&T, &Self) -> Checked,
    ) -> Checked {
        self.at(key).require(
            entries.len() <= MAX_ENTRIES,
            format!("at most {MAX_ENTRIES} of `{key}` fit here; split the profile"),
        )?;
        let mut names = BTreeSet::new();
        all(entries.iter().enumerate().map(|(index, entry)| {
            let (place, name) = (self.at(key).at(index), name(entry));
            let repeated = format!("the {key} `{name}` is declared twice; remove or rename one");
            all([
                place.require(names.insert(name), repeated),
                check(entry, &place),
            ])
        }))
    }

    /// `what` is as in "an input of this action".
    fn unknown<'n>(&self, name: &str, what: &str, known: impl Iterator<Item = &'n str>) -> Mistake {
        let known: Vec<_> = known.collect();
        let advice = match known.is_empty() {
            true => "there is none".into(),
            false => suggest(name, known),
        };
        self.mistake(format!("`{name}` is not {what}; {advice}"))
    }
}

/// Finds all the mistakes that it can. `left_out` are the keys that could not be read.
pub fn check(file: &File, source: &Source, left_out: &[Vec<String>]) -> Checked {
    let root = KeyPath {
        source,
        keys: Vec::new(),
        left_out,
    };
    if file.protocols().count() != 1 {
        return root.if_whole(|| wire::protocol(file, &root));
    }
    let protocol = root.at(file.protocol().name());
    let names = [("title", Some(&file.title)), ("model", file.model.as_ref())];
    let names = names.map(|(key, text)| {
        let fits = text.is_none_or(|text| (1..=200).contains(&text.trim().chars().count()));
        root.at(key).require(fits, "write 1 to 200 characters")
    });
    let parts = all([
        all(names),
        protocol.if_whole(|| wire::protocol(file, &root)),
        serial(file, &root.at("serial")),
        sample_period(file.sample_ms, &root),
        root.each(
            "resource",
            &file.resources,
            |r| r.name.as_str(),
            |entry, place| protocol.if_whole(|| resource(file, entry, place)),
        ),
        root.each(
            "interlock",
            &file.interlocks,
            |i| &i.name,
            |entry, place| {
                place.if_whole(|| wire::interlock(file.protocol(), &entry.wire, &place.at("wire")))
            },
        ),
        root.each("fact", &file.facts, |fact| &fact.text, |_, _| Ok(())),
        root.if_whole(|| device(file, &root)),
    ]);
    let is_alone = parts.is_ok();
    all([
        parts,
        root.if_whole(|| contract::compile(file, is_alone, &root)),
    ])
}

/// What concerns the device as a whole.
fn device(file: &File, root: &KeyPath) -> Checked {
    let device = describe(file, file.physical_mode());
    let hook = file.simulation.as_ref().and_then(|it| it.wire.as_ref());
    all([
        root.at("resource").require(
            !device.capabilities.is_empty(),
            "a device must offer something: add a `[[resource.property]]` or a \
             `[[resource.action]]`",
        ),
        stop(file, device.safety.risk_class, root),
        hook.map_or(Ok(()), |hook| {
            let place = root.at("simulation").at("wire");
            wire::commands(file.protocol(), hook, &["fault", "enabled"], &place)
        }),
        wire::loops(file, root),
        root.at("simulation").at("world").require(
            file.world().is_none_or(|it| {
                let is_alone = file.resources.len() == 1 && !it.is_model();
                file.adapter.is_some() && is_alone && it.kind == world::KIND
            }),
            format!(
                "a world has an `[adapter]` and one resource, of kind \"{}\"",
                world::KIND
            ),
        ),
    ])
}

fn sample_period(ms: Option<u64>, place: &KeyPath) -> Checked {
    ms.map_or(Ok(()), check_sample_ms)
        .map_err(|why| place.at("sample_ms").mistake(why))
}

fn serial(file: &File, place: &KeyPath) -> Checked {
    let serial = &file.serial;
    all([
        (place.at("baud")).require(serial.baud > 0, "write a baud rate, such as 9600"),
        (place.at("data_bits")).require((5..=8).contains(&serial.data_bits), "write 5, 6, 7 or 8"),
        (place.at("stop_bits")).require((1..=2).contains(&serial.stop_bits), "write 1 or 2"),
    ])
}

fn resource(file: &File, resource: &Resource, place: &KeyPath) -> Checked {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "_.".contains(c);
    let writes = resource.properties.iter().any(Property::is_writable);
    all([
        place.at("kind").require(
            resource.kind.starts_with(|c: char| c.is_ascii_lowercase())
                && resource.kind.chars().all(plain),
            "write lower-case words joined by dots, such as \"thermal.zone\"",
        ),
        place.at("sample_hz").require(
            (resource.sample_hz).is_none_or(|hz| (0.001..=100.0).contains(&hz)),
            "write a rate from 0.001 to 100",
        ),
        place.each(
            "property",
            &resource.properties,
            |p| &p.name,
            |entry, place| {
                all([
                    place.if_whole_but("wire", || shape(&entry.shape(), place)),
                    place.if_whole(|| property(file, resource, entry, place)),
                ])
            },
        ),
        place.at("action").require(
            !resource.is_model() || resource.actions.is_empty(),
            "a model resource only holds values; move this action to one of the instrument's",
        ),
        place.if_whole(|| {
            place.require(
                writes || resource.preconditions.is_empty() && !resource.requires_permit,
                "`preconditions` and `requires_permit` here guard writes, and no property is \
                 writable; move them to the action that they should guard",
            )
        }),
        place.each(
            "action",
            &resource.actions,
            |a| a.capability.as_str(),
            |entry, place| place.if_whole(|| action::check(file, resource, entry, place)),
        ),
    ])
}

fn property(file: &File, resource: &Resource, property: &Property, place: &KeyPath) -> Checked {
    let own = property.shape();
    let is_array = property.kind == Kind::Array;
    let is_text = property.metric && (property.kind == Kind::String || is_array);
    let has_no_safe = property.stays_on && property.safe.is_none();
    let constants = [("safe", &property.safe), ("initial", &property.initial)];
    let constants = constants.map(|(key, given)| {
        (given.iter()).try_for_each(|given| value(&own, given, &place.at(key)))
    });
    let is_guarded = property.limit.is_some()
        || property.slew.is_some()
        || property.rate.is_some()
        || property.readback.is_some()
        || !property.preconditions.is_empty();
    let needs_no_limit = property.limit.is_some() || !property.is_writable();
    all([
        (place.at("metric")).require(
            !is_text,
            "a metric is a number or a boolean, not a string or an array",
        ),
        (place.at("type")).require(
            !is_array || !property.is_writable(),
            "an array can only be read; remove `wire.set` or `initial`",
        ),
        (place.at("stays_on")).require(!has_no_safe, "`stays_on` needs `safe`, its value when off"),
        sample_period(property.sample_ms, place),
        (place.at("sample_ms")).require(
            property.sample_ms.is_none() || !is_array && property.sample != Some(false),
            "an array, or a property with `sample = false`, has no history; remove this key",
        ),
        all(constants),
        origin(file, resource, property, place),
        place.require(
            property.is_writable() || !is_guarded,
            "limits and guards apply to writes; add `wire.set`, or remove them",
        ),
        limited(&own, needs_no_limit, place),
    ])
}

/// Where a property's value comes from: its model, or the instrument.
fn origin(file: &File, resource: &Resource, property: &Property, place: &KeyPath) -> Checked {
    if resource.is_model() {
        let message = "a model's property needs `initial`, its first value";
        place.require(property.initial.is_some(), message)?;
        return wire::unused(&property.wire, "a model's property", &place.at("wire"));
    }
    let message = "`initial` is for a resource with `authority = \"model\"`; remove it";
    (place.at("initial")).require(property.initial.is_none(), message)?;
    wire::property(file.protocol(), &property.shape(), &place.at("wire"))?;
    let is_confirmed =
        property.wire.ack.is_some() || property.readback.is_some() || !property.is_writable();
    wire::heard(file, is_confirmed, "`readback`", place)
}

/// DRV-022, whatever the mode: a profile that passes on a simulator works on the instrument.
fn limited(shape: &Shape, has_limit: bool, place: &KeyPath) -> Checked {
    let message = format!(
        "`{}` has no limit; add `limit = {{ min = …, max = … }}`, \
         or `limit = \"operator_required\"` to leave it to the site's limits",
        shape.name
    );
    place.require(has_limit || !shape.kind.is_numeric(), message)
}

fn shape(shape: &Shape, place: &KeyPath) -> Checked {
    let plain = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let name = place.at("name").require(
        shape.name.starts_with(|c: char| c.is_ascii_alphabetic())
            && shape.name.chars().all(plain)
            && shape.name.len() <= 64,
        "a name is up to 64 letters, digits and `_`, and starts with a letter",
    );
    let unit = match (shape.unit, shape.kind) {
        (None, Kind::Number | Kind::Array) => Err(place.mistake(format!(
            "`{}` is a number and needs a UCUM `unit`, such as \"V\", or \"1\" for none; \
             or give it another `type`",
            shape.name
        ))),
        (None, _) => Ok(()),
        (Some(unit), Kind::Number | Kind::Integer | Kind::Array) => {
            catalogue::check_unit(unit).map_err(|why| place.at("unit").mistake(why))
        }
        (Some(_), kind) => Err((place.at("unit")).mistake(format!("a {kind} has no unit"))),
    };
    all([name, unit])
}

/// A constant that stands for a value of `shape`.
fn value(shape: &Shape, value: &Value, place: &KeyPath) -> Checked {
    let (name, words) = (shape.name, &shape.wire.words);
    let fits = match shape.kind {
        Kind::Number => value.is_number(),
        Kind::Integer => value.is_i64(),
        Kind::Boolean => value.is_boolean(),
        Kind::String => value.is_string(),
        Kind::Array => return Err(place.mistake(format!("`{name}` is an array, and no constant"))),
    };
    let message = format!(
        "{value} does not fit `{name}`; write a value of type {}",
        shape.kind
    );
    place.require(fits, message)?;
    match value.as_str() {
        Some(text) if !words.is_empty() && !words.contains_key(text) => {
            let known = words.keys().map(String::as_str);
            Err(place.unknown(text, &format!("a value of `{name}`"), known))
        }
        _ => Ok(()),
    }
}

fn stop(file: &File, risk: RiskClass, root: &KeyPath) -> Checked {
    let Some(stop) = &file.stop else {
        let stops = (file.resources.iter().flat_map(|r| &r.actions)).any(|a| a.is_stop());
        let message = "an instrument that only measures is of risk R0 or R1; add a `[stop]`";
        (root.at("only_measures")).require(!file.only_measures || risk < RiskClass::R2, message)?;
        let needs_one = file.actuates() && risk > RiskClass::R0 && !file.only_measures;
        return root.at("risk").require(
            !(needs_one || stops || file.safe_readings().next().is_some()),
            "this instrument needs a `[stop]`, with its `safe_state` and its `wire.send`; or, if \
             it has no output to switch off, `only_measures = true`",
        );
    };
    let message = "this instrument has a `[stop]`, so it does more; remove one of the two";
    (root.at("only_measures")).require(!file.only_measures, message)?;
    let place = root.at("stop");
    let message = "add `wire.send`, the commands that stop the instrument";
    place.require(!stop.wire.send.is_empty(), message)?;
    place.require(
        risk < RiskClass::R2 || stop.physical.is_some(),
        format!("the risk is {risk:?}; add `physical`, which says where the emergency switch is"),
    )?;
    wire::commands(file.protocol(), &stop.wire, &[], &place.at("wire"))?;
    if (file.adapter.as_ref()).is_some_and(|it| it.driver.is_some()) {
        leaves_safe_values(file, stop, &place.at("wire").at("send"))?;
    }
    let is_confirmed = stop.wire.ack.is_some() || file.safe_readings().next().is_some();
    wire::heard(file, is_confirmed, "a property with a `safe` value", &place)?;
    let waits_ms = file
        .protocol()
        .stop_waits_ms(stop.wire.send.len(), file.safe_readings().count());
    place.at("latency_ms").require(
        stop.latency_ms.is_none_or(|ms| u64::from(ms) > waits_ms),
        format!("the profile's own gaps and waits take up to {waits_ms} ms; allow more"),
    )
}

/// A wrapped driver's setter changes the property that it is named after. So the last value that a
/// stop gives a property must be its safe one, unless a method follows, which may do anything.
fn leaves_safe_values(file: &File, stop: &Stop, place: &KeyPath) -> Checked {
    let mut set_later = BTreeSet::new();
    for (index, command) in stop.wire.send.iter().enumerate().rev() {
        let name = &command.to.written;
        let mut properties = file.resources.iter().flat_map(|it| &it.properties);
        let is_set = |it: &&Property| (it.wire.set.iter()).any(|set| set.to.written == *name);
        let Some(property) = properties.find(is_set) else {
            break;
        };
        let sent = command.constant().ok().and_then(|it| it.value);
        place.at(index).require(
            sent.is_some(),
            format!("`{name}` is a property; write {{ to = \"{name}\", value = … }}"),
        )?;
        let safe = (property.safe.as_ref()).and_then(|it| property.wire.spell(it).ok());
        if set_later.insert(name)
            && let Some((sent, safe)) = sent.zip(safe.map(|it| it.value))
        {
            // Drivers take several spellings of one word, and 0 for false.
            let are_alike =
                sent.is_boolean() && safe.is_boolean() || sent.is_number() && safe.is_number();
            place.at(index).require(
                !are_alike || same_value(&sent, &safe),
                format!(
                    "the stop sets `{name}` to {sent}, and its `safe` value is {safe}, so no stop \
                     could be confirmed; correct one of them"
                ),
            )?;
        }
    }
    Ok(())
}
