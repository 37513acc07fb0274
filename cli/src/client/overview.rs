//! `hello`, `devices` and `describe`: what is there.

use fabric_envelope::reference;
use fabric_facade::methods::{Hello, ListDevices, Product};
use fabric_facade::{Document, IntoRequest};
use fabric_schemas::manifest::Manifest;
use fabric_schemas::status::SafetyStatus;
use fabric_schemas::{CapabilityId, MHS_VERSION};

use super::directory::{self, Directory};
use super::failure::{Exit, Outcome};
use super::output::{self, word};
use super::{Connection, outputs};

pub async fn hello(connection: &Connection) -> Outcome {
    let params = Hello {
        protocol_versions: Some(vec![MHS_VERSION.to_owned()]),
        client: Some(Product::labfabric()),
    };
    let hello = connection.client()?.send(params.verbatim()).await?;
    if connection.json {
        output::json(&hello);
        return Ok(Exit::Success);
    }
    output::line(hello.endpoint_id.as_str());
    let server = format!("{} {}", hello.server.name, hello.server.version);
    let versions = format!("{}, wire {}", hello.spec_version, hello.mhs_version);
    output::facts([
        ("server", server),
        ("OpenMHS", versions),
        ("time", word(&hello.time.now)),
        ("devices", hello.devices.len().to_string()),
        ("features", word(&hello.features)),
    ]);
    output::line("limits");
    let limits = hello.limits.iter();
    output::facts(limits.map(|(name, limit)| (name.as_str(), word(limit))));
    output::not_certified();
    Ok(Exit::Success)
}

pub async fn devices(connection: &Connection) -> Outcome {
    let client = connection.client()?;
    let devices = client
        .send(ListDevices::manifests::<Document<Manifest>>())
        .await?
        .devices;
    if connection.json {
        output::json(&devices);
        return Ok(Exit::Success);
    }
    let manifests: Vec<Manifest> = devices.into_iter().map(|it| it.typed).collect();
    if manifests.is_empty() {
        output::line("No device: no bench has joined, or you have no grant on any.");
    } else {
        let found = client.survey().await;
        let row = |manifest: &Manifest| {
            let state = match found.get(&manifest.device_id) {
                Some(status) if manifest.description.has_stop_path() => {
                    outputs::summary(status, "off")
                }
                Some(status) => outputs::summary(status, ""),
                None => "UNKNOWN",
            };
            device_row(manifest, state)
        };
        let header = ["DEVICE", "MODE", "RISK", "OUTPUT", "NAME", "WRITE", "CALL"];
        output::table(header, manifests.iter().map(row));
        let remarks: Vec<_> = found.values().filter_map(remark).collect();
        if !remarks.is_empty() {
            output::line("");
        }
        remarks.into_iter().for_each(output::line);
    }
    output::not_certified();
    Ok(Exit::Success)
}

/// A sentence about a device that is not known to be off.
fn remark(status: &SafetyStatus) -> Option<String> {
    let mut facts = Vec::from_iter(match &status.output {
        Some(on) => Some(format!("is {}", outputs::describe(on))),
        None if status.may_still_be_on() => {
            Some("is stopped, and has NOT confirmed its safe state".to_owned())
        }
        None => (status.unreachable).then(|| "is in an unknown state".to_owned()),
    });
    facts.extend(status.unreachable.then(|| outputs::SILENT.to_owned()));
    (!facts.is_empty()).then(|| format!("{} {}.", status.device_id.path(), facts.join("; ")))
}

fn device_row(manifest: &Manifest, output: &str) -> [String; 7] {
    let device = &manifest.description;
    let (mut writable, mut callable) = (Vec::new(), Vec::new());
    for binding in &device.capabilities {
        let id = &binding.capability_id;
        if *id == CapabilityId::CONFIGURE {
            let schema = binding.input_schema.as_ref();
            let fields = schema.and_then(|schema| schema["properties"].as_object());
            writable.extend(fields.into_iter().flatten().map(|(name, _)| name.as_str()));
        } else if !id.matches("x-cap.mhs-test.*") {
            callable.push(id.short_name());
        }
    }
    [
        manifest.device_id.path().to_owned(),
        device.mode.to_string(),
        word(&device.safety.risk_class),
        output.to_owned(),
        device.display_name.clone(),
        writable.join(" "),
        callable.join(" "),
    ]
}

#[derive(clap::Args)]
pub struct Describe {
    /// The device [default: all]
    #[arg(value_name = "DEVICE")]
    device: Option<String>,
    #[arg(short = 'd', long = "device", hide = true, conflicts_with = "device")]
    device_option: Option<String>,
    #[command(flatten)]
    pub connection: Connection,
}

impl Describe {
    pub async fn run(&self) -> Outcome {
        let client = self.connection.client()?;
        let name = self.device.as_ref().or(self.device_option.as_ref());
        let manifests: Vec<Manifest> = match name {
            Some(name) => {
                let id = Directory::fetch(&client).await?.find(name)?;
                vec![directory::manifest(&client, &id).await?]
            }
            None => directory::manifests(&client).await?,
        };
        let references: Vec<_> = manifests.iter().map(|m| &m.reference).collect();
        match (self.connection.json, name) {
            (true, Some(_)) => output::json(&references[0]),
            (true, None) => output::json(&references),
            (false, _) => {
                let pages: Vec<_> = manifests.iter().map(reference::markdown).collect();
                pages.join("\n").lines().for_each(output::line);
            }
        }
        Ok(Exit::Success)
    }
}
