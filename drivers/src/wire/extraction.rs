//! Reading what a reply says, in the instrument's own terms. Nothing is guessed.

use std::borrow::Cow;

use fabric_schemas::json::MAX_SAFE_INTEGER;
use serde_json::Value;

use super::decimal::multiply;
use super::notation::from_latin1;
use super::pattern::{Found, is_same_number};
use super::{Field, Format, Pattern, Reply, number, plain};
use crate::wire::Kind;

/// SCPI's "infinity". Its "not a number" is larger still.
const OVERLOAD: f64 = 9.9e37;

/// An entry of `words` is one word, or a list of words that mean the same.
pub fn spellings(entry: &Value) -> &[Value] {
    match entry {
        Value::Array(words) => words,
        word => std::slice::from_ref(word),
    }
}

/// Turns each comma between two digits into a point.
fn with_decimal_points(reply: &str) -> String {
    let is_digit = |at: usize| reply.as_bytes().get(at).is_some_and(u8::is_ascii_digit);
    let is_mark = |at: usize, c: char| c == ',' && at > 0 && is_digit(at - 1) && is_digit(at + 1);
    let chars = reply.char_indices();
    chars
        .map(|(at, c)| if is_mark(at, c) { '.' } else { c })
        .collect()
}

impl Field {
    /// The value in a reply, before any scale or offset; null if the instrument says that it has
    /// none. An error says what was expected.
    pub fn extract(&self, kind: Kind, reply: &Reply) -> Result<Value, String> {
        let Some(reply) = self.pointed_text(reply)? else {
            return Ok(Value::Null);
        };
        let found = self.locate(&reply)?;
        self.rule_out_doubt(kind, &found)?;
        if kind.is_numeric() {
            // JSON has no NaN, so that becomes null.
            return Ok(self.quantity(&found)?.into());
        }
        let text = match self.is_coded() || self.bits.is_some() {
            true => Cow::from(self.native(&found)?.to_string()),
            false => Cow::from(found.text),
        };
        match kind {
            Kind::Boolean if !self.words.is_empty() => Ok((self.meaning(&text)? == "true").into()),
            Kind::Boolean if self.bits.is_some() => Ok((text != "0").into()),
            Kind::Boolean => match (text.to_ascii_uppercase().as_str(), number(&text)) {
                ("ON" | "TRUE", _) | (_, Some(1.0)) => Ok(true.into()),
                ("OFF" | "FALSE", _) | (_, Some(0.0)) => Ok(false.into()),
                _ => Err("1, 0, ON, OFF, TRUE or FALSE".into()),
            },
            _ if self.words.is_empty() => Ok(text.into()),
            _ => Ok(self.meaning(&text)?.into()),
        }
    }

    /// The text that stands where the value should, whatever it says.
    pub fn value_text(&self, reply: &Reply) -> Option<String> {
        let reply = self.pointed_text(reply).ok()??;
        Some(self.locate(&reply).ok()?.text.to_owned())
    }

    /// The number in a reply before any unit applies: all of it, and what its `bits` leave.
    pub(super) fn own_numbers(&self, reply: &Reply) -> Vec<f64> {
        let Ok(Some(text)) = self.pointed_text(reply) else {
            return Vec::new();
        };
        let Ok(found) = self.locate(&text) else {
            return Vec::new();
        };
        let both = [self.with_all_bits(&found), self.native(&found)];
        both.into_iter().flatten().collect()
    }

    /// The numbers of a list, a block or a list in JSON, before any scale or offset. One that has
    /// no value is NaN. An error says what was expected.
    pub fn numbers(&self, reply: &Reply) -> Result<Vec<f64>, String> {
        let text = self.pointed_text(reply)?.ok_or("a list of numbers")?;
        let found = self.locate(&text)?;
        let factor = self.unit_factor(&found)?;
        let converted = |native: f64| match self.stands_for_no_value(native) {
            true => f64::NAN,
            false => usable(native, factor),
        };
        if let Some(index) = found.block {
            let block = reply.blocks.get(index).ok_or("a block")?;
            let block = (block.read(0, usize::MAX)).map_err(|_| "a block that can be read back")?;
            let format = self.binary.unwrap_or(Format::Uint8);
            let (size, order) = (
                format.size().unwrap_or(1),
                self.byte_order.unwrap_or_default(),
            );
            let numbers = block
                .chunks(size)
                .map(|bytes| format.read_bytes(bytes, order));
            let numbers: Option<_> = numbers.map(|it| it.map(converted)).collect();
            return numbers.ok_or(format!("a block of numbers of {size} bytes each"));
        }
        let Some(separator) = self.list.as_deref().map(str::trim) else {
            let listed: Vec<Option<f64>> =
                serde_json::from_str(found.text).map_err(|_| "a list of numbers in JSON")?;
            let numbers = listed.into_iter().map(|it| it.unwrap_or(f64::NAN));
            return Ok(numbers.map(converted).collect());
        };
        let item = |text: &str| {
            let native = self.native(&Found::whole(text.trim()));
            native
                .map(converted)
                .map_err(|_| "a list of numbers".to_owned())
        };
        match separator {
            "" => found.text.split_whitespace().map(item).collect(),
            // Some instruments put the separator after the last number too.
            _ => found.text.split_terminator(separator).map(item).collect(),
        }
    }

    /// The text to which the pattern applies. None if the reply says that there is no value.
    fn pointed_text<'a>(&self, reply: &'a Reply) -> Result<Option<Cow<'a, str>>, String> {
        let Some(mut text) = reply.text.as_deref().map(Cow::from) else {
            return Ok(None);
        };
        if let Some(pointer) = &self.pointer {
            let document: Value = serde_json::from_str(&text).map_err(|_| "JSON")?;
            match document.pointer(pointer) {
                Some(Value::Null) => return Ok(None),
                Some(found) => text = plain(found).into_owned().into(),
                None => return Err(format!("JSON with a value at {pointer:?}")),
            }
        }
        if self.decimal_comma {
            text = with_decimal_points(&text).into();
        }
        Ok(Some(text))
    }

    /// Whether the reply holds a number in something else than decimal digits.
    fn is_coded(&self) -> bool {
        self.hex || self.binary.is_some()
    }

    fn locate<'a>(&self, reply: &'a str) -> Result<Found<'a>, String> {
        match &self.reply {
            Some(pattern) => (pattern.find(reply)).ok_or_else(|| format!("{:?}", pattern.written)),
            None => Ok(Found::whole(reply)),
        }
    }

    /// Refuses a reply in which a wildcard may have taken a part of the value, or left too much.
    fn rule_out_doubt(&self, kind: Kind, found: &Found) -> Result<(), String> {
        let Some(Pattern { written, .. }) = &self.reply else {
            return Ok(());
        };
        let is_in_doubt = match kind {
            _ if self.is_coded() || self.format == Some(Format::Hex16) => false,
            Kind::Number | Kind::Integer => found.splits_a_number(),
            _ => self.words.is_empty() && found.could_start_later,
        };
        if is_in_doubt {
            return Err(format!(
                "{written:?} in one way only; in place of `{{*}}`, say what stands next to the \
                 value, with `{{word}}`, `{{number}}`, `{{sign}}` or `{{*:WIDTH}}`"
            ));
        }
        Ok(())
    }

    /// The value whose word this is. A number is the same word however it is written.
    fn meaning(&self, text: &str) -> Result<&str, String> {
        let only = |is_it: &dyn Fn(&str) -> bool| {
            let has_it = |entry: &Value| spellings(entry).iter().any(|word| is_it(&plain(word)));
            let mut values = self.words.iter().filter(|(_, entry)| has_it(entry));
            let first = values.next().map(|(value, _)| value.as_str());
            first.filter(|_| values.next().is_none())
        };
        let value = only(&|word| word == text).or_else(|| only(&|word| is_same_number(word, text)));
        value.ok_or_else(|| {
            let words = self.words.values().flat_map(spellings).map(plain);
            format!("one of {:?}", Vec::from_iter(words))
        })
    }

    /// The number as the instrument gives it.
    fn native(&self, found: &Found) -> Result<f64, String> {
        let native = self.with_all_bits(found)?;
        match self.bits {
            Some(mask) if is_whole(native) => Ok((native as i64 & i64::from(mask)) as f64),
            Some(_) => Err("a whole number".into()),
            None => Ok(native),
        }
    }

    fn with_all_bits(&self, found: &Found) -> Result<f64, String> {
        let text = found.text;
        let native = if let Some(format) = self.binary {
            let bytes = match self.hex {
                true => hex::decode(text).ok(),
                false => from_latin1(found.untrimmed),
            };
            let order = self.byte_order.unwrap_or_default();
            let size = format.size().unwrap_or_default();
            (bytes.and_then(|bytes| format.read_bytes(&bytes, order)))
                .ok_or(format!("a number of {size} bytes"))?
        } else if self.format == Some(Format::Hex16) {
            let bits = u16::from_str_radix(text, 16).map_err(|_| "a hexadecimal number")?;
            bits.cast_signed().into()
        } else if self.hex {
            let digits = text.strip_prefix("0x").unwrap_or(text);
            let whole = u64::from_str_radix(digits, 16).ok();
            let whole = whole.filter(|whole| *whole as f64 <= MAX_SAFE_INTEGER as f64);
            whole.ok_or("a hexadecimal number")? as f64
        } else {
            number(text).ok_or("a number")?
        };
        match found.is_negative {
            true if native < 0.0 => Err("a number with one sign".into()),
            true => Ok(0.0 - native),
            false => Ok(native),
        }
    }

    fn quantity(&self, found: &Found) -> Result<f64, String> {
        Ok(usable(self.native(found)?, self.unit_factor(found)?))
    }

    /// How many of the declared unit the reply's unit is, if it names one.
    fn unit_factor(&self, found: &Found) -> Result<Option<f64>, String> {
        let unknown = || format!("in one of {:?}", Vec::from_iter(self.units.keys()));
        let factor = |unit| self.units.get(unit).copied().ok_or_else(unknown);
        found.unit.map(factor).transpose()
    }
}

/// NaN for an overload.
fn usable(native: f64, unit_factor: Option<f64>) -> f64 {
    match native.abs() < OVERLOAD {
        true => unit_factor.map_or(native, |factor| multiply(native, factor)),
        false => f64::NAN,
    }
}

pub fn is_whole(number: f64) -> bool {
    number.fract() == 0.0 && number.abs() <= MAX_SAFE_INTEGER as f64
}
