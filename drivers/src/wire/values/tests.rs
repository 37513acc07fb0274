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

fn read(keys: &str, kind: Kind, reply: &str) -> Option<Value> {
    field(keys).interpret(kind, reply).ok()
}

/// Each row: a pattern, a reply, and the number in it.
fn assert_numbers(keys: &str, rows: &[(&str, &str, Option<f64>)]) {
    for (pattern, reply, number) in rows {
        let value = read(&format!("reply = {pattern:?}\n{keys}"), Kind::Number, reply);
        assert_eq!(value, number.map(Value::from), "{pattern} on {reply}");
    }
}

#[test]
fn a_pattern_must_fit_the_whole_reply() {
    assert_numbers(
        "",
        &[
            ("P= {value} mW", "P=   12.5 mW", Some(12.5)),
            ("P={value} mW", "P=12.5 mW overload", None),
            ("{*};{value};{*}", "1.5;0;1", Some(0.0)),
            ("*{{{value}}}", "*{7}", Some(7.0)),
            ("T.{value}", "Tx1", None),
            ("S {S|D} {value} g", "S D   1.5 g", Some(1.5)),
            ("S {S|D} {value} g", "S I   1.5 g", None),
            ("{value}{K|}", "20.000000K", Some(20.0)),
            ("{value}{K|}", "20.5", Some(20.5)),
            ("{value}{K|}", "20.5C", None),
            (
                "{word} {number} {value:number}{*}",
                "A -1.5 +2.5E1x",
                Some(25.0),
            ),
            ("{hex 02 20}{value}", "\u{2} 7", Some(7.0)),
            ("{hex 02 20}{value}", "\u{2}\t7", None),
        ],
    );
    let either = "reply = ['T={value}', '{value} C']";
    assert_eq!(read(either, Kind::Number, "3 C"), Some(json!(3.0)));
}

#[test]
fn a_wildcard_never_takes_a_sign_or_a_part_of_a_number() {
    assert_numbers(
        "",
        &[
            ("{*} {*} {value} g", "N -   12.5 g", None),
            ("{word} {word} {value} g", "N -   12.5 g", None),
            ("{*} {value} g", "N -   12.5 g", Some(-12.5)),
            ("{*} {*} {value} g", "N +   12.5 g", Some(12.5)),
            ("{*}{value:4}", "T=-12.5", None),
            ("{*}{value:4}", "T=112.5", None),
            ("{*}{value:4}", "T=12.5", Some(12.5)),
            ("{value:4}{*}", "1.25E-3", None),
            ("{value}.{*}", "12.7", None),
            ("{*}-{value}", "ID-5", Some(5.0)),
            ("{*} {*} {value}", "IDLE -- 40", Some(40.0)),
            ("{sign}g {value}", "-g 2", Some(-2.0)),
            ("{sign}g {value}", "-g -2", None),
            ("{word}{sign} g {value}", "N- g 2", None),
            ("{word}{sign} g {value}", "N+ g 2", Some(2.0)),
            ("{value} {word}{sign}", "2 g-", None),
            ("{value} {word}{sign}", "2 g", Some(2.0)),
            ("{value:number}{*}", "1.2.3", None),
            ("{value:number}{*}", "1..2", None),
            ("{value:number}{*}", "1.2. Done", Some(1.2)),
            ("{value}{sign:P|N}", "25N", Some(-25.0)),
        ],
    );
}

#[test]
fn columns_of_fixed_widths_are_read_and_written() {
    assert_numbers(
        "scale = 100",
        &[
            ("{value:4}{*:5}", "100000300", Some(10.0)),
            ("{*:4}{value:4}{*:1}", "100000300", Some(0.3)),
            ("{*:4}{value:4}{*:1}", "10000300", None),
            ("{value:4}{*}", "100000300", Some(10.0)),
            ("{value:5}{*}", "10.0020.00", Some(0.1)),
            ("{*}{value:5}", "10.0020.00", Some(0.2)),
        ],
    );
}

#[test]
fn a_pattern_that_could_fit_in_two_ways_is_refused_with_the_fix() {
    for pattern in [
        "{*}{value:4}{*}",
        "{value}{*}",
        "T{*}{value} C",
        "{*}{K|}{value}",
    ] {
        let mistake = toml::from_str::<Field>(&format!("reply = '{pattern}'")).unwrap_err();
        assert!(mistake.message().contains("{*:4}{value:4}"), "{mistake}");
    }
}

#[test]
fn a_text_does_not_swallow_the_column_after_it() {
    let gas = |pattern: &str| {
        read(
            &format!("reply = '{pattern}'"),
            Kind::String,
            "A +1.0  Air MOV",
        )
    };
    assert_eq!(gas("A {*} {value}"), None);
    assert_eq!(gas("A {number} {value:word}{*}"), Some(json!("Air")));
    assert_eq!(gas("A {word} {value}"), Some(json!("Air MOV")));
}

#[test]
fn a_unit_in_the_reply_converts_its_number() {
    assert_numbers(
        "units = { 'ul/min' = 1, 'ml/min' = 1000 }",
        &[
            ("{value} {unit}", "500 ul/min", Some(500.0)),
            ("{value} {unit}", "1.5 ml/min", Some(1500.0)),
            ("{value} {unit}", "1.5 ml/hr", None),
            ("{value}{unit}", "1.1E-3ml/min", Some(1.1)),
            ("{value}{unit}", "1.1E-3", None),
        ],
    );
}

#[test]
fn any_spelling_of_a_number_is_that_number() {
    for one in ["1", "+1", "01", "1.", "+ 1.0", "+1.000000E+00", "0.1e1"] {
        assert_eq!(read("", Kind::Integer, one), Some(json!(1)));
        assert_eq!(read("", Kind::Boolean, one), Some(json!(true)));
        let words = "words = { low = '1', high = '2' }";
        assert_eq!(read(words, Kind::String, one), Some(json!("low")));
    }
    let flags = "words = { a = '01', b = '001' }";
    assert_eq!(read(flags, Kind::String, "001"), Some(json!("b")));
    assert_eq!(read(flags, Kind::String, "1"), None);
    assert_eq!(read("", Kind::Number, "--1"), None);
}

#[test]
fn a_hexadecimal_code_is_not_taken_for_a_number_with_an_exponent() {
    let door = "words = { closed = '0000', open = '0001' }";
    assert_eq!(read(door, Kind::String, "0E10"), None);
    assert_eq!(read(door, Kind::String, "1E00"), None);
    assert_eq!(read(door, Kind::String, "0"), Some(json!("closed")));
    let no_fault: crate::wire::Condition = toml::from_str("equals = '0000'").unwrap();
    assert_eq!(no_fault.holds(&"0E10".to_owned().into()), Ok(false));
    assert_eq!(no_fault.holds(&"+0".to_owned().into()), Ok(true));
}

#[test]
fn a_number_that_means_no_value_is_known_before_any_mask_sign_or_unit() {
    let flag = "bits = 0x40\nno_value = [65535]";
    assert_eq!(read(flag, Kind::Boolean, "65535"), Some(Value::Null));
    assert_eq!(read(flag, Kind::Boolean, "64"), Some(json!(true)));
    let volts = "units = { mV = 0.001 }\nno_value = [-999]";
    let signed = format!("{volts}\nreply = '{{sign}}T {{value}} {{unit}}'");
    assert_eq!(read(&signed, Kind::Number, "-T 999 mV"), Some(Value::Null));
    let trace = field(&format!(
        "{volts}\nlist = ','\nreply = '{{value}} {{unit}}'"
    ));
    let numbers = trace.array(&"500,-999 mV".to_owned().into(), Conversion::NONE);
    assert_eq!(Value::from(numbers.unwrap()), json!([0.5, null]));
}

#[test]
fn a_list_is_read_whole_or_not_at_all() {
    let numbers = |keys, reply: &str| {
        let numbers = field(keys).numbers(&reply.to_owned().into());
        numbers.ok().map(Value::from)
    };
    assert_eq!(
        numbers("list = ','", "1, -2.5,9.9E37,"),
        Some(json!([1.0, -2.5, null]))
    );
    assert_eq!(
        numbers("list = ' '\nhex = true", "0A  ff"),
        Some(json!([10.0, 255.0]))
    );
    assert_eq!(
        numbers("pointer = '/a'", r#"{"a":[1,null]}"#),
        Some(json!([1.0, null]))
    );
    assert_eq!(numbers("list = ','", "1,,2"), None);
    assert_eq!(numbers("list = ','", "1,2\0,3"), None);
}

#[test]
fn bits_of_a_status_are_a_boolean_or_a_word() {
    assert_eq!(read("bits = 0x40", Kind::Boolean, "65"), Some(json!(true)));
    assert_eq!(
        read("bits = 0x40", Kind::Boolean, "191"),
        Some(json!(false))
    );
    assert_eq!(read("bits = 0x40", Kind::Boolean, "64.5"), None);
    let state = "hex = true\nbits = 0xFF\nwords = { ready = [0x32, 0x33], moving = 0x28 }";
    assert_eq!(read(state, Kind::String, "001033"), Some(json!("ready")));
}

#[test]
fn a_number_is_spelled_as_the_profile_says_or_not_at_all() {
    for (keys, number, text) in [
        ("scale = 100\nwidth = 4", 5.0, Some("0500")),
        ("scale = 100\nwidth = 4", 100.0, None),
        ("width = 6\ndecimals = 1", -2.5, Some("-002.5")),
        ("width = 6\npad = ' '\nplus = true", 2.5, Some("  +2.5")),
        ("digits = 4\ndecimals = 3", 12.5, Some("12.5")),
        ("digits = 4", 12340.0, Some("12340")),
        ("digits = 4", 12.345, None),
        ("digits = 4\ndecimals = 3", 0.1234, None),
        ("exponent = true\ndecimals = 2", 0.0012, Some("1.20E-03")),
        ("exponent = true\ndecimals = 2", 1234.0, None),
        ("exponent = true", -1200.0, Some("-1.2E+03")),
        ("decimal_comma = true", 1.5, Some("1,5")),
        ("hex = true\nwidth = 4", 2000.0, Some("07D0")),
        ("hex = true", -1.0, None),
        ("hex = true\nbinary = 'int16'", -2.0, Some("FFFE")),
        (
            "binary = 'uint16'\nbyte_order = 'little'",
            266.0,
            Some("\n\u{1}"),
        ),
        ("binary = 'uint8'", 256.0, None),
    ] {
        let spelled = field(keys).spell(&json!(number)).ok().map(|it| it.text);
        assert_eq!(spelled.as_deref(), text, "{keys}");
    }
}

#[test]
fn whatever_is_spelled_reads_back_as_itself() {
    const SEED: u64 = 7;
    let choices: [&[&str]; 5] = [
        &["", "scale = 100", "scale = 0.06", "offset = 273.15"],
        &["", "", "decimals = 0", "decimals = 3"],
        &["", "", "digits = 4"],
        &["reply = '{value}'", "reply = '{*}={value};{word}'"],
        &[
            "",
            "width = 9",
            "width = 12\npad = ' '\nplus = true",
            "exponent = true",
            "decimal_comma = true\nplus = true",
            "hex = true\nwidth = 8",
            "hex = true\nbinary = 'int32'",
            "binary = 'int16'\nbyte_order = 'little'",
            "binary = 'float32'",
            "binary = 'float64'",
        ],
    ];
    let (mut random, mut spelled) = (fastrand::Rng::with_seed(SEED), 0);
    for _ in 0..200 {
        let keys = choices
            .map(|keys| keys[random.usize(..keys.len())])
            .join("\n");
        let field = field(&keys);
        for _ in 0..100 {
            let most = 10i64.pow(random.u32(1..10));
            let number = format!("{}e{}", random.i64(-most..most), random.i32(-6..2));
            let number = json!(number.parse::<f64>().unwrap());
            let Ok(sent) = field.spell(&number) else {
                continue;
            };
            let reply = match keys.contains("{word}") {
                true => format!("V={};OK", sent.text),
                false => sent.text,
            };
            let read = field.interpret(Kind::Number, &reply);
            assert_eq!(read, Ok(number), "seed {SEED}: {reply:?} by {keys}");
            spelled += 1;
        }
    }
    assert!(spelled > 5000, "only {spelled} were spelled");
}
