//! `labfabric leases`.

use std::fs::File;
use std::path::PathBuf;

use fabric_config::topology;
use fabric_config::topology::Topology;
use fabric_facade::methods::{
    AcquireLease, BreakLease, GetTopology, Heartbeat, LeaseList, LeaseView, ListLeases,
    ReleaseLease, RenewLease, SetTopology,
};
use fabric_facade::{IntoRequest, parse_param};
use fabric_schemas::{LeaseId, SessionId};
use fabric_source::Source;

use super::{Context, Directory, Failure, Outcome, list, output, paths, seconds, word};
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
    pub async fn run(&self, context: &Context) -> Outcome {
        match self {
            Self::Acquire {
                devices,
                ttl,
                reason,
                labelled,
            } => {
                let labels = labelled.checked()?;
                let devices = Directory::fetch(&context.client).await?.select(devices)?;
                let acquire = AcquireLease {
                    device_ids: devices.iter().cloned().collect(),
                    ttl_s: *ttl,
                    reason: parse_param("reason", reason)?,
                };
                // A lease ends with its session, so this one is left open, to expire with it.
                let session_id =
                    session::open(&context.client, session::params(&devices, &labels, *ttl)?)
                        .await?;
                let acquired = context.ask(acquire.in_session(&session_id)).await;
                if acquired.is_err() {
                    drop(session::close(&context.client, &session_id).await);
                }
                context.show(&acquired?, show)
            }
            Self::List => context.show(&context.ask(ListLeases {}).await?, show_leases),
            Self::Renew { lease } => {
                let session_id = session_of(context, lease).await?;
                context.ask(Heartbeat {}.in_session(&session_id)).await?;
                let lease = lease.clone();
                let renewed = context
                    .ask(RenewLease { lease }.in_session(&session_id))
                    .await?;
                context.show_change(
                    &renewed,
                    renewed.pending.as_deref().unwrap_or_default(),
                    show,
                )
            }
            Self::Release { lease } => {
                let session_id = session_of(context, lease).await?;
                let release = ReleaseLease {
                    lease: lease.clone(),
                    additions: None,
                };
                let ended = context.ask(release.in_session(&session_id)).await?;
                context.show_change(&ended, &ended.pending, |_| {
                    output::line(format!("released: {lease}"))
                })
            }
            Self::Break { lease, reason } => {
                let params = BreakLease {
                    lease: lease.clone(),
                    reason: parse_param("reason", reason)?,
                };
                let ended = context.ask(params).await?;
                context.show_change(&ended, &ended.pending, |ended| {
                    output::line(format!("broken: {lease}"));
                    if let Some(plan) = &ended.plan {
                        let (name, id) = (&plan.name, plan.plan_id);
                        output::line(format!(
                            "The plan {name} ({id}) ends at once, with no undo and no `finally`."
                        ));
                    }
                })
            }
            Self::Topology { file: None, .. } => {
                context.show(&context.ask(GetTopology {}).await?, show_topology)
            }
            Self::Topology {
                file: Some(file),
                reason,
            } => {
                let Topology { shared, affects } =
                    Source::read(file, File::open(file))?.parse_versioned(topology::VERSION)?;
                let reason = parse_param("reason", reason)?;
                let set = context
                    .ask(SetTopology {
                        shared,
                        affects,
                        reason,
                    })
                    .await;
                let set = set.map_err(|failure| failure.about(file.display()))?;
                context.show(&set, show_topology)
            }
        }
    }
}

async fn session_of(context: &Context, lease: &LeaseId) -> Result<SessionId, Failure> {
    let leases = context.client.send(ListLeases {}).await?.leases;
    let held = leases.into_iter().find(|it| it.lease == *lease);
    let session_id = held.and_then(|held| held.session_id);
    session_id.ok_or_else(|| fabric_proto::orders::lease_ended(lease).into())
}

fn show(lease: &LeaseView) {
    output::line(lease.lease.as_str());
    output::facts([
        ("covers", paths(&lease.device_ids)),
        ("epoch", word(&lease.epoch)),
        ("expires", word(&lease.expires_at)),
    ]);
}

fn show_leases(answer: &LeaseList) {
    let header = ["LEASE", "HOLDER", "EPOCH", "EXPIRES", "DEVICES", "PLAN"];
    let rows = answer.leases.iter().map(|it| {
        [
            word(&it.lease),
            word(&it.principal),
            word(&it.epoch),
            word(&it.expires_at),
            paths(&it.device_ids),
            word(&it.plan.as_ref().map(|plan| &plan.name)),
        ]
    });
    list("leases", header, rows);
}

fn show_topology(topology: &Topology) {
    let shared = (topology.shared.iter())
        .map(|(name, devices)| [word(name), "is shared by".to_owned(), word(devices)]);
    let affects = (topology.affects.iter())
        .map(|(name, devices)| [word(name), "affects".to_owned(), word(devices)]);
    match output::columns(shared.chain(affects)) {
        lines if lines.iter().all(|line| line.is_empty()) => {
            output::line("The topology links no devices.")
        }
        lines => lines.into_iter().for_each(output::line),
    }
}
