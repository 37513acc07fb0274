//! Holds the parser of a TOML file to the file's published schema.
//! The crates that own such parsers include this in their tests.

use fabric_schemas::published::validate;
use fabric_source::Mistake;
use serde_json::Value;

const UNKNOWN: &str = "no_such_key";

/// Both accept `text`. In each of its tables, both refuse a key that is not theirs,
/// and the schema knows every key that the parser offers in its place.
pub fn assert_agree(schema: &str, text: &str, parse: impl Fn(&str) -> Result<(), Mistake>) {
    parse(text).unwrap();
    let document: Value = toml::from_str(text).unwrap();
    assert_eq!(validate(schema, &document), Ok(()));

    let mut offers = 0;
    // What an instrument is sent has the instrument's own keys.
    let is_payload = |table: &String| table.contains("/wire/") && table.contains("/value");
    let is_words = |table: &String| table.ends_with("/words");
    for table in tables(&document, "")
        .into_iter()
        .filter(|it| !is_payload(it))
    {
        let with = |key: &str| {
            let mut document = document.clone();
            // A number is a word, and a list is not.
            let value = if is_words(&table) {
                vec![1].into()
            } else {
                1.into()
            };
            document.pointer_mut(&table).unwrap()[key] = value;
            document
        };
        let is_foreign = |key: &str| {
            let error = validate(schema, &with(key)).err().unwrap_or_default();
            error.contains(&format!("'{key}' was unexpected"))
        };
        let changed = with(UNKNOWN);
        assert!(validate(schema, &changed).is_err(), "{schema}{table}");
        let mistake = parse(&toml::to_string(&changed).unwrap()).unwrap_err();
        // A table whose keys are the user's own words has none to offer.
        let Some((_, offered)) = mistake.message.split_once("allowed: ") else {
            continue;
        };
        assert!(is_foreign(UNKNOWN), "{schema}{table} is open");
        for key in offered.trim_end_matches(')').split(", ") {
            assert!(!is_foreign(key), "{schema}{table} lacks `{key}`");
            offers += 1;
        }
    }
    assert!(offers > 0, "the parser never listed its keys");
}

/// The JSON pointers of `value`, which is `at`, and of every table inside it.
fn tables(value: &Value, at: &str) -> Vec<String> {
    let mut found = Vec::new();
    if let Some(members) = value.as_object() {
        found.push(at.to_owned());
        for (key, member) in members {
            found.extend(tables(member, &format!("{at}/{}", key.replace('/', "~1"))));
        }
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        found.extend(tables(item, &format!("{at}/{index}")));
    }
    found
}
