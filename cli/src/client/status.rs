//! `labfabric status`.

use std::collections::BTreeSet;

use fabric_facade::client::Client;
use fabric_facade::decode;
use fabric_schemas::status::{Engagement, SafetyStatus};
use fabric_schemas::{Code, DeviceId, MhsError};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::directory::{self, Directory, Named};
use super::failure::{Exit, Outcome};
use super::output::{self, word};
use super::{CONCURRENCY, Connection, DEADLINE_MS, Failure, outputs, plan};

#[derive(clap::Args)]
pub struct Status {
    #[command(flatten)]
    devices: Named,
    #[command(flatten)]
    pub connection: Connection,
}

impl Status {
    pub async fn run(&self) -> Outcome {
        let client = self.connection.client()?;
        let names = self.devices.names();
        let devices = Directory::fetch(&client).await?.select(&names)?;
        let (cluster, plans, survey) = tokio::join!(
            cluster(&client),
            plan::waiting_for_people(&client, (!names.is_empty()).then_some(&devices[..])),
            Survey::of(&client, devices.clone())
        );
        let cluster = cluster?;
        let plans = plans.unwrap_or_else(|error| {
            output::note(format!("warning: plans that wait are not shown: {error}"));
            Vec::new()
        });
        if self.connection.json {
            let errors = errors_json(&survey.unread);
            output::json(&json!({
                "cluster": cluster,
                "devices": survey.read,
                "plans": plans,
                "errors": errors,
            }));
        } else {
            if !cluster.is_null() {
                show_cluster(&cluster);
            }
            let statuses: Vec<SafetyStatus> = decode(&survey.read.into())?;
            let watched = watched_under_plans(&client, &statuses).await;
            (table(&statuses, &watched).into_iter()).for_each(output::line);
            plan::show_waiting(&plans);
            explain(&survey.unread);
            output::not_certified();
        }
        Ok(Exit::of_all(survey.unread.iter().map(|(_, f)| f.exit)))
    }
}

/// Null at a bench's own endpoint.
async fn cluster(client: &Client) -> Result<Value, MhsError> {
    match client.call("x-fabric.status", json!({})).await {
        Err(error) if error.code == Code::MethodNotFound => Ok(Value::Null),
        answer => answer,
    }
}

/// The devices that a plan keeps on, and that have a watchdog.
async fn watched_under_plans(client: &Client, statuses: &[SafetyStatus]) -> BTreeSet<DeviceId> {
    let is_kept = |it: &&SafetyStatus| it.output.as_ref().is_some_and(outputs::is_kept_by_plan);
    let manifests = stream::iter(statuses.iter().filter(is_kept))
        .map(|it| directory::manifest(client, &it.device_id))
        .buffered(CONCURRENCY);
    let manifests = manifests.collect::<Vec<_>>().await.into_iter().flatten();
    let watched = manifests.filter(|it| it.description.watchdog_ms.is_some());
    watched.map(|it| it.device_id).collect()
}

fn show_cluster(cluster: &Value) {
    let rows = [("controls", "control"), ("benches", "bench")].map(|(list, role)| {
        let processes = cluster[list].as_array().into_iter().flatten();
        processes.map(move |process| {
            let state = match (&process["online"], process["name"] == cluster["leader"]) {
                _ if !process["fork"].is_null() => "FORKED; see `labfabric bench replace`",
                _ if !process["alarm"].is_null() => "DIVERGED; see its log",
                (Value::Bool(true), _) if process["voter"] == false => "online, catching up",
                (Value::Bool(true), true) if role == "control" => "online, leader",
                (Value::Bool(true), _) => "online",
                _ => "OFFLINE",
            };
            [
                word(&process["name"]),
                role.to_owned(),
                state.to_owned(),
                process["version"].to_string(),
            ]
        })
    });
    output::table(
        ["NAME", "ROLE", "STATE", "VERSION"],
        rows.into_iter().flatten(),
    );
    output::line(format!(
        "The cluster version is {}.",
        cluster["cluster_version"]
    ));
    for refusal in cluster["unavailable_features"]
        .as_array()
        .into_iter()
        .flatten()
    {
        output::line(format!("Not yet in use: {}.", word(&refusal["message"])));
    }
    if cluster["leader"].is_null() {
        output::line("This endpoint knows no leader.");
    }
    output::line("");
}

/// The safety status of each device that answered, and why each other did not.
pub struct Survey {
    pub read: Vec<Value>,
    pub unread: Vec<(String, Failure)>,
}

impl Survey {
    pub async fn of(client: &Client, devices: Vec<DeviceId>) -> Self {
        let ask = |device: DeviceId| async move {
            let params = json!({"device_id": device, "deadline_ms": DEADLINE_MS});
            (client.call("mhs.safety.status", params).await, device)
        };
        let mut answers = stream::iter(devices).map(ask).buffered(CONCURRENCY);
        let (mut read, mut unread) = (Vec::new(), Vec::new());
        while let Some((answer, device)) = answers.next().await {
            match answer {
                Ok(status) => read.push(status),
                Err(error) => unread.push((device.path().to_owned(), error.into())),
            }
        }
        Self { read, unread }
    }
}

pub fn errors_json(errors: &[(String, Failure)]) -> Vec<Value> {
    let entry = |(device, error): &(String, Failure)| json!({"device": device, "error": error});
    errors.iter().map(entry).collect()
}

/// Prints each error once, with all the devices that gave it.
pub fn explain(errors: &[(String, Failure)]) {
    for alike in errors.chunk_by(|(_, a), (_, b)| a.error == b.error) {
        let mut devices: Vec<_> = alike.iter().map(|(device, _)| device.as_str()).collect();
        devices.dedup();
        alike[0].1.clone().about(devices.join(", ")).explain();
    }
}

/// `watched` are the devices that are known to have a watchdog.
pub fn table(statuses: &[SafetyStatus], watched: &BTreeSet<DeviceId>) -> Vec<String> {
    let header = ["DEVICE", "MODE", "RISK", "STATE", "NOTES"].map(str::to_owned);
    let rows = statuses.iter().map(|status| {
        let state = match (status.estop.engaged, status.estop.confirmed) {
            (false, _) => outputs::in_brief(status, "clear"),
            (true, true) => "LATCHED",
            (true, false) => "LATCHED, safe state NOT confirmed",
        };
        [
            status.device_id.path().to_owned(),
            status.mode.to_string(),
            word(&status.risk_class),
            state.to_owned(),
            notes(status, watched.contains(&status.device_id)).join("; "),
        ]
    });
    output::columns(std::iter::once(header).chain(rows))
}

fn notes(status: &SafetyStatus, has_watchdog: bool) -> Vec<String> {
    let stop = |it: &Engagement| {
        let (reason, by, at) = (&it.reason, &it.engaged_by, it.engaged_at);
        format!("\"{reason}\" by {by} at {at}")
    };
    let mut notes: Vec<_> = status.estop.stops.iter().map(stop).collect();
    notes.extend(status.unreachable.then(|| outputs::SILENT.to_owned()));
    if status.estop.escapes > 0 {
        let times = output::count(status.estop.escapes, "time");
        notes.push(format!("LEFT its safe state {times} while stopped"));
    }
    if let Some(on) = &status.output {
        notes.push(outputs::in_words(on));
        notes.extend((!on.labels.is_empty()).then(|| format!("labels {}", on.labels)));
        notes.extend(outputs::term(on, has_watchdog));
    }
    // The stops above tell of a cut that one of them made.
    if let Some(cut) = &status.last_cut
        && !(cut.by_stop && status.estop.engaged)
    {
        notes.push(outputs::cut_in_words(cut));
    }
    notes.extend(
        status
            .custody
            .lockouts
            .iter()
            .map(|tag| format!("LOCKED OUT {tag}")),
    );
    if !status.armed {
        let disarming = status
            .custody
            .arming
            .as_ref()
            .filter(|arming| !arming.armed);
        notes.push(disarming.map_or("not armed".to_owned(), |it| format!("disarmed {}", it.tag)));
    }
    notes.extend((status.lease.as_ref()).map(|lease| format!("leased by {}", lease.principal)));
    notes.extend(
        (status.calibration_overdue.as_ref()).map(|due| format!("calibration was due on {due}")),
    );
    for interlock in &status.interlocks {
        notes.push(format!("{}: {}", interlock.id, word(&interlock.state)));
    }
    for budget in &status.cumulative {
        let (used, limit, unit) = (budget.used, budget.limit, word(&budget.unit));
        notes.push(format!(
            "{} {used} of {limit} {unit} ({})",
            budget.path, budget.window
        ));
    }
    if !status.unsettled.is_empty() {
        notes.push(output::count(status.unsettled.len(), "UNKNOWN outcome"));
    }
    notes
}
