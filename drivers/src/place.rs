//! Recognising an instrument by where it is, whatever its device is called.

use std::path::Path;

pub use fabric_envelope::instrument::Place;

/// Compares places as this host sees them now.
pub trait SamePlace {
    /// It follows a serial port's links.
    fn is_same_as(&self, other: &Self) -> bool;
}

impl SamePlace for Place {
    fn is_same_as(&self, other: &Self) -> bool {
        let port = |place: &Self| {
            let path = place.address().strip_prefix("serial://")?;
            Path::new(path).canonicalize().ok()
        };
        let has_same_port = || port(self).is_some_and(|ours| Some(ours) == port(other));
        self.overlaps(other) && (self.address() == other.address() || has_same_port())
    }
}

#[cfg(test)]
mod tests {
    use fabric_source::Source;

    use super::*;
    use crate::{Profile, STARTERS};

    fn place(starter: &str, (from, to): (&str, &str), address: &str) -> Place {
        let (_, text) = STARTERS.iter().find(|(name, _)| *name == starter).unwrap();
        assert!(text.contains(from), "{from}");
        let profile = Profile::parse(&Source::new("oven.toml", &text.replace(from, to))).unwrap();
        profile.place(Some(&address.parse().unwrap())).unwrap()
    }

    #[test]
    fn instruments_at_one_address_are_told_apart_whatever_their_limits_and_wording() {
        for (starter, address, neighbour) in [
            ("modbus", "tcp://gateway:502", ("unit = 1", "unit = 2")),
            ("modbus", "serial:///dev/bus", ("unit = 1", "unit = 2")),
            ("mqtt", "mqtt://hub:1883", ("lab/oven/", "lab/kiln/")),
            ("http", "http://hub", (" /", " /kiln/")),
            ("opcua", "opc.tcp://hub:4840", ("s=Oven", "s=Kiln")),
        ] {
            let ours = place(starter, ("", ""), address);
            assert!(!ours.is_same_as(&place(starter, neighbour, address)));
            assert!(!ours.is_same_as(&place(starter, ("", ""), &format!("{address}1"))));
            for edit in [("max = 120", "max = 90"), ("title = \"", "title = \"An ")] {
                assert_eq!(ours, place(starter, edit, address));
            }
            let with_another_command = place(starter, ("urge", "ump"), address);
            assert!(ours.is_same_as(&with_another_command));
        }
    }

    #[test]
    fn a_serial_port_is_known_by_its_lasting_name_and_by_where_that_leads_now() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        let at = |name: &str| Place::new(format!("serial://{}", path(name).display()), []);
        for port in ["ttyUSB0", "ttyUSB1"] {
            std::fs::write(path(port), "").unwrap();
        }
        std::os::unix::fs::symlink(path("ttyUSB0"), path("by-id")).unwrap();
        let stored = at("by-id");
        assert!(stored.is_same_as(&at("ttyUSB0")));

        std::fs::remove_file(path("by-id")).unwrap();
        assert!(stored.is_same_as(&at("by-id")));
        std::os::unix::fs::symlink(path("ttyUSB1"), path("by-id")).unwrap();
        assert!(stored.is_same_as(&at("ttyUSB1")));
        assert!(!stored.is_same_as(&at("ttyUSB0")));
    }
}
