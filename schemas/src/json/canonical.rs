//! RFC 8785 in one pass.
//!
//! A [`Value`] keeps its keys sorted, and `serde_json` escapes strings as the RFC does. That leaves
//! the numbers. The general canonicaliser buffers and sorts every object.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::Formatter;
use serde_json::{Serializer, Value};

pub fn canonical_value(value: &Value) -> String {
    let mut text = Vec::with_capacity(256);
    let written = match is_in_order(value) {
        true => value.serialize(&mut Serializer::with_formatter(&mut text, Doubles)),
        false => serde_json_canonicalizer::to_writer(value, &mut text),
    };
    written.expect("a JSON value has a canonical form");
    String::from_utf8(text).expect("JSON is UTF-8")
}

/// The RFC sorts by UTF-16. That is the order of the bytes, but for characters past U+FFFF.
fn is_in_order(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().all(is_in_order),
        Value::Object(members) => {
            let is_plain = |key: &String| key.is_ascii() || key.chars().all(|c| c.len_utf16() == 1);
            members.keys().is_sorted()
                && (members.iter()).all(|(key, member)| is_plain(key) && is_in_order(member))
        }
        _ => true,
    }
}

/// Writes every number as JavaScript writes a double.
struct Doubles;

impl Formatter for Doubles {
    fn write_i64<W: ?Sized + Write>(&mut self, to: &mut W, number: i64) -> io::Result<()> {
        self.write_f64(to, number as f64)
    }

    fn write_u64<W: ?Sized + Write>(&mut self, to: &mut W, number: u64) -> io::Result<()> {
        self.write_f64(to, number as f64)
    }

    fn write_f64<W: ?Sized + Write>(&mut self, to: &mut W, number: f64) -> io::Result<()> {
        to.write_all(ryu_js::Buffer::new().format_finite(number).as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn value() -> impl Strategy<Value = Value> {
        let letters = "aB1\"\\/\0\n\u{1f}\u{7f}é\u{2028}\u{fb33}\u{1f600}".chars();
        let text = prop::collection::vec(prop::sample::select(Vec::from_iter(letters)), 0..4);
        let text = text.prop_map(String::from_iter);
        let leaf = prop_oneof![
            any::<Option<bool>>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            any::<u64>().prop_map(Value::from),
            any::<f64>().prop_map(Value::from),
            text.clone().prop_map(Value::from),
        ];
        leaf.prop_recursive(3, 24, 5, move |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..5).prop_map(Value::from),
                prop::collection::vec((text.clone(), inner), 0..5).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 2000,
            rng_seed: RngSeed::Fixed(8785),
            ..ProptestConfig::default()
        })]

        #[test]
        fn it_writes_what_the_general_canonicaliser_writes(value in value()) {
            let expected = serde_json_canonicalizer::to_string(&value).unwrap();
            prop_assert_eq!(canonical_value(&value), expected);
        }
    }
}
