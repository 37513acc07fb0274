//! Values as an instrument spells them. Nothing is guessed, and nothing sent is rounded.

use std::borrow::Cow;

use fabric_schemas::json::MAX_SAFE_INTEGER;
use serde_json::Value;

use super::{Encoded, Field, Format};
use crate::profile::Kind;

/// SCPI's "infinity". Its "not a number" is larger still.
const OVERLOAD: f64 = 9.9e37;
/// An instrument with a short buffer would act on the start of a longer number.
const MAX_NUMBER_CHARS: usize = 32;
const MAX_TEXT_CHARS: usize = 256;
const HARMLESS: &str = "_-+.";

/// A text without its quotes, and anything else as JSON.
pub fn plain(value: &Value) -> Cow<'_, str> {
    value
        .as_str()
        .map_or_else(|| value.to_string().into(), Cow::from)
}

/// A number is the same word however it is written.
fn is_word(word: &Value, text: &str) -> bool {
    plain(word) == text
        || word
            .as_f64()
            .is_some_and(|number| text.parse() == Ok(number))
}

impl Field {
    /// The value in a reply; null if the instrument says that it has none.
    /// An error says what was expected.
    pub fn interpret(&self, kind: Kind, reply: &str) -> Result<Value, String> {
        let document: Value;
        let reply = match &self.pointer {
            Some(pointer) => {
                document = serde_json::from_str(reply).map_err(|_| "JSON")?;
                match document.pointer(pointer) {
                    Some(Value::Null) => return Ok(Value::Null),
                    Some(found) => &*plain(found),
                    None => return Err(format!("JSON with a value at {pointer:?}")),
                }
            }
            None => reply,
        };
        let text = match &self.reply {
            Some(pattern) => (pattern.value(reply)).ok_or_else(|| format!("{:?}", pattern.written)),
            None => Ok(reply),
        }?;
        if !self.words.is_empty() {
            let Some((value, _)) = self.words.iter().find(|(_, word)| is_word(word, text)) else {
                let words = Vec::from_iter(self.words.values().map(plain));
                return Err(format!("one of {words:?}"));
            };
            return Ok(match kind {
                Kind::Boolean => (value == "true").into(),
                _ => value.as_str().into(),
            });
        }
        match kind {
            Kind::String => Ok(text.into()),
            Kind::Boolean => match text.to_ascii_uppercase().as_str() {
                "1" | "+1" | "ON" | "TRUE" => Ok(true.into()),
                "0" | "+0" | "OFF" | "FALSE" => Ok(false.into()),
                _ => Err("1, 0, ON, OFF, TRUE or FALSE".into()),
            },
            Kind::Number | Kind::Integer => {
                let native: f64 = match self.format {
                    Some(Format::Hex16) => u16::from_str_radix(text, 16)
                        .map(|bits| bits.cast_signed().into())
                        .map_err(|_| "a hexadecimal number")?,
                    _ => text.parse().map_err(|_| "a number")?,
                };
                if native.is_nan() || native.abs() >= OVERLOAD {
                    return Ok(Value::Null);
                }
                let native = self
                    .offset
                    .map_or(native, |offset| subtract(native, offset));
                let number = self.scale.map_or(native, |scale| divide(native, scale));
                let whole = number.fract() == 0.0 && number.abs() <= MAX_SAFE_INTEGER as f64;
                match kind {
                    Kind::Integer if whole => Ok((number as i64).into()),
                    Kind::Integer => Err("a whole number".into()),
                    _ => Ok(number.into()),
                }
            }
        }
    }

    /// What stands for `value` in a command. An error says why there is nothing.
    pub fn spell(&self, value: &Value) -> Result<Encoded, String> {
        let (text, value) = match value {
            Value::Bool(on) if self.words.is_empty() => (u8::from(*on).to_string(), value.clone()),
            Value::String(text) if self.words.is_empty() => (self.free_text(text)?, value.clone()),
            Value::Bool(_) | Value::String(_) => {
                let unknown = || format!("is not one of {:?}", Vec::from_iter(self.words.keys()));
                let word = self.words.get(&*plain(value)).ok_or_else(unknown)?;
                (plain(word).into_owned(), word.clone())
            }
            other => {
                let text = self.number(other.as_f64().ok_or("is not a single value")?)?;
                let native = text.parse().map_err(|_| "is not a number")?;
                (text, native)
            }
        };
        Ok(Encoded { text, value })
    }

    /// Lets a caller's text through only if each character is on an allow-list. A deny-list would
    /// miss some instrument's command separator.
    fn free_text(&self, text: &str) -> Result<String, String> {
        let marks = format!("{HARMLESS}{}", self.also_allow);
        let passes = |c: char| c.is_ascii_alphanumeric() || marks.contains(c);
        if let Some(c) = text.chars().find(|c| !passes(*c)) {
            return Err(format!(
                "holds {c:?}; only ASCII letters, digits and {marks:?} can be sent"
            ));
        }
        if !(1..=MAX_TEXT_CHARS).contains(&text.chars().count()) {
            return Err(format!("must have 1 to {MAX_TEXT_CHARS} characters"));
        }
        Ok(text.into())
    }

    fn number(&self, number: f64) -> Result<String, String> {
        let native = Decimal::of(number).times(Decimal::of(self.scale.unwrap_or(1.0)));
        let too_long =
            || format!("{number:e} needs more than {MAX_NUMBER_CHARS} characters; round it first");
        let native = match self.offset {
            Some(offset) => native.plus(Decimal::of(offset)).ok_or_else(too_long)?,
            None => native,
        };
        let decimals = self.decimals.map_or(native.decimals(), usize::from);
        if native.decimals() > decimals {
            let step = divide(0.1f64.powi(decimals as i32), self.scale.unwrap_or(1.0));
            return Err(format!(
                "{number} is finer than the instrument's step of {step}; round it first"
            ));
        }
        let text = native.with_decimals(decimals);
        if text.len() > MAX_NUMBER_CHARS {
            return Err(too_long());
        }
        Ok(text)
    }
}

/// The quotient without the noise of binary division in its last digits.
fn divide(native: f64, scale: f64) -> f64 {
    let quotient = native / scale;
    format!("{quotient:.14e}").parse().unwrap_or(quotient)
}

/// The difference of the two as they are written, so that 293.25 less 273.15 is 20.1.
fn subtract(native: f64, offset: f64) -> f64 {
    let exact = Decimal::of(native).plus(Decimal::of(-offset));
    let exact = exact.and_then(|it| format!("{}e{}", it.digits, it.exponent).parse().ok());
    exact.unwrap_or(native - offset)
}

/// `digits × 10^exponent`. Two doubles' shortest spellings multiply exactly in it.
#[derive(Clone, Copy)]
struct Decimal {
    digits: i128,
    exponent: i32,
}

impl Decimal {
    fn of(finite: f64) -> Self {
        let shortest = format!("{finite:e}");
        let parts = shortest.split_once('e').and_then(|(mantissa, exponent)| {
            let decimals = mantissa.split_once('.').map_or(0, |(_, tail)| tail.len());
            Some(Self {
                digits: mantissa.replace('.', "").parse().ok()?,
                exponent: exponent.parse::<i32>().ok()? - decimals as i32,
            })
        });
        parts.expect("JSON's numbers and a checked scale are finite")
    }

    fn times(self, other: Self) -> Self {
        Self::shortest(self.digits * other.digits, self.exponent + other.exponent)
    }

    /// None if the sum has too many digits.
    fn plus(self, other: Self) -> Option<Self> {
        let exponent = self.exponent.min(other.exponent);
        let aligned = |it: Self| {
            let factor = 10i128.checked_pow(it.exponent.abs_diff(exponent))?;
            it.digits.checked_mul(factor)
        };
        Some(Self::shortest(
            aligned(self)?.checked_add(aligned(other)?)?,
            exponent,
        ))
    }

    fn shortest(mut digits: i128, exponent: i32) -> Self {
        let mut exponent = if digits == 0 { 0 } else { exponent };
        while exponent < 0 && digits % 10 == 0 {
            (digits, exponent) = (digits / 10, exponent + 1);
        }
        Self { digits, exponent }
    }

    fn decimals(self) -> usize {
        self.exponent.min(0).unsigned_abs() as usize
    }

    /// `decimals` is at least the number's own.
    fn with_decimals(self, decimals: usize) -> String {
        let zeros = decimals.saturating_add_signed(self.exponent as isize);
        let digits = format!("{}{}", self.digits.abs(), "0".repeat(zeros));
        let digits = format!("{digits:0>width$}", width = decimals + 1);
        let (whole, fraction) = digits.split_at(digits.len() - decimals);
        let sign = if self.digits < 0 { "-" } else { "" };
        let point = if decimals > 0 { "." } else { "" };
        format!("{sign}{whole}{point}{fraction}")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn field(keys: &str) -> Field {
        toml::from_str(keys).unwrap()
    }

    #[test]
    fn a_number_is_spelled_exactly_and_without_an_exponent() {
        for (keys, number, text) in [
            ("", 1e-7, "0.0000001"),
            ("", -1200.0, "-1200"),
            ("", -0.0, "0"),
            ("", 0.1 + 0.2, "0.30000000000000004"),
            ("decimals = 2", 40.5, "40.50"),
            ("decimals = 2", 0.0, "0.00"),
            ("scale = 3", 0.1, "0.3"),
            ("offset = 273.15", 20.1, "293.25"),
            ("scale = 0.16\noffset = 4", -25.0, "0"),
            ("scale = 0.06\ndecimals = 1", 50.0, "3.0"),
            ("scale = 1000\ndecimals = 0", 1.001, "1001"),
        ] {
            assert_eq!(field(keys).spell(&json!(number)).unwrap().text, text);
        }
    }

    #[test]
    fn every_spelled_number_reads_back_as_itself() {
        let mut bits = 7u64;
        for _ in 0..10_000 {
            bits = bits.wrapping_mul(6364136223846793005).wrapping_add(1);
            let number = (bits as i64) as f64 / 10f64.powi((bits % 24) as i32);
            let text = Field::default().spell(&json!(number)).unwrap().text;
            assert_eq!(text.parse(), Ok(number));
        }
    }

    #[test]
    fn a_number_that_would_have_to_be_rounded_is_refused() {
        let refusal = field("decimals = 2").spell(&json!(79.999)).unwrap_err();
        assert!(refusal.contains("step of 0.01;"), "{refusal}");
        assert!(field("").spell(&json!(1e-300)).is_err());
        assert!(field("").spell(&json!(1e300)).is_err());
    }

    #[test]
    fn a_reading_is_never_guessed() {
        let read = |keys, kind, reply| field(keys).interpret(kind, reply).ok();
        assert_eq!(read("", Kind::Number, "+1.5E+00"), Some(json!(1.5)));
        assert_eq!(read("scale = 0.1", Kind::Number, "0.3"), Some(json!(3.0)));
        assert_eq!(read("", Kind::Integer, "+3.0E0"), Some(json!(3)));
        assert_eq!(read("", Kind::Number, "-INF"), Some(Value::Null));
        assert_eq!(read("", Kind::Number, "23,4"), None);
        assert_eq!(read("", Kind::Integer, "3.5"), None);
        assert_eq!(read("", Kind::Boolean, "ERR 1"), None);
        let kelvin = "offset = 273.15\npointer = '/t'";
        assert_eq!(
            read(kelvin, Kind::Number, r#"{"t":293.25}"#),
            Some(json!(20.1))
        );
        assert_eq!(
            read(kelvin, Kind::Number, r#"{"t":null}"#),
            Some(Value::Null)
        );
        assert_eq!(read(kelvin, Kind::Number, r#"{"T":293}"#), None);
        assert_eq!(
            read("as = 'hex16'", Kind::Integer, "f858"),
            Some(json!(-1960))
        );
        let words = "words = { true = '2', false = '0' }";
        assert_eq!(read(words, Kind::Boolean, "2"), Some(json!(true)));
        assert_eq!(read(words, Kind::Boolean, "1"), None);
    }
}
