//! Every example in the manual loads.

use fabric_source::Source;

use super::profile_text;
use crate::Profile;

const MANUAL: &str = include_str!("../../../../docs/profiles.md");

fn assert_loads(text: &str) {
    if let Err(mistake) = Profile::parse(&Source::new("profiles.md", text)) {
        panic!("{mistake}\n{text}");
    }
}

/// An example is a `[text]`, or paragraphs that are each the keys of one property, or both.
fn completed(example: &str) -> String {
    let (text, properties) = match example.strip_prefix("[text]\n") {
        Some(rest) => rest.split_once("\n\n").unwrap_or((rest, "")),
        None => ("", example),
    };
    let mut rest = "[stop]\nsafe_state = 'Off.'\nwire.send = ['OFF']\n\
                    [[resource]]\nname = 'main'\nkind = 'instrument.dmm'\n"
        .to_owned();
    let plain = "unit = 'V'\nwire.query = 'V?'";
    for (index, keys) in properties
        .split_terminator("\n\n")
        .chain([plain])
        .enumerate()
    {
        rest += &format!("[[resource.property]]\nname = 'p{index}'\n{keys}\n");
    }
    profile_text(&[text], &rest)
}

#[test]
fn the_manual_s_examples_load() {
    let examples = MANUAL.split("```toml\n").skip(1);
    let (mut first_profile, mut others) = (String::new(), 0);
    for example in examples.filter_map(|rest| rest.split("```").next()) {
        if example.starts_with("version") || example.starts_with("[[") {
            first_profile += example;
            assert_loads(&first_profile);
        } else {
            assert_loads(&completed(example));
            others += 1;
        }
    }
    assert!(others > 0 && first_profile.contains("[[interlock]]"));
}
