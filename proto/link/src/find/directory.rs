//! The addresses worth dialling, by who gave them.

use std::collections::BTreeSet;

use fabric_schemas::Name;

/// How many addresses one source may give.
pub const MAX_ADDRESSES: usize = 64;
/// Anyone on the network can announce, so announcements get less room, and push out only each other.
pub const MAX_ANNOUNCEMENTS: usize = 32;
pub const MAX_ANNOUNCED_ADDRESSES: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Configuration,
    Token,
    /// An announcement, by its instance name.
    Mdns(String),
    /// What a member says of the whole cluster.
    Roster(Name),
    /// What a member said of itself when it dialled in.
    Greeting(Name),
}

/// Oldest first.
#[derive(Default)]
pub struct Directory(Vec<(Source, Vec<String>)>);

impl Directory {
    /// Whether anything changed. No addresses remove the source.
    pub fn set(&mut self, source: Source, mut addresses: Vec<String>) -> bool {
        let is_announcement = |source: &Source| matches!(source, Source::Mdns(_));
        addresses.truncate(match source {
            Source::Mdns(_) => MAX_ANNOUNCED_ADDRESSES,
            _ => MAX_ADDRESSES,
        });
        let before = self.0.extract_if(.., |(given, _)| *given == source).next();
        let changed = before.map(|(_, addresses)| addresses).unwrap_or_default() != addresses;
        if !addresses.is_empty() {
            self.0.push((source, addresses));
        }
        let announced = self.0.iter().filter(|(source, _)| is_announcement(source));
        if announced.count() > MAX_ANNOUNCEMENTS {
            let mut oldest_first = self.0.extract_if(.., |(source, _)| is_announcement(source));
            oldest_first.next();
        }
        changed
    }

    pub fn addresses(&self) -> BTreeSet<String> {
        self.listed().cloned().collect()
    }

    pub fn lists(&self, address: &str) -> bool {
        self.listed().any(|listed| listed == address)
    }

    fn listed(&self) -> impl Iterator<Item = &String> {
        self.0.iter().flat_map(|(_, addresses)| addresses)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_replaces_only_its_own_addresses() {
        let mut directory = Directory::default();
        let roster = Source::Roster(Name::literal("c1"));
        assert!(directory.set(Source::Token, vec!["a:1".into()]));
        assert!(directory.set(roster.clone(), vec!["a:1".into(), "b:1".into()]));
        assert!(directory.set(roster.clone(), vec!["c:1".into()]));
        assert!(!directory.set(roster, vec!["c:1".into()]));
        assert_eq!(directory.addresses(), ["a:1".into(), "c:1".into()].into());
    }

    #[test]
    fn a_flood_of_announcements_is_bounded_and_displaces_no_seed() {
        let mut directory = Directory::default();
        directory.set(Source::Configuration, vec!["seed:1".into()]);
        for n in 0..1000 {
            directory.set(Source::Mdns(n.to_string()), vec![format!("host:{n}")]);
        }
        assert_eq!(directory.addresses().len(), MAX_ANNOUNCEMENTS + 1);
        assert!(directory.lists("seed:1") && directory.lists("host:999"));
    }
}
