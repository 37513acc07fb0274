//! `labfabric status`.

use std::collections::BTreeSet;

use fabric_facade::client::Client;
use fabric_facade::methods::{ClusterStatus, GetSafetyStatus, GetStatus};
use fabric_facade::{Document, IntoRequest};
use fabric_schemas::status::{ActiveStop, SafetyStatus};
use fabric_schemas::{Code, DeviceId, MhsError, Name};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use super::access::show_alarm;
use super::directory::{self, Directory, Named};
use super::failure::{Exit, Outcome};
use super::output::{self, word};
use super::{CONCURRENCY, Connection, Failure, outputs, plan};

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
            if let Some(cluster) = &cluster {
                show_cluster(cluster);
            }
            let statuses: Vec<SafetyStatus> = survey.read.into_iter().map(|it| it.typed).collect();
            let watched = watched_under_plans(&client, &statuses).await;
            (table(&statuses, &watched).into_iter()).for_each(output::line);
            plan::show_waiting(&plans);
            explain(&survey.unread);
            output::not_certified();
        }
        Ok(Exit::of_all(survey.unread.iter().map(|(_, f)| f.exit)))
    }
}

/// None at an endpoint that is not Labfabric.
async fn cluster(client: &Client) -> Result<Option<Document<ClusterStatus>>, MhsError> {
    match client.send(GetStatus {}.verbatim()).await {
        Err(error) if error.code == Code::MethodNotFound => Ok(None),
        answer => answer.map(Some),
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

fn show_cluster(cluster: &ClusterStatus) {
    let has_alarm = |name: &Name| cluster.alarms.iter().any(|it| it.process == *name);
    let controls = cluster.controls.iter().map(|member| {
        let state = match member.online {
            false => "OFFLINE",
            true if has_alarm(&member.name) => "online, ALARM",
            true if !member.voter => "online, catching up",
            true if cluster.leader.as_ref() == Some(&member.name) => "online, leader",
            true => "online",
        };
        let version = member.version.to_string();
        [member.name.as_str(), "control", state, &version].map(str::to_owned)
    });
    let benches = cluster.benches.iter().map(|bench| {
        let state = match bench.online {
            _ if bench.fork.is_some() => "FORKED; see `labfabric bench replace`",
            true if has_alarm(&bench.name) => "online, ALARM",
            true => "online",
            false => "OFFLINE",
        };
        let version = bench.version.to_string();
        [bench.name.as_str(), "bench", state, &version].map(str::to_owned)
    });
    output::table(
        ["NAME", "ROLE", "STATE", "VERSION"],
        controls.chain(benches),
    );
    output::line(format!(
        "The cluster version is {}.",
        cluster.cluster_version
    ));
    for refusal in &cluster.unavailable_features {
        output::line(format!("Not yet in use: {}.", word(&refusal.message)));
    }
    if cluster.leader.is_none() {
        output::line("This endpoint knows no leader.");
    }
    cluster.alarms.iter().for_each(show_alarm);
    output::line("");
}

/// The safety status of each device that answered, and why each other did not.
pub struct Survey {
    pub read: Vec<Document<SafetyStatus>>,
    pub unread: Vec<(String, Failure)>,
}

impl Survey {
    pub async fn of(client: &Client, devices: Vec<DeviceId>) -> Self {
        let ask = |device: DeviceId| async move {
            let request = GetSafetyStatus::of(&device).verbatim();
            (client.send(request).await, device)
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
            (false, _) => outputs::summary(status, "clear"),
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
    let stop = |it: &ActiveStop| {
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
        notes.push(outputs::describe(on));
        notes.extend((!on.labels.is_empty()).then(|| format!("labels {}", on.labels)));
        notes.extend(outputs::term(on, has_watchdog));
    }
    // The stops above tell of a cut that one of them made.
    if let Some(cut) = &status.last_cut
        && !(cut.by_stop && status.estop.engaged)
    {
        notes.push(outputs::describe_cut(cut));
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
