//! The files in the folder of `up`.

use std::collections::BTreeMap;
use std::env;
use std::fs::File;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use fabric_config::{Discovery, Mdns, Source, VERSION};
use fabric_drivers::Address;
use fabric_node::LOCAL_TOKEN_FILE;
use fabric_proto::Role;
use fabric_schemas::manifest::Mode;
use fabric_schemas::{EndpointId, Name};
use serde::{Deserialize, Serialize};
use toml::Value;

use crate::attach::Attachment;
use crate::children::Children;
use crate::folder::{Folder, Readers};
use crate::founding::{self, CONTROL_FILE, DATA};
use crate::ports::{self, Ports};
use crate::{MAX_BENCHES, MAX_CONTROLS, Spec};

const FACILITY: &str = "demo";
const FACILITY_FILE: &str = "facility.json";
const SIZE_FILE: &str = "up.toml";
const BENCH_FILE: &str = "bench.toml";
const REWRITTEN: &str = "# `labfabric up` rewrites this file each time it starts.\n";
const VIRTUAL_DEVICES: [&str; 5] = ["register", "laser", "stage", "thermo", "world"];
/// In the order of the addresses that [`bench_file`] takes.
const PROFILE_DEVICES: [&str; 2] = ["psu", "pump"];

/// Creates the facility, unless the folder has it already.
pub fn found(folder: &Folder) -> anyhow::Result<()> {
    if founding::is_founded(folder) {
        return Ok(());
    }
    let (facility, member) = (Name::literal(FACILITY), Name::literal("c1"));
    let data = format!("{member}/{DATA}");
    founding::begin(folder, &data, &[])?;
    founding::found(folder, &data, &facility, &member)
}

/// The devices that every bench has.
pub fn simulated_devices() -> impl Iterator<Item = &'static str> {
    VIRTUAL_DEVICES.into_iter().chain(PROFILE_DEVICES)
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Size {
    pub controls: u16,
    pub benches: u16,
}

impl Size {
    /// The size asked for, which the folder remembers.
    ///
    /// A facility can grow but not shrink: a member that was left out would count against
    /// the quorum, and a bench would fail every facility-wide stop.
    pub fn choose(folder: &Folder, spec: &Spec) -> anyhow::Result<Self> {
        let before: Option<Self> = if folder.has(SIZE_FILE) {
            let path = folder.at(SIZE_FILE);
            Some(Source::read(path.as_ref(), File::open(&path))?.parse_versioned(VERSION)?)
        } else {
            folder.expect_none_of(&[FACILITY_FILE, founding::CA_FILE, "c1", "b1"])?;
            None
        };
        let choose = |what: &str, asked: Option<u16>, before: Option<u16>, max: u16| {
            let (count, least) = (asked.or(before).unwrap_or(3), before.unwrap_or(1));
            ensure!(
                (1..=max).contains(&count),
                "{SIZE_FILE} must have 1 to {max} {what}"
            );
            ensure!(
                count >= least,
                "the facility in {} has {least} {what} and cannot shrink; \
                 leave out `--{what}`, or choose another folder",
                folder.path()
            );
            Ok(count)
        };
        let controls = choose(
            "controls",
            spec.controls,
            before.map(|s| s.controls),
            MAX_CONTROLS,
        )?;
        let benches = choose(
            "benches",
            spec.benches,
            before.map(|s| s.benches),
            MAX_BENCHES,
        )?;
        let text =
            format!("{REWRITTEN}version = {VERSION}\ncontrols = {controls}\nbenches = {benches}\n");
        folder.write(SIZE_FILE, &text, Readers::Anyone)?;
        Ok(Self { controls, benches })
    }
}

/// One control member or bench.
pub struct Process {
    pub role: Role,
    pub name: Name,
    api: SocketAddr,
    pub dir: String,
    pub argv: [String; 4],
    /// How many devices a bench has.
    pub devices: usize,
}

impl Process {
    /// Writes a process's configuration into a folder of its own.
    fn configure(
        folder: &Folder,
        role: Role,
        name: &str,
        api: SocketAddr,
        config: &str,
    ) -> anyhow::Result<Self> {
        let (command, file) = match role {
            Role::Control => ("control", format!("{name}/{CONTROL_FILE}")),
            Role::Bench => ("node", format!("{name}/{BENCH_FILE}")),
        };
        folder.write(&file, &format!("{REWRITTEN}{config}"), Readers::Anyone)?;
        let program = env::current_exe()?;
        let program = program
            .to_str()
            .context("this program's path is not plain text")?;
        Ok(Self {
            role,
            name: name.parse()?,
            api,
            dir: folder.at(name),
            argv: [program, command, "--config", &folder.at(&file)].map(str::to_owned),
            devices: 0,
        })
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.api)
    }

    pub fn data_dir(&self) -> PathBuf {
        Path::new(&self.dir).join(DATA)
    }
}

/// Members know each other by their addresses, and announce themselves to benches by mDNS.
pub fn configure_members(
    folder: &Folder,
    count: u16,
    ports: &mut Ports,
) -> anyhow::Result<Vec<Process>> {
    let links = (0..count).map(|index| ports.take(ports::MEMBER_LINK + index));
    let links = links.collect::<anyhow::Result<Vec<_>>>()?;
    let configure = |(index, link): (u16, &SocketAddr)| {
        let others = links.iter().filter(|other| *other != link);
        let discovery = Discovery {
            mdns: Mdns::Loopback,
            seeds: others.map(SocketAddr::to_string).collect(),
        };
        let api = ports.take(ports::MEMBER_API + index)?;
        let config = founding::control_file(api, *link, None, &discovery)?;
        Process::configure(
            folder,
            Role::Control,
            &format!("c{}", index + 1),
            api,
            &config,
        )
    };
    (0..).zip(&links).map(configure).collect()
}

pub fn bench_name(index: u16) -> String {
    format!("b{}", index + 1)
}

pub fn configure_bench(
    folder: &Folder,
    index: u16,
    ports: &mut Ports,
    instruments: [Address; 2],
    attached: &[Attachment],
) -> anyhow::Result<Process> {
    let api = ports.take(ports::BENCH_API + index)?;
    let config = bench_file(api, instruments, attached);
    Ok(Process {
        devices: simulated_devices().count() + attached.len(),
        ..Process::configure(folder, Role::Bench, &bench_name(index), api, &config)?
    })
}

fn bench_file(api: SocketAddr, instruments: [Address; 2], attached: &[Attachment]) -> String {
    let mut text = format!(
        "version = {VERSION}\ndata_dir = \"{DATA}\"\nlisten = \"{api}\"\n\n\
         [discovery]\nmdns = \"loopback\"\n"
    );
    for kind in VIRTUAL_DEVICES {
        text += &format!("\n[[device]]\nname = \"{kind}\"\nvirtual = \"{kind}\"\n");
    }
    let simulated =
        (PROFILE_DEVICES.into_iter().zip(instruments)).map(|(name, address)| Attachment {
            name: Name::literal(name),
            profile: name.to_owned(),
            address: Some(address),
            mode: Mode::Simulated,
            more: toml::Table::new(),
        });
    for device in simulated.chain(attached.iter().cloned()) {
        let (name, mode, profile) = (device.name, device.mode, Value::from(device.profile));
        text += &format!(
            "\n[[device]]\nname = \"{name}\"\nprofile = {profile}\nmode = \"{mode}\"\narmed = true\n"
        );
        let address = (device.address).map(|it| ("address".to_owned(), it.to_string().into()));
        for (key, value) in address.into_iter().chain(device.more) {
            text += &format!("{key} = {value}\n");
        }
    }
    text
}

/// Writes `facility.json`, from which scripts learn how to reach, kill and restart each process.
pub fn publish(folder: &Folder, processes: &[Process], children: &Children) -> anyhow::Result<()> {
    #[derive(Serialize)]
    struct Published<'a> {
        endpoint_id: EndpointId,
        ca_file: String,
        token_files: BTreeMap<&'a str, String>,
        controls: Vec<Entry<'a>>,
        benches: Vec<Entry<'a>>,
    }
    #[derive(Serialize)]
    struct Entry<'a> {
        name: &'a Name,
        url: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        token_file: Option<String>,
        pid: Option<u32>,
        dir: &'a str,
        argv: &'a [String],
    }
    let entries = |role: Role| {
        let of_role = processes.iter().filter(|process| process.role == role);
        let entries = of_role.map(|process| Entry {
            name: &process.name,
            url: process.url(),
            token_file: (role == Role::Bench)
                .then(|| format!("{}/{DATA}/{LOCAL_TOKEN_FILE}", process.dir)),
            pid: children.pid(&process.name),
            dir: &process.dir,
            argv: &process.argv,
        });
        entries.collect()
    };
    let published = Published {
        endpoint_id: EndpointId::of(&Name::literal(FACILITY)),
        ca_file: folder.at(founding::CA_FILE),
        token_files: BTreeMap::from([
            ("operator", folder.at(founding::OPERATOR_TOKEN)),
            ("agent", folder.at(founding::AGENT_TOKEN)),
            ("viewer", folder.at(founding::VIEWER_TOKEN)),
        ]),
        controls: entries(Role::Control),
        benches: entries(Role::Bench),
    };
    let text = serde_json::to_string_pretty(&published)? + "\n";
    folder.write(FACILITY_FILE, &text, Readers::Anyone)
}
