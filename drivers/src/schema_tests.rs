//! The bundled profiles, their parser and the published schema agree.

#[path = "../../schemas/tests/agreement/mod.rs"]
mod agreement;

use std::fs;
use std::path::Path;

use fabric_source::Source;

use crate::Profile;

fn assert_agree(text: &str) {
    let parse = |text: &str| Profile::parse(&Source::new("profile.toml", text)).map(drop);
    agreement::assert_agree("profile", text, parse);
}

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap()
}

#[test]
fn every_bundled_profile_and_the_schema_agree() {
    for name in Profile::BUNDLED {
        assert_agree(&read(&format!("profiles/{name}.toml")));
    }
}

#[test]
fn every_starter_and_the_schema_agree() {
    crate::STARTERS
        .iter()
        .for_each(|(_, text)| assert_agree(text));
}

#[test]
fn the_manuals_extension_can_be_added_to_a_profile() {
    let page = read("../docs/capabilities.md");
    let (_, rest) = page.split_once("```toml\n").unwrap();
    let (action, _) = rest.split_once("```").unwrap();
    assert_agree(&(read("profiles/psu.toml") + action));
}
