//! The commands that say who belongs and who may do what. Each is a call or two, and a way to show the answer.

mod alarms;
mod approvals;
mod ca;
mod custody;
mod grants;
mod leases;
mod limits;
mod people;
mod receivers;
mod roster;
mod settings;
mod signatures;
mod time;
mod tokens;

use fabric_facade::client::Client;
use fabric_facade::{Document, IntoRequest, Readable};
use fabric_schemas::{DeviceId, Name};
use serde::de::DeserializeOwned;

pub use self::alarms::{Alarms, show_alarm};
pub use self::approvals::{Approvals, await_permit};
pub use self::ca::Ca;
pub use self::custody::{Arm, Lockout};
pub use self::grants::Grants;
pub use self::leases::Leases;
pub use self::limits::{Limits, Overrides};
pub use self::people::People;
pub use self::receivers::Receivers;
pub use self::roster::{Bench, Member};
pub use self::settings::Settings;
pub use self::signatures::Sign;
pub use self::time::Time;
pub use self::tokens::Tokens;
use super::directory::Directory;
use super::failure::{Exit, Outcome};
use super::output::{self, word};
use super::{Connection, Failure};

/// A command with several verbs. The connection's options may stand before or after the verb.
#[derive(clap::Args)]
pub struct Verbs<V: clap::Subcommand> {
    #[command(subcommand)]
    pub verb: V,
    #[command(flatten)]
    pub connection: Connection,
}

/// A facility, and how its answers are printed.
pub struct Context {
    pub(super) client: Client,
    pub(super) json: bool,
}

impl Context {
    pub fn at(connection: &Connection) -> Result<Self, Failure> {
        Ok(Self {
            client: connection.client()?,
            json: connection.json,
        })
    }

    /// Makes a call, and keeps the answer's JSON for `--json`.
    pub(super) async fn ask<R: Readable>(
        &self,
        request: impl IntoRequest<Result = R>,
    ) -> Result<Document<R>, Failure> {
        Ok(self.client.send(request.verbatim()).await?)
    }

    pub(super) async fn device(&self, name: &str) -> Result<DeviceId, Failure> {
        Directory::fetch(&self.client).await?.find(name)
    }

    pub(super) fn show<T>(&self, answer: &Document<T>, for_people: impl FnOnce(&T)) -> Outcome {
        self.show_change(answer, &[], for_people)
    }

    /// Prints the answer to a change. It is no success while benches are `pending`.
    pub(super) fn show_change<T>(
        &self,
        answer: &Document<T>,
        pending: &[Name],
        for_people: impl FnOnce(&T),
    ) -> Outcome {
        match self.json {
            true => output::json(answer),
            false => for_people(answer),
        }
        if pending.is_empty() {
            return Ok(Exit::Success);
        }
        let pending = word(&pending);
        output::note(format!(
            "error: it is recorded, but NOT confirmed by {pending}; it holds there once the bench is back"
        ));
        Ok(Exit::Refused)
    }
}

/// Prints a table of `things`, or says that there are none.
pub(super) fn list<const N: usize>(
    things: &str,
    header: [&str; N],
    rows: impl ExactSizeIterator<Item = [String; N]>,
) {
    match rows.len() {
        0 => output::line(format!("There are no {things}.")),
        _ => output::table(header, rows),
    }
}

/// Devices as `bench/device`, with commas between.
pub(super) fn paths(ids: &[DeviceId]) -> String {
    Vec::from_iter(ids.iter().map(DeviceId::path)).join(", ")
}

/// Reads an argument that is one of the wire's words.
pub(super) fn wire_word<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    serde_json::from_value(text.replace('-', "_").into()).map_err(|error| error.to_string())
}

/// Reads `90`, `90s`, `15m`, `8h` or `30d` as seconds.
pub(super) fn seconds(text: &str) -> Result<u64, String> {
    let units = [("s", 1), ("m", 60), ("h", 3600), ("d", 86_400), ("", 1)];
    let read = |(unit, scale): (&str, u64)| {
        text.strip_suffix(unit)?
            .parse::<u32>()
            .ok()
            .map(|n| u64::from(n) * scale)
    };
    let read = units.into_iter().find_map(read);
    read.ok_or_else(|| "write a whole number of s, m, h or d, such as 15m".to_owned())
}
