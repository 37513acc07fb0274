//! The contract's own checks of a description, traced back to a line of the profile.

use fabric_envelope::contract::Contract;
use fabric_envelope::site_limits::Overlay;
use fabric_schemas::manifest::Mode;

use super::{Checked, KeyPath};
use crate::profile::describe::describe;
use crate::profile::file::File;

pub fn compile(file: &File, root: &KeyPath) -> Checked {
    for (mode, fallback) in [
        (file.physical_mode(), "risk"),
        (Mode::Simulated, "simulation"),
    ] {
        let objection = |file: &File| {
            let compiled = Contract::compile(describe(file, mode), &Overlay::default());
            compiled.err().map(|error| error.message.clone())
        };
        let Some(message) = objection(file) else {
            continue;
        };
        // The contract's errors name no line. So parts are removed one by one, and the part whose
        // removal ends the error is blamed.
        let mut rest = file.clone();
        let culprit = std::iter::from_fn(|| Some((strip(&mut rest, root)?, objection(&rest))))
            .find(|(_, still)| still.as_ref() != Some(&message));
        let place = culprit.map_or(root.at(fallback), |(place, _)| place);
        return Err(place.mistake(message));
    }
    Ok(())
}

/// Takes one part out, and says where it stood. What refers to others goes first.
fn strip<'a>(file: &mut File, root: &KeyPath<'a>) -> Option<KeyPath<'a>> {
    macro_rules! clear {
        ($entry:ident at $place:expr => $($key:ident)*) => {$(
            if empty(&mut $entry.$key) {
                return Some($place.at(stringify!($key)));
            }
        )*};
    }
    macro_rules! pop {
        ($list:expr, $place:expr) => {
            if $list.pop().is_some() {
                return Some($place.at($list.len()));
            }
        };
    }
    clear!(file at root => tags summary watchdog_ms link_loss);
    pop!(file.facts, root.at("fact"));
    pop!(file.interlocks, root.at("interlock"));
    for (index, resource) in file.resources.iter_mut().enumerate() {
        let place = root.at("resource").at(index);
        pop!(resource.preconditions, place.at("preconditions"));
        for (index, property) in resource.properties.iter_mut().enumerate() {
            let place = place.at("property").at(index);
            clear!(property at place => limit slew rate readback preconditions);
        }
        for (index, action) in resource.actions.iter_mut().enumerate() {
            let place = place.at("action").at(index);
            clear!(action at place => risk concurrency max_duration_ms rate preconditions);
            for (index, input) in action.inputs.iter_mut().enumerate() {
                clear!(input at place.at("input").at(index) => budget limit slew readback);
            }
        }
    }
    None
}

/// Returns whether there was anything in it.
fn empty<T: Default + PartialEq>(part: &mut T) -> bool {
    std::mem::take(part) != T::default()
}
