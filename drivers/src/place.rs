//! Recognising an instrument by where it is, whatever its device is called.

use std::collections::BTreeSet;
use std::path::Path;

use fabric_schemas::Digest;
use serde::{Deserialize, Serialize};

/// Where an instrument is. Store it as it is, and compare two with [`Place::is_same_as`], not
/// with `==`: one instrument can have several names.
///
/// A serial port is kept as it was written, and its links are followed only when two places are
/// compared. A stored `/dev/ttyUSB0` for a `/dev/serial/by-id/…` name could be another
/// instrument's port after the next boot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    address: String,
    /// What sets it apart from other instruments at that address: a Modbus unit, or the topics,
    /// paths or nodes that its commands go to. They are digests, because a path may hold a key.
    /// With none, it has the address to itself.
    parts: BTreeSet<String>,
}

impl Place {
    pub fn new(address: impl ToString, parts: impl IntoIterator<Item = String>) -> Self {
        let digest = |part: String| {
            let [a, b, c, d, e, f, g, h, ..] = Digest::of_bytes(part.as_bytes()).0;
            format!("{:016x}", u64::from_be_bytes([a, b, c, d, e, f, g, h]))
        };
        Self {
            address: address.to_string(),
            parts: parts.into_iter().map(digest).collect(),
        }
    }

    /// One part in common is enough, so a profile can gain and lose commands.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let is_whole = self.parts.is_empty() || other.parts.is_empty();
        (is_whole || !self.parts.is_disjoint(&other.parts)) && self.has_address_of(other)
    }

    fn has_address_of(&self, other: &Self) -> bool {
        let port = |place: &Self| {
            let path = place.address.strip_prefix("serial://")?;
            Path::new(path).canonicalize().ok()
        };
        self.address == other.address || port(self).is_some_and(|ours| Some(ours) == port(other))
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
