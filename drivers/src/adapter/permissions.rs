//! What an adapter may reach, by its manifest and by its device's address.

use std::env;
use std::path::{Path, PathBuf};

use fabric_confine::installation::entries;
use fabric_confine::{Files, Network, resolve};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::Address;

const READ_ONLY: &str = "ro:";
const MAX_ENTRIES: usize = 256;
const HISLIP_PORT: u16 = 4880;
/// Their servers choose the port, and name it in the answer to a search.
const SEARCHED_SCHEMES: [&str; 3] = ["ca", "pva", "tango"];
const USUAL_PORTS: [(&str, u16); 5] = [
    ("http", 80),
    ("https", 443),
    ("mqtt", 1883),
    ("mqtts", 8883),
    ("opc.tcp", 4840),
];

/// What it needs besides its `files`, its interpreter and its device's address.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Permissions {
    /// Variables of the bench's environment.
    #[schemars(length(max = MAX_ENTRIES))]
    pub environment: Vec<String>,
    /// `tcp:PORT`, `tcp:FIRST-LAST`, `HOST:PORT`, `tcp`, `udp`, `listen`, `unix`, `can` or `bluetooth`.
    #[schemars(length(max = MAX_ENTRIES))]
    pub network: Vec<String>,
    /// Device files, or folders of them. A name may end in `*`.
    #[schemars(length(max = MAX_ENTRIES))]
    pub devices: Vec<String>,
    /// Files and folders to read and write, or after `ro:` only to read.
    #[schemars(length(max = MAX_ENTRIES))]
    pub paths: Vec<String>,
}

/// What is granted, before the bench's secrets are taken out of it.
#[derive(Default)]
pub struct Grants {
    pub files: Files,
    pub network: Network,
    pub devices: Vec<PathBuf>,
}

impl Permissions {
    pub(super) fn is_bounded(&self) -> bool {
        let lists = [&self.environment, &self.network, &self.devices, &self.paths];
        lists.iter().all(|list| list.len() <= MAX_ENTRIES)
    }

    /// `folder` is the manifest's.
    pub(super) fn grants(&self, folder: &Path, address: Option<&Address>) -> Grants {
        let mut grants = Grants::default();
        for entry in &self.network {
            grants.allow_network(entry);
        }
        for entry in &self.devices {
            grants.devices.extend(expand(entry, folder));
        }
        for entry in &self.paths {
            match entry.strip_prefix(READ_ONLY) {
                Some(path) => grants.files.read.extend(expand(path, folder)),
                None => grants.files.write.extend(expand(entry, folder)),
            }
        }
        if let Some(address) = address {
            grants.allow_address(address);
        }
        grants
    }

    /// Those of `paths` that have no `*`.
    pub(super) fn named_paths(&self, folder: &Path) -> Vec<PathBuf> {
        let exact = self.paths.iter().filter(|it| !it.contains('*'));
        let exact = exact.map(|it| it.strip_prefix(READ_ONLY).unwrap_or(it));
        exact.flat_map(|it| expand(it, folder)).collect()
    }

    /// Why an entry allows nothing, for each that does not. They are no mistakes, because a manifest
    /// may be meant for another machine, and its entries were once free text.
    pub fn idle_entries(&self, folder: &Path) -> Vec<String> {
        let unknown = (self.network.iter()).filter(|it| !Grants::default().allow_network(it));
        let unknown = unknown.map(|entry| {
            format!(
                "{entry:?} allows nothing; write \"tcp:PORT\", \"tcp\", \"udp\", \"listen\", \
                 \"unix\", \"can\" or \"bluetooth\""
            )
        });
        let absent = self.paths.iter().filter(|entry| {
            let path = entry.strip_prefix(READ_ONLY).unwrap_or(entry);
            !expand(path, folder).iter().any(|it| it.exists())
        });
        let absent = absent.map(|entry| format!("{entry:?} allows nothing until it exists"));
        let own = resolve(folder);
        let around = self.paths.iter().filter(|entry| {
            let holds_manifest = |it: &PathBuf| own.starts_with(resolve(it));
            !entry.starts_with(READ_ONLY) && expand(entry, folder).iter().any(holds_manifest)
        });
        let around = around.map(|entry| {
            format!(
                "{entry:?} allows no new file beside the manifest; give the adapter a subfolder"
            )
        });
        unknown.chain(absent).chain(around).collect()
    }
}

impl Grants {
    /// False if the entry has no meaning.
    fn allow_network(&mut self, entry: &str) -> bool {
        let network = &mut self.network;
        match entry.trim() {
            "the device's address" => {}
            "tcp" => network.any_port = true,
            "udp" => network.udp = true,
            "listen" => network.listen = true,
            "unix" => network.unix = true,
            "can" => network.can = true,
            "bluetooth" => network.bluetooth = true,
            peer => return self.allow_peer(peer),
        }
        true
    }

    /// For `HOST:PORTS`, which may be part of a URL. False if no port is known.
    fn allow_peer(&mut self, text: &str) -> bool {
        let (scheme, rest) = text.split_once("://").unwrap_or(("", text));
        let peer = rest.split(['/', '#']).next().unwrap_or_default();
        let (host, ports) = match peer.rsplit_once(':').filter(|_| !peer.ends_with(']')) {
            Some((host, ports)) => (host, ports),
            None => (peer, ""),
        };
        if scheme == "udp" || host == "udp" {
            self.network.udp = true;
            return true;
        }
        let (first, last) = ports.split_once('-').unwrap_or((ports, ports));
        let usual = USUAL_PORTS.iter().find(|(name, _)| *name == scheme);
        match (first.parse::<u16>(), last.parse::<u16>(), usual) {
            (Ok(first), Ok(last), _) if first <= last => self.network.ports.extend(first..=last),
            _ if ports == "*" => self.network.any_port = true,
            (.., Some((_, port))) => self.network.ports.extend([*port]),
            _ => return false,
        }
        self.allow_look_up(host);
        true
    }

    /// DNS runs over UDP.
    fn allow_look_up(&mut self, host: &str) {
        let is_number = host.starts_with('[') || host.parse::<std::net::IpAddr>().is_ok();
        self.network.udp |= !is_number && !["", "*", "tcp", "localhost"].contains(&host);
    }

    fn allow_address(&mut self, address: &Address) {
        match address.port() {
            Address::Serial(path) => self.devices.push(path.into()),
            other => {
                let text = other.to_string();
                match text.split_once("://").unwrap_or(("visa", text.as_str())) {
                    ("visa", resource) => self.allow_visa(resource),
                    (scheme, _) if SEARCHED_SCHEMES.contains(&scheme) => {
                        self.network.any_port = true;
                        self.network.udp = true;
                    }
                    _ => {
                        self.allow_peer(&text);
                    }
                }
            }
        }
    }

    fn allow_visa(&mut self, resource: &str) {
        let (interface, rest) = resource.split_once("::").unwrap_or((resource, ""));
        let kind = interface.to_ascii_uppercase();
        let patterns: &[&str] = if kind.starts_with("USB") {
            &["/dev/bus/usb", "/dev/usbtmc*"]
        } else if kind.starts_with("GPIB") {
            &["/dev/gpib*"]
        } else {
            &[]
        };
        let devices = patterns.iter().flat_map(|it| expand(it, Path::new("/")));
        self.devices.extend(devices);
        if kind.contains("ASRL") {
            let named = resource
                .split("::")
                .find_map(|it| Some(&it[it.find('/')?..]));
            self.devices.extend(named.map(PathBuf::from));
        } else if kind.contains("TCPIP") || kind.starts_with("VICP") {
            self.allow_visa_over_tcp(rest);
        }
    }

    /// For `HOST::5025::SOCKET`, `HOST::hislip0,4880::INSTR`, and VXI-11's `HOST::inst0::INSTR`.
    fn allow_visa_over_tcp(&mut self, resource: &str) {
        let host_end = resource.find(']').unwrap_or(0);
        let host_end = (resource[host_end..].find("::")).map_or(resource.len(), |at| host_end + at);
        let (host, rest) = resource.split_at(host_end);
        let name = rest.split("::").nth(1).unwrap_or_default().to_lowercase();
        let port = match name.split_once(',') {
            _ if !name.starts_with("hislip") => name.parse().ok(),
            Some((_, port)) => port.parse().ok(),
            None => Some(HISLIP_PORT),
        };
        self.network.ports.extend(port);
        // A VXI-11 instrument chooses its port.
        self.network.any_port |= port.is_none();
        self.allow_look_up(host);
    }
}

/// The paths that an entry names: from `folder` or from `~`, and with a `*` at its end.
fn expand(entry: &str, folder: &Path) -> Vec<PathBuf> {
    let path = match (entry.trim().strip_prefix("~/"), env::home_dir()) {
        _ if entry.trim().is_empty() => return Vec::new(),
        (Some(rest), Some(home)) => home.join(rest),
        _ => folder.join(entry.trim()),
    };
    let name = path.file_name().and_then(|it| it.to_str());
    let Some((start, parent)) = name.and_then(|it| it.strip_suffix('*')).zip(path.parent()) else {
        return vec![path];
    };
    let fits = |entry: &PathBuf| {
        let name = entry.file_name().unwrap_or_default();
        name.as_encoded_bytes().starts_with(start.as_bytes())
    };
    let mut found: Vec<_> = entries(parent).filter(fits).collect();
    found.sort();
    found
}

/// What to add to the manifest, if what an adapter `said` tells of a denial. Libraries wrap the
/// kernel's error in their own, so its text is all that there is. Only the advice depends on it.
pub(super) fn advice(said: &str) -> Option<&'static str> {
    let said = said.to_lowercase();
    let words = ["permission denied", "access denied", "not permitted"];
    words.iter().find(|it| said.contains(**it))?;
    let names_a_file =
        said.contains("denied: '") || [" /", "'/", "\"/"].iter().any(|it| said.contains(it));
    Some(if said.contains("/dev/") && !said.contains("/dev/shm") {
        "the adapter is confined: if it needs that device, add it to `permissions.devices`"
    } else if names_a_file {
        "the adapter is confined: if it needs that file, add it to `files`, or its folder to \
         `permissions.paths`"
    } else {
        "the adapter is confined: if it needs the network, add \"tcp:PORT\" or \"udp\" to \
         `permissions.network`; a device goes in `permissions.devices`"
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(grants: &Grants) -> String {
        let network = &grants.network;
        let mut words = Vec::from_iter(network.ports.iter().map(u16::to_string));
        words.extend(network.any_port.then(|| "tcp".to_owned()));
        words.extend(network.udp.then(|| "udp".to_owned()));
        words.extend(grants.devices.iter().map(|it| it.display().to_string()));
        words.join(" ")
    }

    #[test]
    fn an_address_allows_what_it_names_and_no_more() {
        for (address, allowed) in [
            ("tcp://10.0.0.5:5025", "5025"),
            ("tcp://[::1]:23?gpib=5", "23"),
            ("tcp://psu.lab:5025", "5025 udp"),
            ("https://[::1]/api", "443"),
            ("serial:///dev/ttyUSB0?address=A", "/dev/ttyUSB0"),
            ("sila://localhost:50052", "50052"),
            ("ca://127.0.0.1/OVEN:", "tcp udp"),
            ("TCPIP0::10.0.0.5::5025::SOCKET", "5025"),
            ("TCPIP::[::1]::5025::SOCKET", "5025"),
            ("visa://TCPIP::10.0.0.5::hislip0::INSTR", "4880"),
            ("TCPIP::10.0.0.5::hislip0,4881::INSTR", "4881"),
            ("TCPIP::dmm.lab::INSTR", "tcp udp"),
            ("ASRL/dev/ttyUSB1::INSTR", "/dev/ttyUSB1"),
            ("sim://anything", ""),
        ] {
            let parsed = address.parse().unwrap();
            let grants = Permissions::default().grants("/".as_ref(), Some(&parsed));
            assert_eq!(summary(&grants), allowed, "{address}");
        }
    }

    #[test]
    fn an_entry_that_allows_nothing_is_pointed_out() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("tty1"), "").unwrap();
        let texts = |all: &[&str]| all.iter().map(|it| it.to_string()).collect();
        let permissions = Permissions {
            network: texts(&["tcp:5064-5065", "10.0.0.5:502", "the oven", "tcp:9-8"]),
            paths: texts(&["ro:tty*", "out", ""]),
            ..Permissions::default()
        };
        let grants = permissions.grants(folder.path(), None);
        assert_eq!(summary(&grants), "502 5064 5065");
        assert_eq!(grants.files.read, [folder.path().join("tty1")]);
        assert_eq!(grants.files.write, [folder.path().join("out")]);
        let idle = permissions.idle_entries(folder.path());
        let named = idle.iter().map(|it| it.split('"').nth(1).unwrap());
        assert_eq!(Vec::from_iter(named), ["the oven", "tcp:9-8", "out", ""]);
    }
}
