//! The contract's own checks of a description, traced back to a line of the profile.

use fabric_envelope::contract::Contract;
use fabric_envelope::site_limits::Overlay;
use fabric_schemas::manifest::Mode;
use fabric_source::Mistake;

use super::{Checked, KeyPath};
use crate::profile::describe::describe;
use crate::profile::file::File;

/// Unless the profile `is_sound` otherwise, an objection that no part can be blamed for is left
/// out: it most likely follows from a mistake that has been found.
pub fn compile(file: &File, is_sound: bool, root: &KeyPath) -> Checked {
    let (mut rest, mut mistakes) = (file.clone(), Vec::new());
    for (mode, fallback) in [
        (file.physical_mode(), "risk"),
        (Mode::Simulated, "simulation"),
    ] {
        let objection = |file: &File| {
            let compiled = Contract::compile(describe(file, mode), &Overlay::default());
            compiled.err().map(|error| error.message.clone())
        };
        // The contract names one error, and no line. So each part is left out in turn, and the one
        // without which the error goes is blamed. It stays out, to show the next error.
        while let Some(message) = objection(&rest) {
            let mut trials = (0..).map_while(|index| {
                let mut trial = rest.clone();
                Some((strip(&mut trial, index, root)?, trial))
            });
            let culprit = trials.find(|(_, trial)| objection(trial).as_ref() != Some(&message));
            let Some((place, without)) = culprit else {
                if is_sound && mistakes.is_empty() {
                    mistakes.push(root.at(fallback).mistake(message));
                }
                return Mistake::gather(mistakes);
            };
            mistakes.push(place.mistake(message));
            rest = without;
        }
    }
    Mistake::gather(mistakes)
}

/// Takes out the part with this index, and says where it stood. An entry of a list takes those
/// after it along, so that no entry moves.
fn strip<'a>(file: &mut File, index: usize, root: &KeyPath<'a>) -> Option<KeyPath<'a>> {
    let mut parts = 0..;
    macro_rules! clear {
        ($entry:ident at $place:expr => $($key:ident)*) => {$(
            if !is_empty(&$entry.$key) && parts.next() == Some(index) {
                $entry.$key = Default::default();
                return Some($place.at(stringify!($key)));
            }
        )*};
    }
    macro_rules! cut {
        ($list:expr, $place:expr) => {
            for length in (0..$list.len()).rev() {
                if parts.next() == Some(index) {
                    $list.truncate(length);
                    return Some($place.at(length));
                }
            }
        };
    }
    clear!(file at root => tags summary watchdog_ms link_loss);
    cut!(file.facts, root.at("fact"));
    cut!(file.interlocks, root.at("interlock"));
    for (at, resource) in file.resources.iter_mut().enumerate() {
        let place = root.at("resource").at(at);
        cut!(resource.preconditions, place.at("preconditions"));
        for (at, property) in resource.properties.iter_mut().enumerate() {
            let place = place.at("property").at(at);
            clear!(property at place => limit slew rate readback preconditions);
        }
        for (at, action) in resource.actions.iter_mut().enumerate() {
            let place = place.at("action").at(at);
            clear!(action at place => risk concurrency max_duration_ms rate preconditions);
            for (at, input) in action.inputs.iter_mut().enumerate() {
                clear!(input at place.at("input").at(at) => budget limit slew readback);
            }
        }
    }
    None
}

fn is_empty<T: Default + PartialEq>(part: &T) -> bool {
    *part == T::default()
}
