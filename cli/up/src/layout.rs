//! The files in the folder of `up`.

use std::collections::BTreeMap;
use std::env;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use fabric_config::{BenchConfig, Discovery, Mdns, Source, VERSION};
use fabric_drivers::Address;
use fabric_node::LOCAL_TOKEN_FILE;
use fabric_proto::Role;
use fabric_schemas::{EndpointId, Name};
use serde::{Deserialize, Serialize};
use toml_edit::{Array, Item, Value};

use crate::attach::Attachment;
use crate::bench_file::{BenchFile, SameProfile, check_name};
use crate::children::Children;
use crate::edited::{Edited, set};
use crate::folder::{Folder, Readers};
use crate::founding::{self, CONTROL_FILE, DATA};
use crate::ports::{self, Ports};
use crate::{MAX_BENCHES, MAX_CONTROLS, Spec};

const FACILITY: &str = "demo";
const FACILITY_FILE: &str = "facility.json";
pub const SIZE_FILE: &str = "up.toml";
pub const BENCH_FILE: &str = "bench.toml";
pub const ADAPTER_KEY: &str = "adapters.key";
const REWRITTEN: &str = "# `labfabric up` rewrites this file each time it starts.\n";
const KEPT: &str = "# At each start, `labfabric up` sets the addresses of its processes and \
                    simulators here.\n# All else is yours to change, and stays.\n";

/// Creates the facility, unless the folder has it already.
pub fn found(folder: &Folder) -> anyhow::Result<()> {
    if founding::is_founded(folder) {
        return Ok(());
    }
    let (facility, member) = (Name::literal(FACILITY), Name::literal("c1"));
    let data = format!("{member}/{DATA}");
    founding::begin(folder, &data, &[founding::ROOT_KEY])?;
    founding::found(folder, &data, &facility, &member)
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Size {
    pub controls: u16,
    pub benches: u16,
    #[serde(default = "by_default")]
    pub simulated: bool,
}

fn by_default() -> bool {
    true
}

impl Size {
    /// The size that the folder has, if `up` has run in it.
    pub fn saved(dir: &Path) -> anyhow::Result<Option<Self>> {
        let path = dir.join(SIZE_FILE);
        let read = || Source::read(&path, File::open(&path))?.parse_versioned(VERSION);
        Ok(path.exists().then(read).transpose()?)
    }

    /// A facility can grow but not shrink: a member that was left out would count against
    /// the quorum, and a bench would fail every facility-wide stop.
    pub fn choose(before: Option<Self>, spec: &Spec) -> anyhow::Result<Self> {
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
                spec.dir.display()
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
        let simulated = spec.simulated.or(before.map(|it| it.simulated));
        Ok(Self {
            controls,
            benches,
            simulated: simulated.unwrap_or_else(by_default),
        })
    }

    pub fn save(self, folder: &Folder) -> anyhow::Result<()> {
        if !folder.has(SIZE_FILE) {
            folder.expect_none_of(&[FACILITY_FILE, founding::CA_FILE, "c1", "b1"])?;
        }
        let (controls, benches) = (self.controls, self.benches);
        let mut text =
            format!("{REWRITTEN}version = {VERSION}\ncontrols = {controls}\nbenches = {benches}\n");
        if !self.simulated {
            text += "simulated = false\n";
        }
        folder.write(SIZE_FILE, &text, Readers::Anyone)
    }

    /// Refuses what can be seen to be wrong without the benches' files.
    pub fn check(self, attachments: &[Attachment], is_new: bool) -> anyhow::Result<()> {
        for (index, one) in attachments.iter().enumerate() {
            let bench = bench_of(one);
            ensure!(
                (0..self.benches).any(|index| bench_name(index) == bench),
                "the facility has no bench {bench}; `--benches` adds more"
            );
            check_name(one, |_| self.simulated && is_new)?;
            for earlier in &attachments[..index] {
                let is_same_bench = bench_of(earlier) == bench;
                if let Some(name) = one.name.as_ref().filter(|_| is_same_bench) {
                    ensure!(
                        earlier.name != one.name,
                        "two attached instruments are named `{name}`"
                    );
                }
                if let Some(address) = &one.address {
                    let is_neighbour = is_same_bench && earlier.source != one.source;
                    ensure!(
                        earlier.address != one.address || is_neighbour,
                        "{address} is attached twice"
                    );
                }
            }
        }
        Ok(())
    }
}

fn bench_of(attachment: &Attachment) -> String {
    let named = attachment.bench.as_ref();
    named.map_or_else(|| bench_name(0), Name::to_string)
}

/// A process's file, or `new` if it has none yet.
fn open_or(path: &str, new: &str) -> anyhow::Result<Edited> {
    let path = Path::new(path);
    if !path.exists() {
        return Edited::new(path, &format!("{KEPT}{new}"));
    }
    let mut file = Edited::open(path)?;
    file.rewrite(|text| text.replacen(REWRITTEN, KEPT, 1))?;
    Ok(file)
}

/// One control member or bench.
pub struct Process {
    pub role: Role,
    pub name: Name,
    api: SocketAddr,
    pub dir: String,
    pub argv: [String; 4],
    /// What a bench was started with.
    pub bench: Option<BenchConfig>,
}

impl Process {
    fn new(folder: &Folder, role: Role, name: &str, api: SocketAddr) -> anyhow::Result<Self> {
        let (command, file) = match role {
            Role::Control => ("control", format!("{name}/{CONTROL_FILE}")),
            Role::Bench => ("node", format!("{name}/{BENCH_FILE}")),
        };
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
            bench: None,
        })
    }

    pub fn file(&self) -> &str {
        &self.argv[3]
    }

    pub fn url(&self) -> String {
        format!("http://{}", self.api)
    }

    pub fn data_dir(&self) -> PathBuf {
        let own = self.bench.as_ref().map(|it| it.data_dir.clone());
        own.unwrap_or_else(|| Path::new(&self.dir).join(DATA))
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
    let configure = |(index, link): (u16, &SocketAddr)| -> anyhow::Result<_> {
        let others = links.iter().filter(|other| *other != link);
        let discovery = Discovery {
            mdns: Mdns::Loopback,
            seeds: others.map(SocketAddr::to_string).collect(),
        };
        let api = ports.take(ports::MEMBER_API + index)?;
        let process = Process::new(folder, Role::Control, &format!("c{}", index + 1), api)?;
        let new = founding::control_file(api, *link, None, &discovery)?;
        let mut file = open_or(process.file(), &new)?;
        set(file.table("api")?, "listen", api.to_string());
        set(file.table("link")?, "listen", link.to_string());
        let table = file.table("discovery")?;
        let former = table.get("seeds").and_then(Item::as_array);
        let former = former.into_iter().flatten().filter_map(Value::as_str);
        let users = former.filter(|seed| !seed.starts_with("127.0.0.1:"));
        let seeds = Array::from_iter(discovery.seeds.iter().map(String::as_str).chain(users));
        set(table, "seeds", seeds);
        file.save()?;
        Ok(process)
    };
    (0..).zip(&links).map(configure).collect()
}

pub fn bench_name(index: u16) -> String {
    format!("b{}", index + 1)
}

/// What a bench's file is to have of the simulated devices.
pub enum Simulated {
    /// Those that it has now, at these addresses. A new file has them all.
    Kept([Address; 2]),
    All([Address; 2]),
    /// The facility has none. A device that looks like one is the user's.
    None,
}

/// Takes the simulated devices out of the files of a facility that has had them until now.
pub fn remove_simulated(folder: &Folder, benches: u16) -> anyhow::Result<()> {
    let files = (0..benches).map(|index| format!("{}/{BENCH_FILE}", bench_name(index)));
    for name in files.filter(|it| folder.has(it)) {
        let mut file = BenchFile::open(folder.at(&name).as_ref())?;
        file.remove_simulated();
        file.save()?;
    }
    Ok(())
}

/// The file is written only if its bench would accept the attachments.
pub fn configure_bench(
    folder: &Folder,
    index: u16,
    ports: &mut Ports,
    simulated: Simulated,
    attached: &[Attachment],
) -> anyhow::Result<Process> {
    let (name, api) = (bench_name(index), ports.take(ports::BENCH_API + index)?);
    let mut process = Process::new(folder, Role::Bench, &name, api)?;
    let is_new = !Path::new(process.file()).exists();
    let was_for_one_run =
        fs::read_to_string(process.file()).is_ok_and(|it| it.starts_with(REWRITTEN));
    let new = format!(
        "version = {VERSION}\ndata_dir = \"{DATA}\"\nlisten = \"{api}\"\n\n\
         [discovery]\nmdns = \"loopback\"\n"
    );
    let mut file = BenchFile::new(open_or(process.file(), &new)?);
    set(file.0.document.as_table_mut(), "listen", api.to_string());
    match &simulated {
        Simulated::Kept(addresses) if !is_new => file.move_simulated(addresses)?,
        Simulated::Kept(addresses) | Simulated::All(addresses) => {
            file.move_simulated(addresses)?;
            file.add_simulated(addresses)?;
        }
        Simulated::None => {}
    }
    let detached = match was_for_one_run {
        true => file.remove_one_run_attachments(),
        false => Vec::new(),
    };
    let own = attached.iter().filter(|it| bench_of(it) == name);
    let mut attached = Vec::from_iter(own.cloned());
    for attachment in &mut attached {
        attachment.sign(folder.at(ADAPTER_KEY).as_ref())?;
    }
    let placed = file.attach(&attached, SameProfile::Moved)?;
    let config = process.bench.insert(file.config()?);
    if !attached.is_empty() {
        fabric_node::check(config)?;
    }
    file.save()?;
    for device in detached {
        if !placed.iter().any(|it| it.name.as_str() == device) {
            tracing::warn!(
                "{name}/{device} was attached for one run, and is gone. Attach it again, and it stays"
            );
        }
    }
    for device in placed {
        if let Some(former) = device.moved_from {
            tracing::warn!(
                "{name}/{} has moved from {former}. To have both, attach both",
                device.name
            );
        }
    }
    Ok(process)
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
        token_file: Option<PathBuf>,
        pid: Option<u32>,
        dir: &'a str,
        argv: &'a [String],
    }
    let entries = |role: Role| {
        let of_role = processes.iter().filter(|process| process.role == role);
        let entries = of_role.map(|process| Entry {
            name: &process.name,
            url: process.url(),
            token_file: (role == Role::Bench).then(|| process.data_dir().join(LOCAL_TOKEN_FILE)),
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
            (
                "second-operator",
                folder.at(founding::SECOND_OPERATOR_TOKEN),
            ),
            ("agent", folder.at(founding::AGENT_TOKEN)),
            ("viewer", folder.at(founding::VIEWER_TOKEN)),
        ]),
        controls: entries(Role::Control),
        benches: entries(Role::Bench),
    };
    let text = serde_json::to_string_pretty(&published)? + "\n";
    folder.write(FACILITY_FILE, &text, Readers::Anyone)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names of the devices that `b1` has at a start, if its file held `text`.
    fn devices_after_start(text: &str) -> Vec<String> {
        let dir = tempfile::tempdir().unwrap();
        let folder = Folder::claim(dir.path()).unwrap();
        fs::create_dir(folder.at("b1")).unwrap();
        fs::write(folder.at("b1/bench.toml"), text).unwrap();
        let mut ports = Ports::starting_at(0);
        let bench = configure_bench(&folder, 0, &mut ports, Simulated::None, &[]).unwrap();
        let devices = bench.bench.unwrap().devices;
        devices.iter().map(|it| it.name.to_string()).collect()
    }

    #[test]
    fn a_start_takes_out_only_what_was_attached_for_one_run() {
        let devices = "version = 1\ndata_dir = 'data'\n\
            [[device]]\nname = 'julabo'\nprofile = 'julabo'\nmode = 'hardware'\narmed = true\n\
            address = 'tcp://127.0.0.1:9'\n\
            [[device]]\nname = 'register'\nvirtual = 'register'\n";
        let kept = devices_after_start(&format!("{KEPT}{devices}"));
        assert_eq!(kept, ["julabo", "register"]);
        let upgraded = devices_after_start(&format!("{REWRITTEN}{devices}"));
        assert_eq!(upgraded, ["register"]);
    }
}
