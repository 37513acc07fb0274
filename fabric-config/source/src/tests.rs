use fabric_schemas::manifest::Mode;
use serde::Deserialize;

use super::*;

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    device: Vec<Device>,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Device {
    mode: Mode,
    note: Option<String>,
}

const CLEAN: &str = "version = 1\n[[device]]\nmode = \"hardware\"\nnote = '''a\nb'''\n\
                     [[device]]\nmode = \"replay\"\n";

fn load(bytes: impl AsRef<[u8]>) -> Result<File, Mistake> {
    Source::read(Path::new("f.toml"), Ok(bytes.as_ref()))?.parse_versioned(1)
}

fn refusal(bytes: impl AsRef<[u8]>) -> String {
    load(bytes).unwrap_err().to_string()
}

#[test]
fn a_file_saved_on_windows_reads_like_a_clean_one() {
    let saved = format!("\u{feff}{}", CLEAN.replace('\n', "\r\n"));
    assert_eq!(load(saved).unwrap(), load(CLEAN).unwrap());
}

#[test]
fn a_mistake_names_the_line_and_the_fix() {
    for (from, to, line, advice) in [
        (
            "note",
            "nots",
            4,
            "unknown key `nots`; did you mean `note`?",
        ),
        ("replay", "Replay", 7, "did you mean `replay`?"),
        ("mode = \"replay\"", "", 6, "the key `mode` is missing"),
        ("\"replay\"", "“replay”", 7, "U+201C"),
        ("\"replay\"", "[{ max = nan }]", 7, "not finite"),
        (
            "'''a\nb'''",
            "[]",
            4,
            "device[0].note: found a list, expected a string",
        ),
        ("version = 1", "", 1, "begin it with `version = 1`"),
        ("version = 1", "new = 0\nversion = 2", 2, "of version 2"),
        ("note", "\"\\u001b[2J\"", 4, "\\u{1b}[2J"),
    ] {
        let refusal = refusal(CLEAN.replace(from, to));
        assert!(
            refusal.starts_with(&format!("f.toml:{line}: ")),
            "{refusal}"
        );
        assert!(refusal.contains(advice), "{refusal}");
    }
}

#[test]
fn what_is_not_small_utf8_text_is_refused_by_cause() {
    let utf16: Vec<u8> = CLEAN.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert!(refusal(utf16).contains("UTF-16"));
    assert!(refusal(b"version = 1\n# 5 \xb5L").starts_with("f.toml:2: this line is not UTF-8"));
    let endless = Source::read(Path::new("f.toml"), Ok(io::repeat(b'#')));
    assert!(endless.unwrap_err().message.contains("1 MiB"));
    assert!(refusal(format!("a = {}", "[".repeat(100_000))).starts_with("f.toml:1: "));
}

#[test]
fn a_key_path_leads_to_its_line_or_its_table() {
    let source = Source::new("f.toml", CLEAN);
    let line = |keys: &[&str]| source.mistake_at(keys, "").line;
    assert_eq!(line(&["device", "1", "mode"]), Some(7));
    assert_eq!(line(&["device", "1", "note"]), Some(6));
    assert_eq!(line(&["other"]), None);
}

#[test]
fn json_gets_the_same_advice_and_may_not_repeat_a_key() {
    let misspelt = Source::new("f.json", "{\n\"devcie\": []}").parse_json::<File>();
    assert_eq!(
        misspelt.unwrap_err().to_string(),
        "f.json:2: unknown key `devcie`; did you mean `device`? (allowed: device)"
    );
    let commented = Source::new("f.json", "// limits\n{}").parse_json::<File>();
    assert_eq!(
        commented.unwrap_err().to_string(),
        "f.json:1: this is not JSON: expected value, in `// limits`"
    );
    let repeated = Source::new("f.json", r#"{"a": 1, "a": 2}"#);
    assert!(repeated.parse_json::<serde_json::Value>().is_err());
}

#[test]
fn every_mark_of_a_draft_is_listed_with_its_line() {
    let entry = "[[device]]\nname = 'oven'\nwire.send = ['FILL IN: its stop']\n";
    let text = format!("risk = 'FILL IN: R0 to R3'\n{}", entry.repeat(70));
    let refusal = Source::new("f.toml", &text).refuse_marks().unwrap_err();
    let lines = Vec::from_iter(refusal.to_string().lines().map(String::from));
    assert_eq!(lines.len(), 72);
    assert!(lines[0].ends_with("(71 left)"), "{refusal}");
    assert_eq!(lines[1], "f.toml:1: risk: R0 to R3");
    assert_eq!(lines[71], "f.toml:211: oven.wire.send: its stop");

    let finished = "# FILL IN: done\nnotes = ['TODO: check the cable']";
    assert_eq!(Source::new("f.toml", finished).refuse_marks(), Ok(()));
}
