//! Between an instrument's numbers and those in a profile's units.

#[cfg(test)]
mod tests;

use std::borrow::Cow;

use fabric_schemas::manifest::{Steps, tidy};
use serde_json::Value;

use super::conversion::{Conversion, NoValue, Table, Term, sum};
use super::decimal::{Decimal, divide, subtract};
use super::extraction::is_whole;
use super::{Encoded, Field, Format, Reply, number};
use crate::wire::Kind;

/// As doubles, these are 32 MiB.
const MAX_ARRAY_NUMBERS: usize = 4 * 1024 * 1024;
/// A longer array is never shown in decimal digits, so the noise in its last ones may stay.
const MAX_TIDIED_NUMBERS: usize = 64 * 1024;

/// A text without its quotes, and anything else as JSON.
pub fn plain(value: &Value) -> Cow<'_, str> {
    value
        .as_str()
        .map_or_else(|| value.to_string().into(), Cow::from)
}

impl Field {
    pub fn terms(&self) -> impl Iterator<Item = &Term> {
        self.minus.iter().chain(&self.times).chain(&self.add)
    }

    /// What is read along with its value: for its validity, and for its conversion.
    pub fn sources(&self) -> impl Iterator<Item = &Self> {
        let flags = self.valid.iter().map(|condition| &condition.source);
        flags.chain(self.terms().filter_map(Term::source))
    }

    /// Gives its own query to each source that has none.
    pub fn complete_sources(&mut self) {
        let flags = self.valid.iter_mut().map(|condition| &mut condition.source);
        let mut numbers: Vec<&mut Self> = Vec::new();
        for terms in [&mut self.minus, &mut self.times, &mut self.add] {
            for term in terms {
                if let Term::Read { source, .. } = term {
                    // A write must get the scale of its own channel, and not of the last one chosen.
                    if self.set.is_some() && source.before.is_empty() {
                        source.before.clone_from(&self.before);
                    }
                    numbers.push(source.as_mut());
                }
            }
        }
        for source in flags.chain(numbers).filter(|it| it.query.is_none()) {
            source.query.clone_from(&self.query);
            source.before.clone_from(&self.before);
            // `hex16` says how to read a text, and the others what to ask for.
            source.format = (source.format).or(self.format.filter(|it| *it != Format::Hex16));
        }
    }

    /// [`Self::value_in`] a text.
    pub fn interpret(&self, kind: Kind, reply: &str) -> Result<Value, String> {
        self.value_in(kind, &Reply::from(reply.to_owned()))
    }

    /// [`Self::converted`], for a field that needs no conversion.
    pub fn value_in(&self, kind: Kind, reply: &Reply) -> Result<Value, String> {
        self.converted(kind, reply, Conversion::NONE)
    }

    /// The value in a reply; null if the instrument says that it has none.
    /// An error says what was expected.
    pub fn converted(&self, kind: Kind, reply: &Reply, by: Conversion) -> Result<Value, String> {
        if self.says_no_value(reply) {
            return Ok(Value::Null);
        }
        let value = match &self.table {
            Some(table) => self.look_up(table, reply)?,
            None => self.extract(kind, reply)?,
        };
        let Some(number) = value.as_f64().map(|raw| self.in_declared_unit(raw, by)) else {
            return Ok(value);
        };
        match kind {
            Kind::Integer if is_whole(number) => Ok((number as i64).into()),
            Kind::Integer => Err("a whole number".into()),
            _ => Ok(number.into()),
        }
    }

    /// The numbers in a reply; None if the instrument says that it has none. A single number that
    /// has no value is NaN. It blocks for a while if they are millions.
    pub fn array(&self, reply: &Reply, by: Conversion) -> Result<Option<Vec<f64>>, String> {
        if reply.text.is_none() || self.says_no_value(reply) {
            return Ok(None);
        }
        let too_many = || format!("at most {MAX_ARRAY_NUMBERS} numbers");
        let size = self.binary.and_then(Format::size).unwrap_or(1);
        if (reply.blocks.iter()).any(|block| block.size() / size > MAX_ARRAY_NUMBERS) {
            return Err(too_many());
        }
        let mut numbers = self.numbers(reply)?;
        if numbers.len() > MAX_ARRAY_NUMBERS {
            return Err(too_many());
        }
        if let Some((column, columns)) = self.column.zip(self.columns) {
            let rows = numbers.chunks_exact(columns.into());
            if !rows.remainder().is_empty() {
                return Err(format!("rows of {columns} numbers"));
            }
            numbers = rows.map(|row| row[usize::from(column) - 1]).collect();
        }
        let (scale, offset) = (self.scale.unwrap_or(1.0), self.offset.unwrap_or(0.0));
        let is_short = numbers.len() <= MAX_TIDIED_NUMBERS;
        for number in &mut numbers {
            *number = match *number {
                raw if raw.is_nan() => f64::NAN,
                raw if is_short => self.in_declared_unit(raw, by),
                raw => ((raw - by.minus) * by.times + by.add - offset) / scale,
            };
        }
        Ok(Some(numbers))
    }

    fn in_declared_unit(&self, raw: f64, by: Conversion) -> f64 {
        let native = by.apply(raw);
        if !native.is_finite() {
            return f64::NAN;
        }
        let native = (self.offset).map_or(native, |offset| subtract(native, offset));
        self.scale.map_or(native, |scale| divide(native, scale))
    }

    pub(super) fn stands_for_no_value(&self, raw: f64) -> bool {
        (self.no_value.iter()).any(|listed| matches!(listed, NoValue::Number(it) if *it == raw))
    }

    fn says_no_value(&self, reply: &Reply) -> bool {
        if self.no_value.is_empty() {
            return false;
        }
        let text = self.value_text(reply);
        let given = self.own_numbers(reply);
        self.no_value.iter().any(|listed| match listed {
            NoValue::Number(number) => given.contains(number),
            NoValue::Text(pattern) => text.iter().chain(&reply.text).any(|said| {
                let is_same_number = |it| number(&pattern.written) == Some(it);
                pattern.matches(said) || number(said).is_some_and(is_same_number)
            }),
        })
    }

    /// Codes are read and spelled as words are. This field has each code as the word for its index.
    fn with_codes(&self, entries: &[(Value, f64)]) -> Self {
        let words = entries.iter().enumerate();
        let words = words.map(|(index, (code, _))| (index.to_string(), code.clone()));
        Self {
            words: words.collect(),
            ..self.clone()
        }
    }

    fn look_up(&self, table: &Table, reply: &Reply) -> Result<Value, String> {
        let entries = table.entries();
        let index = self.with_codes(&entries).extract(Kind::String, reply)?;
        let entry = (index.as_str()).and_then(|index| entries.get(index.parse::<usize>().ok()?));
        Ok(entry.map(|(_, number)| *number).into())
    }

    /// The values that can be sent, as far as the profile alone tells. None if any can.
    pub fn steps(&self) -> Option<Steps> {
        let round = self.round;
        if let Some(table) = &self.table {
            let values = table.entries().into_iter().map(|(_, number)| number);
            return Some(Steps {
                values: values.collect(),
                round,
                ..Steps::default()
            });
        }
        let is_fixed = self.terms().next().is_none();
        let native = self.native_steps().filter(|_| is_fixed);
        let Some(step) = self.step else {
            return native.map(|native| Steps {
                scale: self.scale,
                offset: self.offset,
                round,
                ..native
            });
        };
        let digits = native
            .and_then(|it| it.digits)
            .filter(|_| self.offset.is_none());
        Some(Steps {
            size: Some(tidy(step * self.scale.unwrap_or(1.0))),
            scale: self.scale,
            digits,
            round,
            ..Steps::default()
        })
    }

    /// What the spelling and the type leave of the instrument's own numbers.
    fn native_steps(&self) -> Option<Steps> {
        let format = self.binary.or(self.sent_as);
        let is_whole = match format {
            None => self.hex,
            Some(format) => !matches!(format, Format::Float32 | Format::Float64 | Format::String),
        };
        let decimals = match is_whole {
            true => Some(0),
            false => self.decimals.filter(|_| !self.exponent),
        };
        let of_mantissa = self.decimals.filter(|_| self.exponent);
        let digits = of_mantissa.map(|decimals| decimals.saturating_add(1));
        let steps = Steps {
            size: decimals.map(|decimals| tidy(0.1f64.powi(decimals.into()))),
            digits: digits.into_iter().chain(self.digits).min(),
            float32: format == Some(Format::Float32),
            ..Steps::default()
        };
        (steps != Steps::default()).then_some(steps)
    }

    /// This field with the scale and offset that send a value as `by` would read it.
    pub fn inverting(&self, by: Conversion) -> Self {
        let offset = tidy(sum(self.offset.unwrap_or(0.0), -by.add) / by.times);
        Self {
            scale: Some(tidy(self.scale.unwrap_or(1.0) / by.times)),
            offset: Some(sum(offset, by.minus)),
            ..self.clone()
        }
    }

    /// What stands for `value` in a command. An error says why there is nothing.
    pub fn spell(&self, value: &Value) -> Result<Encoded, String> {
        let Some(number) = value.as_f64() else {
            return self.write_word(value);
        };
        let spelled = match &self.table {
            Some(table) => self.spell_code(table, number),
            None => self.spell_number(number),
        };
        spelled.map_err(|why| format!("{value} {why}"))
    }

    fn spell_number(&self, number: f64) -> Result<Encoded, String> {
        let native = self.to_native(number)?;
        let sent = native.with_decimals(native.decimals());
        if sent.parse().is_ok_and(|raw| self.stands_for_no_value(raw)) {
            return Err(format!(
                "would be sent as {sent}, which the instrument takes for no value"
            ));
        }
        self.write_number(native)
    }

    fn spell_code(&self, table: &Table, number: f64) -> Result<Encoded, String> {
        let entries = table.entries();
        let index = entries.iter().position(|(_, listed)| *listed == number);
        let index = index.ok_or("is not in the profile's table")?;
        self.with_codes(&entries)
            .write_word(&index.to_string().into())
    }

    /// The instrument's own number for one in the declared unit.
    fn to_native(&self, number: f64) -> Result<Decimal, String> {
        let (scale, offset) = (self.scale.unwrap_or(1.0), self.offset.unwrap_or(0.0));
        if !(scale.is_finite() && offset.is_finite()) {
            return Err("cannot be put in the instrument's present scale".into());
        }
        // A step of the instrument may have no end of digits in the declared unit, so the exact
        // product can miss it by a little.
        if let Some(steps) = self
            .native_steps()
            .filter(|_| (scale, offset) != (1.0, 0.0))
        {
            let fitted = steps.fit(sum(number * scale, offset)).map_err(|around| {
                let around = around.iter().map(|it| tidy(sum(*it, -offset) / scale));
                let around = Vec::from_iter(around.map(|it| it.to_string())).join(" and ");
                format!("is not one of the instrument's steps; the nearest are {around}")
            })?;
            if fitted.is_finite() {
                return Ok(Decimal::of(fitted));
            }
        }
        let product = Decimal::of(number).times(Decimal::of(scale));
        match self.offset {
            Some(offset) => product.plus(Decimal::of(offset)),
            None => Some(product),
        }
        .ok_or("has too many digits; round it first".into())
    }
}
