//! The commands that say who belongs and who may do what. Each is a call or two, and a way to show the answer.

mod approvals;
mod custody;
mod grants;
mod leases;
mod limits;
mod roster;
mod settings;
mod tokens;

use fabric_facade::client::Client;
use fabric_schemas::DeviceId;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::approvals::{Approvals, await_permit};
pub use self::custody::{Arm, Lockout};
pub use self::grants::Grants;
pub use self::leases::Leases;
pub use self::limits::{Limits, Overrides};
pub use self::roster::{Bench, Member};
pub use self::settings::Settings;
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
pub struct Desk {
    pub(super) client: Client,
    pub(super) json: bool,
}

impl Desk {
    pub fn at(connection: &Connection) -> Result<Self, Failure> {
        Ok(Self {
            client: connection.client()?,
            json: connection.json,
        })
    }

    /// Calls `x-fabric.<method>`.
    pub(super) async fn ask(&self, method: &str, params: impl Serialize) -> Result<Value, Failure> {
        let params = fabric_schemas::json::to_value(&params);
        Ok(self
            .client
            .call(&format!("x-fabric.{method}"), params)
            .await?)
    }

    pub(super) async fn device(&self, name: &str) -> Result<DeviceId, Failure> {
        Directory::fetch(&self.client).await?.find(name)
    }

    /// Prints an answer. One that a bench has yet to hear of is not a success.
    pub(super) fn show(&self, answer: &Value, for_people: impl FnOnce(&Value)) -> Outcome {
        match self.json {
            true => output::json(answer),
            false => for_people(answer),
        }
        let pending = word(&answer["pending"]);
        if pending.is_empty() {
            return Ok(Exit::Success);
        }
        output::note(format!(
            "error: it is recorded, but NOT confirmed by {pending}; it holds there once the bench is back"
        ));
        Ok(Exit::Refused)
    }

    /// Prints the answer's list `name` as a table.
    pub(super) fn show_list<const N: usize>(
        &self,
        answer: &Value,
        name: &str,
        header: [&str; N],
        row: impl Fn(&Value) -> [String; N],
    ) -> Outcome {
        self.show(answer, |answer| match items(&answer[name]) {
            [] => output::line(format!("There are no {name}.")),
            items => output::table(header, items.iter().map(row)),
        })
    }
}

pub(super) fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// One device id, or a list of them, as `bench/device`.
pub(super) fn paths(ids: &Value) -> String {
    let path = |id: &Value| {
        word(id)
            .parse()
            .map_or(word(id), |id: DeviceId| id.path().to_owned())
    };
    match ids {
        Value::Array(ids) => ids.iter().map(path).collect::<Vec<_>>().join(", "),
        id => path(id),
    }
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
