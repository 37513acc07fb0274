//! `labfabric leases`.

use std::fs::File;
use std::path::PathBuf;

use fabric_config::topology;
use fabric_config::topology::Topology;
use fabric_facade::decode;
use fabric_schemas::{LeaseId, SessionId};
use fabric_source::Source;
use serde_json::{Value, json};

use super::{Desk, Directory, Failure, Outcome, items, output, paths, seconds, word};
use crate::client::labels::Labelled;
use crate::client::session;

#[derive(clap::Subcommand)]
pub enum Leases {
    /// Lease devices, all or none, and print the id to pass as --lease
    Acquire {
        #[arg(value_name = "DEVICE", required = true)]
        devices: Vec<String>,
        /// How long it lasts, counted anew from each renewal; at most 24h
        #[arg(long, value_name = "TIME", default_value = "10m", value_parser = seconds)]
        ttl: u64,
        /// What for, for the record
        #[arg(long)]
        reason: Option<String>,
        #[command(flatten)]
        labelled: Labelled,
    },
    /// List the leases on devices that you may use
    List,
    /// Start your lease's time anew
    Renew { lease: LeaseId },
    /// End your lease: what still runs under it is cancelled, and what it set stays on
    Release { lease: LeaseId },
    /// End anyone's lease, as an operator, and take its work and its outputs to the safe state
    Break {
        lease: LeaseId,
        /// Why, for the record
        #[arg(long)]
        reason: String,
    },
    /// Show which devices are leased together, or replace that with a file's
    Topology {
        file: Option<PathBuf>,
        /// Why it is replaced, for the record
        #[arg(long, requires = "file")]
        reason: Option<String>,
    },
}

impl Leases {
    pub async fn run(&self, desk: &Desk) -> Outcome {
        match self {
            Self::Acquire {
                devices,
                ttl,
                reason,
                labelled,
            } => {
                let labels = labelled.checked()?;
                let devices = Directory::fetch(&desk.client).await?.select(devices)?;
                // A lease ends with its session, so this one is left open, to expire with it.
                let opened = session::open(&desk.client, &devices, &labels, *ttl).await?;
                let session_id = decode(&opened["session_id"])?;
                let params = json!({"session_id": session_id, "device_ids": devices, "ttl_s": ttl, "reason": reason});
                let acquired = desk.ask("leases.acquire", params).await;
                if acquired.is_err() {
                    drop(session::close(&desk.client, &session_id).await);
                }
                desk.show(&acquired?, show)
            }
            Self::List => {
                let row = |it: &Value| {
                    let [lease, holder, epoch, expires] =
                        ["lease", "principal", "epoch", "expires_at"].map(|name| word(&it[name]));
                    [lease, holder, epoch, expires, paths(&it["device_ids"])]
                };
                let header = ["LEASE", "HOLDER", "EPOCH", "EXPIRES", "DEVICES"];
                desk.show_list(
                    &desk.ask("leases.list", json!({})).await?,
                    "leases",
                    header,
                    row,
                )
            }
            Self::Renew { lease } => {
                let session_id = session_of(desk, lease).await?;
                session::heartbeat(&desk.client, &session_id).await?;
                let params = json!({"session_id": session_id, "lease": lease});
                desk.show(&desk.ask("leases.renew", params).await?, show)
            }
            Self::Release { lease } => {
                let params = json!({"session_id": session_of(desk, lease).await?, "lease": lease});
                let released = desk.ask("leases.release", params).await?;
                desk.show(&released, |_| output::line(format!("released: {lease}")))
            }
            Self::Break { lease, reason } => {
                let broken = desk
                    .ask("leases.break", json!({"lease": lease, "reason": reason}))
                    .await?;
                desk.show(&broken, |_| output::line(format!("broken: {lease}")))
            }
            Self::Topology { file: None, .. } => {
                desk.show(&desk.ask("topology.get", json!({})).await?, show_topology)
            }
            Self::Topology {
                file: Some(file),
                reason,
            } => {
                let topology: Topology =
                    Source::read(file, File::open(file))?.parse_versioned(topology::VERSION)?;
                let mut params = json!(topology);
                params["reason"] = json!(reason);
                let set = desk.ask("topology.set", params).await;
                desk.show(
                    &set.map_err(|failure| failure.about(file.display()))?,
                    show_topology,
                )
            }
        }
    }
}

async fn session_of(desk: &Desk, lease: &LeaseId) -> Result<SessionId, Failure> {
    let listed = desk.ask("leases.list", json!({})).await?;
    let held = items(&listed["leases"])
        .iter()
        .find(|it| it["lease"] == lease.as_str());
    let session_id = held.and_then(|held| decode(&held["session_id"]).ok());
    session_id.ok_or_else(|| fabric_proto::orders::lease_ended(lease).into())
}

fn show(lease: &Value) {
    output::line(word(&lease["lease"]));
    output::facts([
        ("covers", paths(&lease["device_ids"])),
        ("epoch", word(&lease["epoch"])),
        ("expires", word(&lease["expires_at"])),
    ]);
}

fn show_topology(topology: &Value) {
    let rows = [("shared", "is shared by"), ("affects", "affects")].map(|(table, relation)| {
        let entries = topology[table].as_object().into_iter().flatten();
        entries.map(move |(name, devices)| [name.clone(), relation.to_owned(), word(devices)])
    });
    match output::columns(rows.into_iter().flatten().collect::<Vec<_>>()) {
        lines if lines.iter().all(|line| line.is_empty()) => {
            output::line("The topology links no devices.")
        }
        lines => lines.into_iter().for_each(output::line),
    }
}
