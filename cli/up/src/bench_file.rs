//! Putting devices into a bench's file, beside those that its user wrote.

use std::path::Path;

use anyhow::{bail, ensure};
use fabric_config::{BenchConfig, Source};
use fabric_drivers::Address;
use fabric_schemas::Name;
use toml_edit::{ArrayOfTables, Item, Table, Value};

use crate::attach::Attachment;
use crate::edited::{Edited, set};

const VIRTUAL_DEVICES: [&str; 5] = ["register", "laser", "stage", "thermo", "world"];
/// In the order of the addresses that [`BenchFile::add_simulated`] takes.
const PROFILE_DEVICES: [&str; 2] = ["psu", "pump"];

pub struct BenchFile(pub(crate) Edited);

/// What an attachment with no name means, if the file has its profile at another address.
#[derive(Clone, Copy, PartialEq)]
pub enum SameProfile {
    /// That instrument has moved.
    Moved,
    /// This is one more of its kind.
    Another,
}

/// Where an attachment went.
pub struct Placed {
    pub name: Name,
    /// The address that this name had until now, if that was another.
    pub moved_from: Option<String>,
}

fn text<'a>(device: &'a Table, key: &str) -> Option<&'a str> {
    device.get(key)?.as_str()
}

/// Whether it is one of the simulated devices of `up`, and the user has not made it their own.
fn is_simulated(device: &Table) -> bool {
    let name = text(device, "name").unwrap_or_default();
    let is_here = |it: &str| it.starts_with("tcp://127.0.0.1:") || it.ends_with("/pump.tty");
    let is_virtual = VIRTUAL_DEVICES.contains(&name) && text(device, "virtual") == Some(name);
    is_virtual
        || PROFILE_DEVICES.contains(&name)
            && text(device, "profile") == Some(name)
            && text(device, "mode") == Some("simulated")
            && text(device, "address").is_some_and(is_here)
}

/// An attachment would take the name of a simulated device. It is a mistake on the command line.
#[derive(Debug, thiserror::Error)]
#[error(
    "the bench already has a simulated `{0}`; choose another name, with \
     `--attach NAME=PROFILE=ADDRESS` or `add --name NAME`, or run `up --no-simulated`"
)]
pub struct NameTaken(Name);

pub fn check_name(
    attachment: &Attachment,
    is_taken: impl Fn(&str) -> bool,
) -> Result<(), NameTaken> {
    let name = (attachment.name.as_ref()).unwrap_or(attachment.profile.name());
    let mut simulated = VIRTUAL_DEVICES.into_iter().chain(PROFILE_DEVICES);
    match simulated.any(|it| *name == it && is_taken(it)) {
        true => Err(NameTaken(name.clone())),
        false => Ok(()),
    }
}

impl BenchFile {
    pub fn open(path: &Path) -> anyhow::Result<Self> {
        Ok(Self::new(Edited::open(path)?))
    }

    pub(crate) fn new(mut file: Edited) -> Self {
        // `device = [{…}]` can take no `[[device]]` after it.
        if file.document.get("device").is_some_and(Item::is_array)
            && let Some(inline) = file.document.remove("device")
        {
            match inline.into_array_of_tables() {
                Ok(tables) => drop(file.document.insert("device", tables.into())),
                Err(empty) if empty.as_array().is_some_and(|it| it.is_empty()) => {}
                Err(mistaken) => drop(file.document.insert("device", mistaken)),
            }
        }
        Self(file)
    }

    pub fn save(&self) -> anyhow::Result<()> {
        self.0.save()
    }

    /// What a bench would read from it.
    pub fn config(&self) -> anyhow::Result<BenchConfig> {
        let source = Source::new(self.0.path.display(), &self.0.document.to_string());
        Ok(BenchConfig::parse(&self.0.path, source)?)
    }

    fn devices(&self) -> impl Iterator<Item = &Table> {
        let tables = self.0.document.get("device");
        tables
            .and_then(Item::as_array_of_tables)
            .into_iter()
            .flatten()
    }

    fn tables(&mut self) -> Option<&mut ArrayOfTables> {
        self.0.document.get_mut("device")?.as_array_of_tables_mut()
    }

    fn device(&self, name: &str) -> Option<&Table> {
        self.devices().find(|it| text(it, "name") == Some(name))
    }

    /// Sets keys of the device `name`, which goes to the end of the file if it is new.
    fn update(&mut self, name: &str, change: impl FnOnce(&mut Table)) -> anyhow::Result<()> {
        if self.device(name).is_none() {
            let table = format!("[[device]]\nname = {}\n", Value::from(name));
            (self.0).rewrite(|text| format!("{}\n\n{table}", text.trim_end()))?;
        }
        let mut devices = self.tables().into_iter().flat_map(ArrayOfTables::iter_mut);
        if let Some(device) = devices.find(|it| text(it, "name") == Some(name)) {
            change(device);
        }
        Ok(())
    }

    /// Adds those simulated devices whose names are free.
    pub(crate) fn add_simulated(&mut self, addresses: &[Address; 2]) -> anyhow::Result<()> {
        for kind in VIRTUAL_DEVICES {
            if self.device(kind).is_none() {
                self.update(kind, |device| set(device, "virtual", kind))?;
            }
        }
        for (name, address) in PROFILE_DEVICES.into_iter().zip(addresses) {
            if self.device(name).is_none() {
                self.update(name, |device| {
                    set(device, "profile", name);
                    set(device, "mode", "simulated");
                    set(device, "armed", true);
                    set(device, "address", address.to_string());
                })?;
            }
        }
        Ok(())
    }

    /// The simulators are at new addresses after each start.
    pub(crate) fn move_simulated(&mut self, addresses: &[Address; 2]) -> anyhow::Result<()> {
        for (name, address) in PROFILE_DEVICES.into_iter().zip(addresses) {
            if self.device(name).is_some_and(is_simulated) {
                self.update(name, |device| set(device, "address", address.to_string()))?;
            }
        }
        Ok(())
    }

    pub(crate) fn remove_simulated(&mut self) {
        if let Some(tables) = self.tables() {
            tables.retain(|device| !is_simulated(device));
        }
    }

    /// Takes out the tables that `up` wrote when an attachment was for one run, and returns their
    /// names. Another instrument may be at such an address by now.
    pub(crate) fn remove_one_run_attachments(&mut self) -> Vec<String> {
        let is_attached = |device: &Table| {
            let keys = device.iter().map(|(key, _)| key);
            keys.eq(["name", "profile", "mode", "armed", "address"]) && !is_simulated(device)
        };
        let attached = self.devices().filter(|it| is_attached(it));
        let names = attached.filter_map(|it| text(it, "name").map(str::to_owned));
        let names = names.collect();
        if let Some(tables) = self.tables() {
            tables.retain(|device| !is_attached(device));
        }
        names
    }

    /// Gives each attachment a device. One that the file has already keeps its other keys.
    pub fn attach(
        &mut self,
        attachments: &[Attachment],
        same_profile: SameProfile,
    ) -> anyhow::Result<Vec<Placed>> {
        // An instrument keeps its name, in whatever order the attachments come.
        let known = |it: &Attachment| it.name.clone().or_else(|| self.name_of(it));
        let mut names = Vec::from_iter(attachments.iter().map(known));
        let mut placed = Vec::new();
        for (index, attachment) in attachments.iter().enumerate() {
            check_name(attachment, |name| {
                self.device(name).is_some_and(is_simulated)
            })
            .or_else(|taken| self.name_of(attachment).map(drop).ok_or(taken))?;
            let name = match names[index].clone() {
                Some(name) => name,
                None => self.free_name(attachment, &names, same_profile)?,
            };
            names[index] = Some(name.clone());
            placed.push(self.put(name, attachment)?);
        }
        Ok(placed)
    }

    fn has_profile(&self, device: &Table, attachment: &Attachment) -> bool {
        let file = |written: &str| self.0.path.with_file_name("").join(written).canonicalize();
        let ours = file(&attachment.source).ok();
        text(device, "profile").is_some_and(|written| {
            written == attachment.source || ours.is_some() && file(written).ok() == ours
        })
    }

    /// The device that is this profile at this address.
    fn name_of(&self, attachment: &Attachment) -> Option<Name> {
        let mut devices = self.devices().filter(|it| !is_simulated(it));
        let same = devices.find(|it| self.has_profile(it, attachment) && is_at(it, attachment));
        text(same?, "name")?.parse().ok()
    }

    /// The profile's name, or that with a number after it.
    fn free_name(
        &self,
        attachment: &Attachment,
        taken: &[Option<Name>],
        same_profile: SameProfile,
    ) -> anyhow::Result<Name> {
        let base = attachment.profile.name();
        for number in 1..=fabric_config::MAX_DEVICES + 1 {
            let name = match number {
                1 => base.clone(),
                _ => format!("{base}-{number}").parse()?,
            };
            let is_free = self.device(name.as_str()).is_none_or(|device| {
                same_profile == SameProfile::Moved && self.is_akin(device, attachment)
            });
            if is_free && !taken.iter().flatten().any(|it| *it == name) {
                return Ok(name);
            }
        }
        bail!("the bench has no room for another `{base}`")
    }

    /// Whether the attachment can be this device, with a new address or with a new profile.
    fn is_akin(&self, device: &Table, attachment: &Attachment) -> bool {
        let is_there = attachment.address.is_some() && is_at(device, attachment);
        self.has_profile(device, attachment) || is_there && device.contains_key("profile")
    }

    fn put(&mut self, name: Name, attachment: &Attachment) -> anyhow::Result<Placed> {
        let former = self.device(name.as_str());
        ensure!(
            former.is_none_or(|it| self.is_akin(it, attachment) && !is_simulated(it)),
            "{} has another device that is named `{name}`; choose another name",
            self.0.path.display()
        );
        let moved = former.filter(|it| !is_at(it, attachment));
        let moved_from = moved.and_then(|it| text(it, "address")).map(str::to_owned);
        let keeps_profile = former.is_some_and(|it| self.has_profile(it, attachment));
        let mut more = Vec::new();
        for (key, value) in &attachment.more {
            more.push((key, value.to_string().parse::<Value>()?));
        }
        let is_usual_mode = attachment.mode == attachment.profile.physical_mode();
        self.update(name.as_str(), |device| {
            if !keeps_profile {
                set(device, "profile", attachment.source.as_str());
                device.remove("signed_by");
                device.remove("confined");
            }
            match &attachment.address {
                Some(address) => set(device, "address", address.to_string()),
                None => drop(device.remove("address")),
            }
            // What the user made of an instrument stays, as long as it is the same instrument.
            if !(is_usual_mode && moved_from.is_none() && device.contains_key("mode")) {
                set(device, "mode", attachment.mode.to_string());
            }
            if attachment.arms && !keeps_profile && !device.contains_key("armed") {
                set(device, "armed", true);
            }
            for (key, value) in more {
                set(device, key, value);
            }
        })?;
        Ok(Placed { name, moved_from })
    }
}

fn is_at(device: &Table, attachment: &Attachment) -> bool {
    text(device, "address").and_then(|it| it.parse().ok()) == attachment.address
}

#[cfg(test)]
mod tests {
    use super::*;

    const USERS: &str = "# Room 12\nversion = 1\ndata_dir = 'data'  # on the SSD\n\n\
        [[device]]  # the old one\nname = 'julabo'\nprofile = 'julabo'\n\
        address = 'tcp://10.0.0.1:1'  # by the door\nmode = 'hardware'\narmed = false\n\
        # watchdog_ms = 500\n";

    fn attach(text: &str, attached: &[&str], rule: SameProfile) -> (Vec<String>, String) {
        let mut file = BenchFile::new(Edited::new("/lab/bench.toml".as_ref(), text).unwrap());
        let attached = Vec::from_iter(attached.iter().map(|it| it.parse().unwrap()));
        let placed = file.attach(&attached, rule).unwrap();
        file.config().unwrap();
        let names = placed.iter().map(|it| it.name.to_string()).collect();
        (names, file.0.document.to_string())
    }

    #[test]
    fn a_new_device_follows_all_that_the_user_wrote() {
        let (names, text) = attach(USERS, &["julabo=tcp://10.0.0.2:1"], SameProfile::Another);
        assert_eq!(names, ["julabo-2"]);
        let added = text.strip_prefix(USERS).unwrap();
        assert!(added.contains("armed = true"), "{added}");
    }

    #[test]
    fn an_instrument_keeps_its_name_in_any_order_and_its_keys_when_it_moves() {
        let both = ["julabo=tcp://10.0.0.2:1", "julabo=tcp://10.0.0.1:1"];
        let (names, _) = attach(USERS, &both, SameProfile::Moved);
        assert_eq!(names, ["julabo-2", "julabo"]);

        let (names, text) = attach(USERS, &both[..1], SameProfile::Moved);
        assert_eq!(names, ["julabo"]);
        assert!(text.contains("\"tcp://10.0.0.2:1\"  # by the door\n"));
        assert!(text.contains("armed = false"), "{text}");
    }

    #[test]
    fn devices_in_an_inline_list_are_kept() {
        for list in ["[]", "[{ name = 'r', virtual = 'register' }]"] {
            let users = format!("version = 1\ndata_dir = 'data'\ndevice = {list}");
            let (_, text) = attach(&users, &["julabo=tcp://10.0.0.2:1"], SameProfile::Another);
            assert_eq!(text.contains("register"), list != "[]");
        }
    }
}
