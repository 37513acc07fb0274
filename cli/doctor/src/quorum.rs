//! What the facility's endpoints say of themselves and of the cluster.

use std::fs;
use std::time::Duration;

use fabric_facade::client::Client;
use fabric_facade::methods::{BenchStatus, ClusterStatus, GetStatus, Hello, MemberStatus};
use fabric_schemas::display::{count, word};
use fabric_schemas::{MhsError, Name, Timestamp};
use futures::future::join_all;

use crate::Connector;
use crate::clocks::Reading;
use crate::finding::{Check, Finding, Level};
use crate::outputs;
use crate::ports::from_here;
use crate::process::{Config, Process};

const CHECK: Check = Check::Quorum;
const PATIENCE: Duration = Duration::from_secs(5);
const NAME_ONE: &str = "Name a member with --endpoint, and give a token.";

/// The cluster, as the endpoints that answered describe it.
#[derive(Default)]
pub struct ClusterView {
    pub findings: Vec<Finding>,
    pub time: Option<Reading>,
    /// The members that are said to run.
    pub online: Vec<Name>,
}

impl ClusterView {
    /// Asks the process itself, since the user named no endpoint.
    pub async fn from_process<C: Connector>(
        connector: &C,
        process: &Process,
        is_running: bool,
    ) -> Result<Self, C::Error> {
        if !is_running || process.identity().is_none() {
            return Ok(Self::with(
                CHECK.unchecked("the process is not serving", NAME_ONE),
            ));
        }
        match &process.config {
            Config::Member(member) => {
                let (api, here) = (&member.api, from_here(member.api.listen));
                let own_name = api.allowed_hosts.iter().find(|host| !host.contains(':'));
                let url = match (&api.tls, own_name) {
                    (None, _) => format!("http://{here}"),
                    (Some(_), None) => format!("https://{here}"),
                    (Some(_), Some(host)) => format!("https://{host}:{}", here.port()),
                };
                Self::from_urls(connector, &[url], Some(process)).await
            }
            Config::Bench(bench) => {
                let url = format!("http://{}", bench.listen);
                let token = fs::read_to_string(bench.data_dir.join(fabric_node::LOCAL_TOKEN_FILE));
                let client = Client::new([&url], token.as_deref().ok().map(str::trim), None)?;
                Ok(Self::of(vec![(&url, client)], Some(process)).await)
            }
        }
    }

    pub async fn from_urls<C: Connector>(
        connector: &C,
        urls: &[String],
        process: Option<&Process>,
    ) -> Result<Self, C::Error> {
        let clients = urls.iter().map(|url| Ok((url, connector.client_at(url)?)));
        let clients: Result<_, C::Error> = clients.collect();
        Ok(Self::of(clients?, process).await)
    }

    fn with(finding: Finding) -> Self {
        Self {
            findings: vec![finding],
            ..Self::default()
        }
    }

    async fn of(clients: Vec<(&String, Client)>, process: Option<&Process>) -> Self {
        let probes = clients
            .iter()
            .map(|(url, client)| probe(url, client, process));
        let probes = join_all(probes).await;
        // One that is ready knows most. One that merely answers still knows who is missing.
        let answering = (clients.iter().zip(&probes)).filter(|(_, (answers, _))| *answers);
        let best = answering.min_by_key(|(_, (_, finding))| finding.level);
        let best = best.map(|((_, client), (_, finding))| (client, finding.level == Level::Ok));
        let mut view = Self::default();
        for (_, mut finding) in probes {
            // Clients that are given these addresses fail over.
            if best.is_some_and(|(_, is_ready)| is_ready) {
                finding.level = finding.level.min(Level::Warning);
            }
            view.findings.push(finding);
        }
        if let Some((client, is_ready)) = best
            && let Err(error) = view.ask(client, is_ready).await
        {
            let message = format!("the cluster's state could not be asked: {}", error.message);
            let remedy = "Give a token of this facility with --token-file.";
            view.findings.push(CHECK.unchecked(message, remedy));
        }
        view
    }

    async fn ask(&mut self, client: &Client, is_ready: bool) -> Result<(), MhsError> {
        let status = client.send(GetStatus {}).await?;
        self.findings.extend(judge_alarms(&status));
        self.findings.extend(outputs::check(client).await);
        if status.controls.is_empty() {
            self.findings
                .extend(status.benches.iter().map(judge_own_link));
            return Ok(());
        }
        let online = status.controls.iter().filter(|member| member.online);
        self.online = online.map(|member| member.name.clone()).collect();
        self.findings.extend(judge_members(&status));
        self.findings
            .extend(status.benches.iter().filter_map(judge_bench));
        // A member with no leader only reckons the time from what it last heard.
        if is_ready {
            let asked = Timestamp::now();
            let hello = client.send(Hello::default()).await?;
            self.time = Some(Reading {
                asked,
                facility: hello.time.now,
                answered: Timestamp::now(),
            });
        }
        Ok(())
    }
}

/// Whether this facility answers at `url`, and how it is there. It needs no token.
async fn probe(url: &str, client: &Client, process: Option<&Process>) -> (bool, Finding) {
    let descriptor = match client.descriptor(PATIENCE).await {
        Ok(descriptor) => descriptor,
        Err(error) => {
            return (false, CHECK.problem(&error.message, &error.remediation));
        }
    };
    let serves = word(&descriptor["endpoint_id"]);
    let own = process
        .and_then(Process::identity)
        .map(|it| it.endpoint_id());
    if let Some(own) = own.filter(|own| own.as_str() != serves) {
        let message = format!("{url} serves {serves}, and this process belongs to {own}");
        return (
            false,
            CHECK.problem(message, "Name a member of its own facility."),
        );
    }
    let finding = match client.is_ready().await {
        true => CHECK.ok(format!("{url} takes commands")),
        false => CHECK.problem(
            format!("{url} answers, but takes no commands"),
            format!("{url}/readyz says why. Stops still work there."),
        ),
    };
    (true, finding)
}

fn judge_alarms(status: &ClusterStatus) -> Vec<Finding> {
    if status.alarms.is_empty() {
        return vec![Check::Alarms.ok("there is no alarm")];
    }
    let findings = status.alarms.iter().map(|alarm| {
        let message = format!("{}: {}", alarm.subject(), alarm.message);
        match alarm.has_cause() && alarm.shelved.is_none() {
            true => Check::Alarms.problem(message, &alarm.guidance),
            false => Check::Alarms.warning(message, "See `labfabric alarm list`."),
        }
    });
    findings.collect()
}

fn judge_members(status: &ClusterStatus) -> Vec<Finding> {
    const START: &str = "Start them, or run `labfabric doctor --config` on their machines.";
    let (voters, learners): (Vec<_>, Vec<_>) = status.controls.iter().partition(|it| it.voter);
    let missing = voters.iter().filter(|it| !it.online).map(|it| &it.name);
    let missing: Vec<_> = missing.collect();
    let (all, needed) = (voters.len(), voters.len() / 2 + 1);
    let present = all - missing.len();
    let mut tally = format!("{present} of {} in touch", count(all, "voter"));
    if !missing.is_empty() {
        tally += &format!(", without {}", word(&missing));
    }
    let spare = present.saturating_sub(needed);
    let margin = format!("{tally}; it can lose {spare} more");
    let mut findings = vec![match &status.leader {
        _ if present < needed => {
            CHECK.problem(format!("no quorum: {tally}, and it takes {needed}"), START)
        }
        None => CHECK.problem(
            format!("no leader is known; {tally}"),
            "An election takes seconds. If this lasts, read the members' logs.",
        ),
        Some(_) if !missing.is_empty() => CHECK.warning(margin, START),
        Some(_) if all == 2 => CHECK.warning(margin, "Two fail when either does. Add a third."),
        Some(leader) => CHECK.ok(format!("{leader} leads; {margin}")),
    }];
    findings.extend(learners.iter().map(|MemberStatus { name, .. }| {
        let remedy =
            "It votes once it runs and has copied the record. If this lasts, read its log.";
        CHECK.warning(format!("{name} has joined, and does not vote"), remedy)
    }));
    findings
}

fn judge_bench(bench: &BenchStatus) -> Option<Finding> {
    if bench.fork.is_some() {
        let message = format!(
            "the bench {} does not continue its chain in the record",
            bench.name
        );
        return Some(CHECK.problem(message, "Start a new chain with `labfabric bench replace`."));
    }
    let state = match (bench.online, bench.linked) {
        (true, true) => return None,
        (true, false) => "is linked only to other members",
        (false, _) => "is offline",
    };
    let remedy = "Run `labfabric doctor --config` on its machine.";
    Some(CHECK.warning(format!("the bench {} {state}", bench.name), remedy))
}

/// A bench's own endpoint knows only this much of the cluster.
fn judge_own_link(BenchStatus { name, linked, .. }: &BenchStatus) -> Finding {
    match linked {
        true => CHECK.unchecked(
            format!("{name} is linked, and knows no more of the cluster"),
            NAME_ONE,
        ),
        false => CHECK.problem(
            format!("{name} is linked to no member"),
            "Its log says why. Until it is, only its own endpoint serves its devices.",
        ),
    }
}
