use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn recanonicalised(text: &str) -> String {
    canonical(&serde_json::from_str::<Value>(text).unwrap())
}

#[test]
fn numbers_that_would_be_rounded_are_refused() {
    for number in [
        "9007199254740992",
        "-9007199254740993",
        "123456789012345678901234567890",
        "9007199254740993.0",
        "0.123456789012345678901",
        "1e-999",
    ] {
        let refusal = parse(format!("[{number}]").as_bytes());
        assert!(matches!(refusal, Err(JsonError::Unfaithful(_))), "{number}");
    }
}

#[test]
fn numbers_that_a_double_holds_are_accepted() {
    for number in [
        "9007199254740991",
        "0.10000000000000001",
        "1e18",
        "1e308",
        "-0.0",
        "0e5",
    ] {
        assert!(parse(number.as_bytes()).is_ok(), "{number}");
    }
    assert!(parse(br#"["9007199254740993 \" [[["]"#).is_ok());
}

#[test]
fn text_that_is_not_strict_json_is_a_syntax_error() {
    let texts = [
        r#"{"a":1,"\u0061":2}"#,
        "NaN",
        "1e999",
        "-",
        "{} {}",
        "\u{feff}{}",
        r#""\ud800""#,
        r#"{"$serde_json::private::RawValue":"1"}"#,
    ];
    for text in texts {
        assert!(
            matches!(parse(text.as_bytes()), Err(JsonError::Syntax(_))),
            "{text}"
        );
    }
}

#[test]
fn nesting_stops_at_the_limit() {
    let nested = |levels| "[".repeat(levels) + &"]".repeat(levels);
    assert_eq!(
        depth(&parse(nested(MAX_DEPTH).as_bytes()).unwrap()),
        MAX_DEPTH
    );
    assert!(matches!(
        parse(nested(MAX_DEPTH + 1).as_bytes()),
        Err(JsonError::TooDeep)
    ));
}

/// RFC 8785, sections 3.2.2 and 3.2.3.
#[test]
fn the_canonical_form_agrees_with_the_examples_of_rfc_8785() {
    let sample = r#"{
        "numbers": [333333333.33333329, 1E30, 4.50, 2e-3, 0.000000000000000000000000001],
        "string": "\u20ac$\u000F\u000aA'\u0042\u0022\u005c\\\"\/",
        "literals": [null, true, false]
    }"#;
    let expected = concat!(
        r#"{"literals":[null,true,false],"numbers":[333333333.3333333,1e+30,4.5,0.002,1e-27],"#,
        r#""string":"€$\u000f\nA'B\"\\\\\"/"}"#
    );
    assert_eq!(canonical(&parse(sample.as_bytes()).unwrap()), expected);

    let keys = r#"{"\u20ac":5,"\r":1,"\ufb33":7,"1":2,"\ud83d\ude00":6,"\u0080":3,"\u00f6":4}"#;
    let sorted = "{\"\\r\":1,\"1\":2,\"\u{80}\":3,\"ö\":4,\"€\":5,\"😀\":6,\"\u{fb33}\":7}";
    assert_eq!(recanonicalised(keys), sorted);
}

/// RFC 8785, appendix B.
#[test]
fn doubles_are_written_as_in_the_table_of_rfc_8785() {
    let table: [(u64, &str); 14] = [
        (0x0000000000000000, "0"),
        (0x8000000000000000, "0"),
        (0x0000000000000001, "5e-324"),
        (0x7fefffffffffffff, "1.7976931348623157e+308"),
        (0x4340000000000000, "9007199254740992"),
        (0x4430000000000000, "295147905179352830000"),
        (0x44b52d02c7e14af5, "9.999999999999997e+22"),
        (0x44b52d02c7e14af6, "1e+23"),
        (0x444b1ae4d6e2ef4f, "999999999999999900000"),
        (0x444b1ae4d6e2ef50, "1e+21"),
        (0x3eb0c6f7a0b5ed8c, "9.999999999999997e-7"),
        (0x3eb0c6f7a0b5ed8d, "0.000001"),
        (0xbecbf647612f3696, "-0.0000033333333333333333"),
        (0x43143ff3c1cb0959, "1424953923781206.2"),
    ];
    for (bits, expected) in table {
        assert_eq!(canonical(&f64::from_bits(bits)), expected);
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(8785),
        cases: 2000,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_strict_reader_recovers_every_canonical_document(
        double in prop_oneof![any::<f64>(), 1e15..1e22],
        text in ".{0,12}",
    ) {
        let written = canonical(&(double, text));
        let read = parse(respell_large_numbers(&written).as_bytes()).unwrap();
        prop_assert_eq!(canonical(&read), written);
    }
}
