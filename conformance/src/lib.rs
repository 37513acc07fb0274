//! The conformance suite. It knows an endpoint only by what that answers over HTTP.
//!
//! Answers stay plain JSON throughout: another implementation's need not fit our types.

mod acting;
mod cases;
mod inputs;
mod own_stops;
mod subject;
mod verdict;
mod wire;

use std::time::Instant;

use fabric_conformance_report as conformance;
use fabric_conformance_report::{Case, Level, Profile, Run, Subject, Test};
use fabric_drivers::cable::Cable;
use fabric_facade::client::Client;
use fabric_schemas::{Digest, MhsError, Timestamp, json};
use serde_json::{Value, json};
use tokio::sync::OnceCell;
use tokio_util::sync::CancellationToken;

pub use self::inputs::Fixture;
use self::subject::Device;
use self::verdict::{NotPassed, Outcome};
use self::wire::Wire;

const MAX_DETAIL_CHARS: usize = 600;

pub struct Options<'a> {
    /// The level to try for.
    pub level: Level,
    /// Ids, or how they end. None means all.
    pub devices: &'a [String],
    /// Whether commands may go to hardware.
    pub allow_actuation: bool,
    pub fixtures: &'a [Fixture],
    /// Set when the endpoint was started to test one profile or adapter.
    pub adapter: Option<Adapter<'a>>,
    /// An operator of a Labfabric facility, who approves permits on simulated devices.
    pub approver: Option<&'a Client>,
    /// Asks a person to work an interlock, or to approve a permit. None if nobody is there.
    pub attendant: Option<&'a (dyn Fn(&str) + Sync)>,
    /// Ends the run, once the present test has been cleared up.
    pub cancel: CancellationToken,
}

pub struct Adapter<'a> {
    pub subject: Subject,
    /// Between the bench and the instrument.
    pub cable: Option<&'a Cable>,
    pub simulator: Option<String>,
}

struct Suite<'a> {
    wire: Wire,
    options: Options<'a>,
    hello: Value,
    devices: Vec<Device>,
    /// The first `seq` and the events of a subscription that overflowed, which two tests read.
    overflow: OnceCell<(u64, Vec<Value>)>,
}

/// The sealed report, or None if the run was cancelled. `observe` gets each result as it comes.
pub async fn run(
    client: Client,
    options: Options<'_>,
    mut observe: impl FnMut(&Test),
) -> Result<Option<Value>, MhsError> {
    let hello = client.call("mhs.hello", wire::greeting()).await?;
    let devices = subject::survey(&client, &hello, &options).await?;
    let suite = Suite {
        wire: Wire::new(client),
        options,
        hello,
        devices,
        overflow: OnceCell::new(),
    };
    let mut tests = Vec::new();
    for case in conformance::cases(suite.profile(), suite.options.level) {
        let test = suite.test(&case).await;
        if suite.options.cancel.is_cancelled() {
            return Ok(None);
        }
        observe(&test);
        tests.push(test);
    }
    Ok(Some(suite.conclude(tests).seal()))
}

impl Suite<'_> {
    fn has_hardware(&self) -> bool {
        self.devices.iter().any(Device::is_physical)
    }

    fn profile(&self) -> Profile {
        match self.options.adapter {
            Some(_) => Profile::Bridge,
            None if self.has_hardware() => Profile::Device,
            None => Profile::Sim,
        }
    }

    fn cable(&self) -> Option<&Cable> {
        self.options.adapter.as_ref()?.cable
    }

    async fn test(&self, case: &Case) -> Test {
        let began = Instant::now();
        let running = Box::pin(cases::run(case.id, self));
        let outcome = self.options.cancel.run_until_cancelled(running).await;
        let outcome: Outcome =
            outcome.unwrap_or_else(|| Err(NotPassed::Blocked("cancelled".into())));
        let evidence = self.wire.take_transcript();
        self.clean_up().await;
        let (status, required, detail) = verdict::judge(outcome);
        Test {
            id: case.id.to_owned(),
            name: case.name.to_owned(),
            status,
            required,
            level: Some(case.level),
            duration_ms: began.elapsed().as_millis() as f64,
            detail: json::abridge(&detail, MAX_DETAIL_CHARS),
            evidence,
        }
    }

    fn conclude(&self, tests: Vec<Test>) -> Run {
        let endpoint_id = wire::text(&self.hello["endpoint_id"]).to_owned();
        let covered = self.devices.iter().map(|Device { manifest: it, .. }| {
            json!([
                it["device_id"],
                it["capabilities"],
                it["safety"],
                it["fidelity"]
            ])
        });
        let endpoint = Subject {
            kind: "endpoint".to_owned(),
            id: endpoint_id.clone(),
            manifest_digest: Some(Digest::of_json(&Vec::from_iter(covered))),
        };
        let (subject, simulator) = match &self.options.adapter {
            Some(adapter) => (adapter.subject.clone(), adapter.simulator.clone()),
            None => (
                endpoint,
                (!self.has_hardware()).then(|| "its own simulated devices".to_owned()),
            ),
        };
        let ids = Vec::from_iter(self.devices.iter().map(|device| device.id.as_str()));
        let limitations = vec![
            format!(
                "It covers {} devices as they were on its date: {}",
                ids.len(),
                json::abridge(&ids.join(", "), 2000)
            ),
            format!(
                "It checks what its {} tests name, over HTTP and server-sent events. Every other requirement and transport is not verified.",
                tests.len()
            ),
            "EVT-005 and EVT-006 count at CL2, because an idle device sends events only for commands.".to_owned(),
        ];
        Run {
            profile: self.profile(),
            subject,
            claimed: self.options.level,
            tests,
            endpoint_id,
            date: Timestamp::now(),
            simulator,
            limitations,
        }
    }
}
