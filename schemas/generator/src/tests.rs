use std::path::{Path, PathBuf};
use std::{env, fs};

use fabric_schemas::published;
use fabric_source::Source;

use super::*;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../..")
        .join(path)
}

#[test]
fn the_checked_in_schemas_are_current() {
    for (name, schema) in schemas() {
        let path = in_repository(&format!("schemas/json/{name}.schema.json"));
        let text = serde_json::to_string_pretty(&schema).unwrap() + "\n";
        if env::var_os("RENEW").is_some() {
            fs::write(&path, &text).unwrap();
        }
        assert!(
            fs::read_to_string(&path).unwrap() == text,
            "{name}.schema.json is stale; run `RENEW=1 cargo test -p fabric-schema-generator`"
        );
    }
}

/// A schema is closed exactly if its type has `deny_unknown_fields`, so this checks the parsers.
#[test]
fn every_table_refuses_a_key_that_is_not_its_own() {
    for (name, schema) in schemas() {
        let definitions = schema.get("$defs").and_then(Value::as_object);
        // A signature is the one table that may have further members.
        let types = definitions
            .into_iter()
            .flatten()
            .filter(|(name, _)| *name != "Signature");
        for table in types.map(|(_, schema)| schema).chain([schema.as_value()]) {
            let is_closed = table["additionalProperties"] == false;
            assert!(
                is_closed || table["properties"].is_null(),
                "{name}: {table}"
            );
        }
    }
}

#[test]
fn the_bundled_profiles_the_starters_and_the_manuals_extension_fit_the_schema() {
    let read = |path: &str| fs::read_to_string(in_repository(path)).unwrap();
    let bundled = |name: &str| read(&format!("drivers/profiles/{name}.toml"));
    let page = read("docs/capabilities.md");
    let (_, rest) = page.split_once("```toml\n").unwrap();
    let (action, _) = rest.split_once("```").unwrap();

    let mut texts = Vec::from(Profile::BUNDLED.map(bundled));
    texts.extend(fabric_drivers::STARTERS.map(|(_, text)| text.to_owned()));
    texts.push(bundled("psu") + action);
    for text in texts {
        Profile::parse(&Source::new("profile.toml", &text)).unwrap();
        let document = toml::from_str(&text).unwrap();
        assert_eq!(published::validate("profile", &document), Ok(()));
    }
}
