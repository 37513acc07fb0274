//! One value in a unit's tables, and the requests that read and write it.

use serde_json::Value;
use tokio_modbus::{Request, Response};

use super::{Numbering, Settings, WordOrder};
use crate::wire::{Format, Outgoing};

/// What one request can read.
const MAX_REGISTERS: u16 = 125;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Table {
    Coil,
    Discrete,
    Input,
    Holding,
}

#[derive(Clone, Copy, Debug)]
pub struct Point {
    table: Table,
    /// As it goes on the wire.
    address: u16,
    format: Format,
    /// One bit of a register, from 0 for the lowest.
    bit: Option<u8>,
    /// For an array: how many values follow each other.
    count: Option<u16>,
    is_low_first: bool,
}

impl Point {
    pub fn parse(text: &str, format: Option<Format>, settings: &Settings) -> Result<Self, String> {
        let malformed = "write `holding`, `input`, `coil` or `discrete` and a number, \
                         such as \"holding 40\" or \"input 7 bit 0\"";
        let mut count = None;
        let (table, number, bit) = match *Vec::from_iter(text.split_whitespace()) {
            [table, number] => (table, number, None),
            [table @ ("holding" | "input"), number, "count", written] => {
                let counted = written.parse().ok().filter(|count| *count > 0);
                count = Some(counted.ok_or("write how many values follow each other")?);
                (table, number, None)
            }
            [table @ ("holding" | "input"), number, "bit", bit] => {
                let bit = bit.parse().ok().filter(|bit| *bit < 16);
                (
                    table,
                    number,
                    Some(bit.ok_or("a register has the bits 0 to 15")?),
                )
            }
            _ => return Err(malformed.into()),
        };
        let (table, lead) = match table {
            "coil" => (Table::Coil, '0'),
            "discrete" => (Table::Discrete, '1'),
            "input" => (Table::Input, '3'),
            "holding" => (Table::Holding, '4'),
            _ => return Err(malformed.into()),
        };
        let is_bit = bit.is_some() || matches!(table, Table::Coil | Table::Discrete);
        let format = match format {
            None | Some(Format::Boolean) if is_bit => Format::Boolean,
            Some(format) if !is_bit && width(format).is_some() => format,
            _ if is_bit => return Err("a bit has no type; remove `as`".into()),
            _ => {
                let types = "int16, uint16, int32, uint32, float32 or float64";
                return Err(format!("say with `as` what the register holds: {types}"));
            }
        };
        let point = Self {
            table,
            address: address(number, lead, settings.numbering)?,
            format,
            bit,
            count,
            is_low_first: settings.word_order == Some(WordOrder::LowFirst),
        };
        if point.words() > MAX_REGISTERS {
            return Err(format!(
                "one request reads at most {MAX_REGISTERS} registers"
            ));
        }
        if width(format) > Some(1) && settings.word_order.is_none() {
            return Err(
                "this value spans registers, and makers differ on their order; \
                 add `word_order = \"high_first\"` or `\"low_first\"` to `[modbus]`"
                    .into(),
            );
        }
        let last = point.address.checked_add(point.words() - 1);
        last.map(|_| point)
            .ok_or("it would end past the last register".into())
    }

    fn words(self) -> u16 {
        (width(self.format).unwrap_or(1)).saturating_mul(self.count.unwrap_or(1))
    }

    pub fn check_writable(self) -> Result<(), String> {
        let is_writable = matches!(self.table, Table::Coil | Table::Holding)
            && self.bit.is_none()
            && self.count.is_none();
        let message = "only a coil or a whole holding register can be written";
        is_writable.then_some(()).ok_or(message.into())
    }

    pub fn read(self) -> Request<'static> {
        match self.table {
            Table::Coil => Request::ReadCoils(self.address, 1),
            Table::Discrete => Request::ReadDiscreteInputs(self.address, 1),
            Table::Input => Request::ReadInputRegisters(self.address, self.words()),
            Table::Holding => Request::ReadHoldingRegisters(self.address, self.words()),
        }
    }

    /// None if the response is not of the length that was asked for.
    pub fn decode(self, response: Response) -> Option<String> {
        let words = match response {
            Response::ReadCoils(bits) | Response::ReadDiscreteInputs(bits) => {
                let bit = bits.first().filter(|_| bits.len() <= 8)?;
                return Some(u8::from(*bit).to_string());
            }
            Response::ReadInputRegisters(words) | Response::ReadHoldingRegisters(words) => words,
            _ => return None,
        };
        if words.len() != usize::from(self.words()) {
            return None;
        }
        let values = words.chunks(width(self.format).unwrap_or(1).into());
        let mut texts = values.map(|words| self.text_of(words.to_vec()));
        if self.count.is_none() {
            return texts.next();
        }
        // JSON has null for a float that is not finite.
        let numbers: Value = texts.map(|text| text.parse::<f64>().ok()).collect();
        Some(numbers.to_string())
    }

    fn text_of(self, mut words: Vec<u16>) -> String {
        if self.is_low_first {
            words.reverse();
        }
        let bits = (words.iter()).fold(0u64, |bits, word| bits << 16 | u64::from(*word));
        match (self.bit, self.format) {
            (Some(bit), _) => (bits >> bit & 1).to_string(),
            (_, Format::Int16) => (bits as i16).to_string(),
            (_, Format::Int32) => (bits as i32).to_string(),
            (_, Format::Float32) => f32::from_bits(bits as u32).to_string(),
            (_, Format::Float64) => f64::from_bits(bits).to_string(),
            _ => bits.to_string(),
        }
    }

    /// The request, and the response by which the unit confirms it.
    pub fn write(
        self,
        order: &Outgoing,
        settings: &Settings,
    ) -> Result<(Request<'static>, Response), String> {
        let value = order.value.as_ref().ok_or("there is no value to write")?;
        let (at, number) = (self.address, self.format.hold(value)?);
        let bits = match self.format {
            Format::Float32 => (number as f32).to_bits().into(),
            Format::Float64 => number.to_bits(),
            _ => (number as i64).cast_unsigned(),
        };
        let mut words: Vec<_> = (0..self.words())
            .map(|n| (bits >> (16 * n)) as u16)
            .collect();
        if !self.is_low_first {
            words.reverse();
        }
        Ok(match (self.table, settings.write_multiple, &*words) {
            (Table::Coil, false, _) => (
                Request::WriteSingleCoil(at, bits == 1),
                Response::WriteSingleCoil(at, bits == 1),
            ),
            (Table::Coil, true, _) => (
                Request::WriteMultipleCoils(at, vec![bits == 1].into()),
                Response::WriteMultipleCoils(at, 1),
            ),
            (_, false, &[word]) => (
                Request::WriteSingleRegister(at, word),
                Response::WriteSingleRegister(at, word),
            ),
            _ => (
                Request::WriteMultipleRegisters(at, words.into()),
                Response::WriteMultipleRegisters(at, self.words()),
            ),
        })
    }
}

/// In registers, of the formats that registers hold.
fn width(format: Format) -> Option<u16> {
    match format {
        Format::Int16 | Format::Uint16 => Some(1),
        Format::Int32 | Format::Uint32 | Format::Float32 => Some(2),
        Format::Float64 => Some(4),
        _ => None,
    }
}

/// `lead` is the digit with which the 40001 notation names the table.
fn address(written: &str, lead: char, numbering: Option<Numbering>) -> Result<u16, String> {
    let (digits, first) = match numbering {
        Some(Numbering::Modicon) => {
            let digits = written
                .strip_prefix(lead)
                .filter(|it| matches!(it.len(), 4 | 5));
            let message =
                format!("with `from_40001` this table starts at {lead}0001 or {lead}00001");
            (digits.ok_or(message)?, 1)
        }
        Some(Numbering::FromOne) => (written, 1),
        _ => (written, 0),
    };
    let number = match written.strip_prefix("0x") {
        Some(hex) if numbering != Some(Numbering::Modicon) => u32::from_str_radix(hex, 16),
        _ => digits.parse(),
    };
    let address = number
        .ok()
        .and_then(|n| u16::try_from(n.checked_sub(first)?).ok());
    address.ok_or(format!(
        "`{written}` is no register in this profile's `numbering`"
    ))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::wire::Message;

    fn settings(keys: &str) -> Settings {
        toml::from_str(&format!("unit = 1\n{keys}")).unwrap()
    }

    #[test]
    fn a_float_is_read_in_the_word_order_that_the_profile_states() {
        let read = |order: &str| {
            let settings = settings(&format!("numbering = 'from_0'\n{order}"));
            let point = Point::parse("input 0", Some(Format::Float32), &settings)?;
            Ok::<_, String>(point.decode(Response::ReadInputRegisters(vec![0x8300, 0x4609])))
        };
        assert_eq!(read("word_order = 'low_first'"), Ok(Some("8800.75".into())));
        assert_ne!(
            read("word_order = 'high_first'"),
            Ok(Some("8800.75".into()))
        );
        assert!(read("").unwrap_err().contains("word_order"));
    }

    #[test]
    fn a_register_s_number_means_what_the_profile_says() {
        for (numbering, written, on_wire) in [
            ("from_40001", "holding 40001", Some(0)),
            ("from_40001", "holding 465536", Some(65535)),
            ("from_40001", "input 30011", Some(10)),
            ("from_40001", "input 40001", None),
            ("from_40001", "holding 40000", None),
            ("from_40001", "holding 41", None),
            ("from_0", "holding 40001", Some(40001)),
            ("from_0", "holding 0x10", Some(16)),
            ("from_0", "holding 65536", None),
            ("from_1", "holding 1", Some(0)),
            ("from_1", "holding 0", None),
        ] {
            let settings = settings(&format!("numbering = '{numbering}'"));
            let point = Point::parse(written, Some(Format::Uint16), &settings);
            assert_eq!(
                point.ok().map(|it| it.address),
                on_wire,
                "{numbering} {written}"
            );
        }
    }

    #[test]
    fn what_is_written_reads_back_as_itself_or_is_refused() {
        let message: Message = serde_json::from_value(json!("holding 0")).unwrap();
        let round_trip = |format, value: Value, word_order: &str| {
            let settings = settings(&format!(
                "numbering = 'from_0'\nword_order = '{word_order}'"
            ));
            let point = Point::parse("holding 0", Some(format), &settings).unwrap();
            let mut order = message.order(None, &|_| Err(String::new())).unwrap();
            order.value = Some(value);
            let words = match point.write(&order, &settings).ok()?.0 {
                Request::WriteSingleRegister(_, word) => vec![word],
                Request::WriteMultipleRegisters(_, words) => words.into(),
                other => panic!("{other:?}"),
            };
            point.decode(Response::ReadHoldingRegisters(words))
        };
        for (format, value, is_held) in [
            (Format::Int16, json!(-32768), true),
            (Format::Int16, json!(32768), false),
            (Format::Uint16, json!(-1), false),
            (Format::Uint16, json!(1.5), false),
            (Format::Int32, json!(-70000), true),
            (Format::Uint32, json!(4294967295u32), true),
            (Format::Float32, json!(0.1), true),
            (Format::Float32, json!(0.123456789), false),
            (Format::Float64, json!(0.123456789), true),
        ] {
            for order in ["high_first", "low_first"] {
                let expected = is_held.then(|| value.to_string());
                assert_eq!(round_trip(format, value.clone(), order), expected);
            }
        }
    }
}
