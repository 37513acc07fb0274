//! Writing a value as an instrument spells it. Nothing is rounded.

use serde_json::Value;

use super::decimal::{Decimal, divide};
use super::extraction::spellings;
use super::notation::latin1;
use super::{Encoded, Field, plain};

/// An instrument with a short buffer would act on the start of a longer number.
pub const MAX_NUMBER_CHARS: usize = 32;
const MAX_TEXT_CHARS: usize = 256;
const HARMLESS: &str = "_-+.";

impl Field {
    /// What stands for a boolean or a text in a command. An error says why there is nothing.
    pub fn write_word(&self, value: &Value) -> Result<Encoded, String> {
        let words = match self.set_words.is_empty() {
            true => &self.words,
            false => &self.set_words,
        };
        let word = match value {
            Value::Bool(on) if words.is_empty() && self.is_shaped() => u8::from(*on).into(),
            Value::Bool(on) if words.is_empty() => {
                let (text, value) = (u8::from(*on).to_string(), value.clone());
                return Ok(Encoded { text, value });
            }
            Value::String(text) if words.is_empty() => self.free_text(text)?.into(),
            Value::Bool(_) | Value::String(_) => {
                let word = words
                    .get(&*plain(value))
                    .and_then(|it| spellings(it).first());
                let unknown = || format!("is not one of {:?}", Vec::from_iter(words.keys()));
                word.ok_or_else(unknown)?.clone()
            }
            _ => return Err("is not a single value".into()),
        };
        match word.as_f64() {
            Some(code) if self.is_shaped() => self.write_number(Decimal::of(code)),
            _ => Ok(Encoded {
                text: plain(&word).into_owned(),
                value: word,
            }),
        }
    }

    /// Whether a number is written in a way that JSON does not have.
    fn is_shaped(&self) -> bool {
        let is_coded = self.hex || self.binary.is_some();
        is_coded || self.width.is_some() || self.plus || self.exponent || self.decimal_comma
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

    /// What stands for a number, which is in the instrument's units already.
    pub fn write_number(&self, native: Decimal) -> Result<Encoded, String> {
        let digits = self.in_digits(native)?;
        if digits.len() > MAX_NUMBER_CHARS {
            return Err(format!(
                "needs more than {MAX_NUMBER_CHARS} characters; round it first"
            ));
        }
        let text = self.shaped(&digits)?;
        let value = match self.is_shaped() {
            true => text.as_str().into(),
            false => digits.parse().map_err(|_| "is not a number")?,
        };
        Ok(Encoded { text, value })
    }

    /// The number with the profile's `digits`, `decimals` and `exponent`.
    fn in_digits(&self, native: Decimal) -> Result<String, String> {
        let too_many = |most| format!("has more than {most} significant digits; round it first");
        if let Some(most) = self.digits.map(usize::from)
            && native.significant_digits() > most
        {
            return Err(too_many(most));
        }
        let (written, power) = match self.exponent {
            true => native.scientific(),
            false => (native, 0),
        };
        let mut decimals = self.decimals.map_or(written.decimals(), usize::from);
        if written.decimals() > decimals && self.exponent {
            return Err(too_many(decimals + 1));
        }
        if written.decimals() > decimals {
            let step = divide(0.1f64.powi(decimals as i32), self.scale.unwrap_or(1.0)).abs();
            return Err(format!(
                "is finer than the instrument's step of {step}; round it first"
            ));
        }
        // The instrument would count trailing zeros among its digits.
        if self.digits.is_some() && !self.exponent {
            decimals = written.decimals();
        }
        let text = written.with_decimals(decimals);
        Ok(match self.exponent {
            true => format!("{text}E{power:+03}"),
            false => text,
        })
    }

    /// Those digits as bytes, in hexadecimal, or with the profile's sign, mark and padding.
    fn shaped(&self, digits: &str) -> Result<String, String> {
        let native: f64 = digits.parse().map_err(|_| "is not a number")?;
        if let Some(format) = self.binary {
            let bytes = format.to_bytes(native, self.byte_order.unwrap_or_default());
            let bytes = bytes.map_err(|why| format!("does not fit: {why}"))?;
            return Ok(match self.hex {
                true => hex::encode_upper(bytes),
                false => latin1(&bytes),
            });
        }
        let (sign, magnitude) = match digits.strip_prefix('-') {
            Some(magnitude) => ("-", magnitude),
            None => (if self.plus { "+" } else { "" }, digits),
        };
        let magnitude = if self.hex {
            let whole = digits.parse::<u64>().map_err(|_| {
                format!(
                    "would be sent as {digits}, and hexadecimal digits hold no sign or fraction"
                )
            })?;
            format!("{whole:X}")
        } else if self.decimal_comma {
            magnitude.replace('.', ",")
        } else {
            magnitude.to_owned()
        };
        let length = sign.len() + magnitude.len();
        let width = self.width.map_or(length, usize::from);
        let missing = width.checked_sub(length).ok_or_else(|| {
            format!("would be sent as {sign}{magnitude}, and only {width} characters fit")
        })?;
        Ok(match self.pad {
            Some(' ') => format!("{}{sign}{magnitude}", " ".repeat(missing)),
            _ => format!("{sign}{}{magnitude}", "0".repeat(missing)),
        })
    }
}
