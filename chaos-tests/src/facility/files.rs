//! Where each process listens, and the files that tell it so.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};

use anyhow::Context;

use super::process::CONFIG_FILE;
use super::{Facility, Host};

const API_PORT: u16 = 7700;
const LINK_PORT: u16 = 7701;
const RELAY_PORT: u16 = 7702;
const MAX_DRAWS: usize = 100;

/// A loopback subnet of the facility's own, so that nobody takes the port of a process that is down.
pub struct Addresses {
    subnet: [u8; 2],
    _claim: TcpListener,
}

impl Addresses {
    pub fn claim() -> anyhow::Result<Self> {
        let draw = |_| {
            let subnet = [fastrand::u8(1..255), fastrand::u8(..)];
            let last = Ipv4Addr::new(127, subnet[0], subnet[1], 254);
            let _claim = TcpListener::bind((last, API_PORT)).ok()?;
            Some(Self { subnet, _claim })
        };
        let claimed = (0..MAX_DRAWS).find_map(draw);
        claimed.context("cannot listen in 127.0.0.0/8; fault runs need Linux")
    }

    fn at(&self, host: Host, port: u16) -> SocketAddr {
        let last = match host {
            Host::Member(number) => number,
            Host::Bench(number) => 100 + number,
        };
        self.address(last, port)
    }

    pub fn address(&self, last: u8, port: u16) -> SocketAddr {
        ([127, self.subnet[0], self.subnet[1], last], port).into()
    }

    pub fn url(&self, host: Host) -> String {
        format!("http://{}", self.at(host, API_PORT))
    }

    pub fn link(&self, member: Host) -> SocketAddr {
        self.at(member, LINK_PORT)
    }

    /// The only address of a member that any other process hears of.
    pub fn relay(&self, member: Host) -> SocketAddr {
        self.at(member, RELAY_PORT)
    }
}

pub fn configure(facility: &Facility, host: Host) -> anyhow::Result<()> {
    let (addresses, folder) = (&facility.addresses, facility.folder_of(host));
    fs::create_dir_all(&folder)?;
    let api = addresses.at(host, API_PORT);
    let mut text = "version = 1\ndata_dir = \"data\"\n".to_owned();
    if host.is_member() {
        let (link, relay) = (addresses.link(host), addresses.relay(host));
        text += &format!("api.listen = \"{api}\"\n");
        text += &format!("link = {{ listen = \"{link}\", advertise = \"{relay}\" }}\n");
    } else {
        text += &format!("listen = \"{api}\"\n");
    }
    let others = facility.size.members().into_iter().filter(|it| *it != host);
    let seeds: Vec<_> = others.map(|it| addresses.relay(it).to_string()).collect();
    text += &format!("discovery = {{ mdns = \"off\", seeds = {seeds:?} }}\n");

    let devices = facility.size.devices();
    for device in devices.into_iter().filter(|device| device.host() == host) {
        let (name, address) = (device.kind.name(), facility.instruments.address(device));
        fs::write(folder.join(format!("{name}.toml")), device.kind.profile()?)?;
        text += &format!(
            "\n[[device]]\nname = \"{name}\"\nprofile = \"./{name}.toml\"\n\
             address = \"{address}\"\nmode = \"simulated\"\n"
        );
    }
    Ok(fs::write(folder.join(CONFIG_FILE), text)?)
}
