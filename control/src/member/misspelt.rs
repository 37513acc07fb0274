//! Points out names that match nothing.
//!
//! A grant may be written ahead of its device or its principal, and the record outlasts both. So
//! such a name is not refused, although it is most often a slip.

use fabric_access::group_name;
use fabric_control_core::state::State;
use fabric_schemas::glob::glob;
use fabric_schemas::json::abridge;
use fabric_source::nearest;

const MAX_NAME_CHARS: usize = 120;

/// None if `pattern` matches one of `names`.
fn unmatched(pattern: &str, names: &[&str], lack: &str) -> Option<String> {
    if names.iter().any(|name| glob(pattern, name)) {
        return None;
    }
    // People leave out the first part: `night` for `human:night`, `laser` for `b1/laser`. Nor
    // do they know the tag after the `~` of somebody who signs in.
    let last_part = |name: &str| {
        let untagged = name.split('~').next()?;
        untagged.rsplit([':', '/']).next().map(str::to_lowercase)
    };
    let same_end = || (names.iter().copied()).find(|it| last_part(it) == last_part(pattern));
    let meant = same_end().or_else(|| nearest(pattern, names));
    let offer = meant.map(|name| format!(" Did you mean `{name}`?"));
    let pattern = abridge(pattern, MAX_NAME_CHARS);
    Some(format!("{lack} `{pattern}`.{}", offer.unwrap_or_default()))
}

/// For operators alone, because it can name any principal.
pub fn unknown_principal(pattern: &str, state: &State) -> Option<String> {
    let tokens = state.access.tokens.values();
    let sign_ins = tokens.clone().filter_map(|token| token.sign_in.as_ref());
    let groups = sign_ins.flat_map(|sign_in| &sign_in.confirmation.groups);
    // A person is offered before their agents.
    let (people, others): (Vec<_>, Vec<_>) = tokens.partition(|it| it.principal.is_person());
    let principals = (people.into_iter().chain(others)).map(|it| it.principal.id.as_str());
    let names: Vec<_> = principals.chain(groups.map(String::as_str)).collect();
    let lack = match pattern.starts_with(&group_name("")) {
        true => "Nobody who is signed in is a member of",
        false => "No token has been issued to",
    };
    unmatched(pattern, &names, lack)
}

/// `paths` are those of the devices that the caller may know of.
pub fn unknown_device(pattern: &str, paths: &[&str]) -> Option<String> {
    unmatched(pattern, paths, "The facility now has no device named")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_is_pointed_out_with_the_name_that_was_meant() {
        let paths = ["b1/laser", "b1/psu", "b2/pump"];
        for (typed, meant) in [("b1/lasr", "b1/laser"), ("PSU", "b1/psu")] {
            let hint = unknown_device(typed, &paths).unwrap();
            assert!(
                hint.ends_with(&format!("Did you mean `{meant}`?")),
                "{hint}"
            );
        }
        assert!(!unknown_device("oven", &paths).unwrap().contains("mean"));
        assert_eq!(unknown_device("b1/*", &paths), None);
        let hint = unmatched("alice", &["person:alice~3f9a2c1e04b7"], "").unwrap();
        assert!(hint.ends_with("`person:alice~3f9a2c1e04b7`?"), "{hint}");
    }
}
