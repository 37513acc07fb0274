//! `labfabric extensions`.

use std::fs::File;
use std::path::{Path, PathBuf};

use fabric_evidence::signer::Signer;
use fabric_extension::{Pin, Profile};
use fabric_facade::methods::{ListExtensions, PinExtension, PublishEvent, UnpinExtension};
use fabric_facade::{IntoRequest, parse_param};
use fabric_source::{Mistake, Source};
use serde_json::{Value, json};

use super::access::{self, Context};
use super::failure::{Exit, Outcome};
use super::input::read_object;
use super::output::{self, word};
use super::session::Session;
use super::staged::Staged;
use super::{Connection, keys};

#[derive(clap::Subcommand)]
pub enum Extensions {
    /// Approve a profile: write its schema's digest and your signature into its file
    Sign {
        file: PathBuf,
        /// The organisation's secret key, from `labfabric keygen`
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
    },
    /// Have the facility know a signed profile, or a later version of it
    Pin {
        file: PathBuf,
        /// The organisation's public key
        #[arg(long)]
        signed_by: Signer,
    },
    /// Forget one major version of a profile
    Unpin { uri: String, major: u64 },
    /// List the pinned profiles
    List,
    /// Record one of a profile's events, and tell the device's subscribers
    Publish {
        device: String,
        event: String,
        /// The profile and the event's data, as JSON or @FILE
        #[arg(long, value_name = "JSON", value_parser = read_use)]
        extension: Value,
    },
}

impl Extensions {
    pub async fn run(&self, connection: &Connection) -> Outcome {
        let context = || Context::at(connection);
        match self {
            Self::Sign { file, key } => sign(file, key),
            Self::Pin { file, signed_by } => {
                let (profile, signed_by, context) = (read(file)?, *signed_by, context()?);
                let pinned = context
                    .ask(PinExtension(Pin { profile, signed_by }))
                    .await?;
                context.show(&pinned, |it| {
                    output::line(format!("pinned: {} {}", it.uri, it.version));
                })
            }
            Self::Unpin { uri, major } => {
                let unpin = UnpinExtension {
                    uri: parse_param("uri", uri)?,
                    major: *major,
                };
                let context = context()?;
                let unpinned = context.ask(unpin).await?;
                context.show(&unpinned, |_| {
                    output::line(format!("unpinned: {uri} {major}"))
                })
            }
            Self::List => list(&context()?).await,
            Self::Publish {
                device,
                event,
                extension,
            } => publish(&context()?, device, event, extension).await,
        }
    }
}

/// One entry of `x-extensions`. The facility says what is wrong with its members.
pub fn read_use(argument: &str) -> Result<Value, String> {
    let object = read_object(argument).map_err(|failure| failure.error.message.clone())?;
    Ok(object.into())
}

pub fn read(file: &Path) -> Result<Profile, Mistake> {
    let source = Source::read(file, File::open(file))?;
    let profile: Profile = source.parse_json()?;
    profile.check().map_err(|why| source.mistake(why))?;
    Ok(profile)
}

fn sign(file: &Path, key_file: &Path) -> Outcome {
    let (mut profile, key) = (read(file)?, keys::read(key_file)?);
    profile.sign(&key);
    let mut staged = Staged::create(file)?;
    staged.write(format!("{:#}\n", json!(profile)).as_bytes())?;
    staged.commit()?;
    let signer = Signer(key.verifying_key());
    output::line(format!(
        "{} {} is signed by {signer}",
        profile.uri, profile.version
    ));
    Ok(Exit::Success)
}

async fn list(context: &Context) -> Outcome {
    let pinned = context.ask(ListExtensions {}).await?;
    let header = ["URI", "VERSION", "CRITICAL", "APPROVED BY", "SIGNED BY"];
    let row = |pin: &Pin| {
        let it = &pin.profile;
        [
            word(&it.uri),
            word(&it.version),
            word(&it.critical),
            word(&it.approved_by),
            word(&pin.signed_by),
        ]
    };
    context.show(&pinned, |pinned| {
        access::list("extensions", header, pinned.extensions.iter().map(row))
    })
}

async fn publish(context: &Context, device: &str, event: &str, extension: &Value) -> Outcome {
    let (devices, labels) = ([context.device(device).await?], Default::default());
    let publish = PublishEvent {
        device_id: Some(devices[0].clone()),
        event: event.to_owned(),
        extension: parse_param("extension", extension)?,
    };
    let session = Session::enter(&context.client, None, &devices, &labels, None).await?;
    let published = context.ask(publish.in_session(&session.id)).await;
    session.leave().await;
    context.show(&published?, |receipt| {
        output::line(format!("recorded: {}", receipt.receipt_id));
    })
}
