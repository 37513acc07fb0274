//! `labfabric ca`.

use std::path::{Path, PathBuf};

use fabric_access::Holder;
use fabric_facade::limits::MAX_DEADLINE_MS;
use fabric_facade::methods::{ListTokens, RotateCa, RotatedCa};
use fabric_facade::{Document, IntoRequest, parse_param};
use fabric_schemas::{Name, Timestamp};
use fabric_trust::spare::load_key;
use fabric_trust::{Authority, RootKey, TrustError};
use serde::Deserialize;

use super::{Context, Failure, Outcome, output};
use crate::client::staged::Staged;

#[derive(clap::Subcommand)]
pub enum Ca {
    /// Give the members a new issuing key, and shut out the old one. Commands go on meanwhile
    Rotate(Rotate),
}

#[derive(clap::Args)]
pub struct Rotate {
    /// The facility's root.key. It does not leave this machine
    #[arg(long, value_name = "FILE")]
    root_key: PathBuf,
    /// Once, if the members still hold the root key: first save it from this data folder as --root-key
    #[arg(long, value_name = "DIR")]
    take_from: Option<PathBuf>,
    /// Why, for the record
    #[arg(long)]
    reason: String,
}

fn unusable(error: TrustError) -> Failure {
    Failure::usage(error.to_string(), "")
}

/// Only a `root.key` makes a second person, so a facility that has one has such a file.
async fn may_have_no_key_file(context: &Context) -> bool {
    let first = Holder::of_first_release();
    let listed = context.ask(ListTokens {}).await;
    listed.is_ok_and(|listed| {
        let mut holders = listed.tokens.iter().map(|it| &it.holder);
        holders.all(|it| *it == first || it.issuer.is_some())
    })
}

impl Ca {
    pub async fn run(&self, context: &Context) -> Outcome {
        let Self::Rotate(rotate) = self;
        if let Some(folder) = rotate
            .take_from
            .as_ref()
            .filter(|_| !rotate.root_key.exists())
        {
            take_root_key(folder, &rotate.root_key)?;
        }
        let root = match RootKey::read(&rotate.root_key) {
            Err(error) if !rotate.root_key.exists() && may_have_no_key_file(context).await => {
                let remedy = "A facility from release 0.1.0 has no root.key yet: on a member's machine, add --take-from with its data folder.";
                return Err(Failure::usage(error.to_string(), remedy));
            }
            root => root.map_err(unusable)?,
        };
        let rotated = match rotate.send(context, &root, Timestamp::now()).await {
            // This machine's clock is not the facility's.
            Err(failure) if failure.error.has_reason("key_misdated") => {
                let date = failure.error.details.get("date");
                let date = date.and_then(|date| Timestamp::deserialize(date).ok());
                rotate.send(context, &root, date.ok_or(failure)?).await
            }
            rotated => rotated,
        }?;
        let shown = context.show(&rotated, show);
        warn_of_absentees(&rotated);
        shown
    }
}

impl Rotate {
    async fn send(
        &self,
        context: &Context,
        root: &RootKey,
        date: Timestamp,
    ) -> Result<Document<RotatedCa>, Failure> {
        let new = root.new_issuing_key(date).map_err(unusable)?;
        let rotate = RotateCa {
            certificate_pem: new.certificate_pem().to_owned(),
            key_pem: new.key_pem(),
            reason: parse_param("reason", &self.reason)?,
        };
        context.ask(rotate.deadline_ms(MAX_DEADLINE_MS)).await
    }
}

/// The file is durable before any member is asked to give the key up.
fn take_root_key(folder: &Path, to: &Path) -> Result<(), Failure> {
    let held = load_key(folder, Authority::load).map_err(unusable)?;
    let held = held.filter(Authority::is_root).ok_or_else(|| {
        Failure::usage(
            format!("{} holds no root key", folder.display()),
            "Name a member's data folder. If the key has been taken already, name that file as --root-key.",
        )
    })?;
    let text = RootKey::from_pem(held.ca_pem(), &held.key_pem()).and_then(|root| root.to_text());
    let mut file = Staged::create_secret(to)?;
    file.write(text.map_err(unusable)?.as_bytes())?;
    file.commit()?;
    output::note(format!(
        "Saved the root key to {}. Move it off this machine, and keep two copies: it alone opens later backups.",
        to.display()
    ));
    Ok(())
}

fn show(rotated: &RotatedCa) {
    let date = rotated.revoked_before;
    output::line(format!("Issuing keys from before {date} are revoked."));
    let members = rotated.members.iter().map(|it| match &it.address {
        Some(address) => format!("{} at {address}", it.name),
        None => it.name.to_string(),
    });
    let benches = rotated.benches.iter().map(Name::as_str);
    output::facts([
        ("new key at", Vec::from_iter(members).join(", ")),
        ("renewed", Vec::from_iter(benches).join(", ")),
    ]);
    output::note(format!(
        "Give whoever verifies your evidence a new checkpoint, or `--revoked-before {date}`."
    ));
}

fn warn_of_absentees(rotated: &RotatedCa) {
    for name in &rotated.left_out {
        output::note(format!(
            "warning: the member {name} was not in touch, and is shut out. Destroy its data folder, and start it with a token from `labfabric join-token control {name}`"
        ));
    }
    for name in &rotated.away {
        output::note(format!(
            "warning: the bench {name} was not in touch. It catches up by itself when it meets a member, and trusts the old key until then"
        ));
    }
}
