//! From the names that a person types to devices, resources and capabilities.

use fabric_facade::IntoRequest;
use fabric_facade::client::Client;
use fabric_facade::methods::{DeviceList, GetDevice, ListDevices};
use fabric_schemas::manifest::{Binding, Manifest, Resource};
use fabric_schemas::{Code, DeviceId, MhsError, json};
use fabric_source::suggest;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Failure;

/// Of every device that the caller may see.
pub async fn manifests(client: &Client) -> Result<Vec<Manifest>, MhsError> {
    Ok(client.send(ListDevices::manifests()).await?.devices)
}

pub async fn manifest(client: &Client, device: &DeviceId) -> Result<Manifest, MhsError> {
    client.send(GetDevice::manifest(device)).await
}

/// Devices named as plain words or, as the specification has it, with `--device`.
#[derive(clap::Args)]
pub struct Named {
    /// The devices [default: all]
    #[arg(value_name = "DEVICE")]
    devices: Vec<String>,
    #[arg(short = 'd', long = "device", hide = true)]
    more_devices: Vec<String>,
}

impl Named {
    pub fn names(&self) -> Vec<String> {
        [&self.devices[..], &self.more_devices].concat()
    }
}

/// The ids of an endpoint's devices.
pub struct Directory(pub Vec<DeviceId>);

impl Directory {
    pub async fn fetch(client: &Client) -> Result<Self, MhsError> {
        // A stop depends on this, so nothing else that an endpoint says of a device may fail it.
        #[derive(Deserialize, JsonSchema)]
        struct Listed {
            device_id: DeviceId,
        }
        let list = ListDevices::summaries().read_as::<DeviceList<Listed>>();
        let summaries = client.send(list).await?.devices;
        Ok(Self(summaries.into_iter().map(|s| s.device_id).collect()))
    }

    /// The one device with this id, this `bench/device` or this name.
    pub fn find(&self, name: &str) -> Result<DeviceId, Failure> {
        let found: Vec<_> = self.0.iter().filter(|id| is_named(id, name)).collect();
        match found[..] {
            [] => Err(self.unknown(name).into()),
            [id] => Ok(id.clone()),
            _ => Err(several(&format!("are named {name}"), &found)),
        }
    }

    /// The devices that `names` name, or all if there is no name.
    pub fn select(&self, names: &[String]) -> Result<Vec<DeviceId>, Failure> {
        match names {
            [] => Ok(self.0.clone()),
            _ => names.iter().map(|name| self.find(name)).collect(),
        }
    }

    fn unknown(&self, name: &str) -> MhsError {
        let name = json::abridge(name, 120);
        let typed = name.to_lowercase();
        let distance = |id: &&DeviceId| {
            let distances = spellings(id).map(|s| strsim::damerau_levenshtein(&typed, s));
            distances.into_iter().min().unwrap_or(usize::MAX)
        };
        let nearest = self.0.iter().min_by_key(distance);
        let remedy = match nearest.filter(|id| distance(id) <= 2) {
            Some(id) => format!("Did you mean {}? `labfabric devices` lists all.", id.path()),
            None => "`labfabric devices` lists those that you may use.".to_owned(),
        };
        MhsError::new(Code::DeviceUnknown, format!("no device is named {name}")).remedy(remedy)
    }
}

fn spellings(id: &DeviceId) -> [&str; 3] {
    let name = id.path().rsplit('/').next().unwrap_or_default();
    [id.as_str(), id.path(), name]
}

fn is_named(id: &DeviceId, name: &str) -> bool {
    spellings(id).contains(&name)
}

fn several(what: &str, devices: &[&DeviceId]) -> Failure {
    let paths: Vec<_> = devices.iter().map(|id| id.path()).collect();
    Failure::usage(
        format!("{} devices {what}", devices.len()),
        format!("Name one: {}", json::abridge(&paths.join(", "), 300)),
    )
}

/// The device that `names` address, and the name that is left for a resource or capability.
///
/// `names` are a device and that part of it. As the specification's commands allow, the device
/// may be left out if only one `has` the part.
pub async fn target<'a>(
    client: &Client,
    names: &[&'a str],
    has: fn(&Manifest, &str) -> bool,
) -> Result<(Manifest, Option<&'a str>), Failure> {
    if let [_, _, extra, ..] = names {
        let message = format!("{:?} is one word too many", json::abridge(extra, 80));
        let remedy = "Write values as FIELD=VALUE, with no space around the `=`.";
        return Err(Failure::usage(message, remedy));
    }
    let directory = Directory::fetch(client).await?;
    let part = match *names {
        [] => None,
        [word] if !word.contains('/') && !directory.0.iter().any(|id| is_named(id, word)) => {
            Some(word)
        }
        [device, ..] => {
            let manifest = manifest(client, &directory.find(device)?).await?;
            return Ok((manifest, names.get(1).copied()));
        }
    };
    let mut found: Vec<Manifest> = manifests(client).await?;
    found.retain(|manifest| part.is_none_or(|part| has(manifest, part)));
    match (found.len(), part) {
        (1, _) => Ok((found.remove(0), part)),
        (0, _) => Err(directory.unknown(part.unwrap_or("anything")).into()),
        _ => {
            let ids: Vec<_> = found.iter().map(|manifest| &manifest.device_id).collect();
            let what = part.map_or("could be meant".to_owned(), |part| format!("have {part}"));
            Err(several(&what, &ids))
        }
    }
}

pub fn has_resource(manifest: &Manifest, name: &str) -> bool {
    resource(manifest, name).is_ok()
}

pub fn resource<'a>(manifest: &'a Manifest, name: &str) -> Result<&'a Resource, MhsError> {
    let resources = &manifest.description.resources;
    (resources.iter().find(|r| r.resource_id == name)).ok_or_else(|| {
        let device = manifest.device_id.path();
        let message = format!("{device} has no resource {}", json::abridge(name, 80));
        let known = resources.iter().map(|r| r.resource_id.as_str());
        MhsError::new(Code::ResourceUnknown, message).remedy(suggest(name, known))
    })
}

pub fn has_capability(manifest: &Manifest, name: &str) -> bool {
    (manifest.description.capabilities.iter()).any(|b| b.capability_id.is_called(name))
}

/// The one binding of the capability called `name`, on `resource` if that is given.
pub fn binding<'a>(
    manifest: &'a Manifest,
    name: &str,
    resource: Option<&str>,
) -> Result<&'a Binding, Failure> {
    let (device, all) = (
        manifest.device_id.path(),
        &manifest.description.capabilities,
    );
    if let Some(resource) = resource {
        self::resource(manifest, resource)?;
    }
    let bound = || (all.iter()).filter(|b| resource.is_none_or(|resource| b.resource == resource));
    let found: Vec<_> = bound()
        .filter(|b| b.capability_id.is_called(name))
        .collect();
    match found[..] {
        [binding] => Ok(binding),
        [] => {
            let message = format!("{device} has no capability {}", json::abridge(name, 80));
            let known = bound().map(|b| b.capability_id.short_name());
            Err((MhsError::new(Code::NotBound, message).remedy(suggest(name, known))).into())
        }
        _ => {
            let choice = |b: &&Binding| format!("{} --resource {}", b.capability_id, b.resource);
            let choices: Vec<_> = found.iter().map(choice).collect();
            let message = format!("{name} means several things on {device}");
            Err(Failure::usage(
                message,
                format!("Name one: {}", choices.join("; ")),
            ))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_found_only_by_a_name_that_fits_no_other() {
        let ids = ["mhs://f/b1/psu", "mhs://f/b2/psu", "mhs://f/b2/pump"];
        let directory = Directory(ids.map(DeviceId::literal).into());
        for name in ["mhs://f/b2/pump", "b2/pump", "pump"] {
            assert_eq!(directory.find(name).unwrap(), ids[2]);
        }
        let remedy = |name| directory.find(name).unwrap_err().error.remediation.clone();
        assert_eq!(remedy("psu"), "Name one: b1/psu, b2/psu");
        assert!(remedy("B2/pus").starts_with("Did you mean b2/psu?"));
        assert!(!remedy("centrifuge").contains("Did you mean"));
    }
}
