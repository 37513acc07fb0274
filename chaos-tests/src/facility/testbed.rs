//! Real processes as the subject of a trial.

use std::time::{Duration, Instant};

use anyhow::Context;
use fabric_drivers::simulated::{Actuation, Switching};
use fabric_evidence::Bundle;
use fabric_fault_points::Order;
use fabric_schemas::alarm::Alarm;
use fabric_schemas::{Code, MhsError, SessionId, Timestamp};
use fastrand::Rng;
use nix::sys::signal::Signal;
use serde_json::json;

use super::process::DATA_FOLDER;
use super::{Device, Facility, Host, Size, damage};
use crate::faults::Step;
use crate::request::Request;
use crate::testbed::{Aftermath, Clock, Holder, Procedure, RealTime, Reply, Testbed};

impl Clock for Facility {
    fn now(&self) -> Instant {
        RealTime.now()
    }

    async fn sleep(&self, length: Duration) {
        RealTime.sleep(length).await;
    }
}

impl Testbed for Facility {
    /// Slow enough that several facilities can share two cores.
    fn job_every(&self) -> Duration {
        Duration::from_millis(170)
    }

    fn size(&self) -> Size {
        self.size
    }

    fn true_time(&self) -> Timestamp {
        Timestamp::now()
    }

    async fn send(
        &self,
        via: Host,
        holder: Holder,
        session: Option<&SessionId>,
        request: &Request,
    ) -> Reply {
        let (method, mut params) = request.wire();
        if let Some(session) = session {
            params["session_id"] = json!(session);
        }
        let answer = match self.caller(via, holder) {
            Ok(client) => client.call(method, params).await,
            Err(error) => Err(MhsError::new(Code::Unavailable, format!("{error:#}"))),
        };
        Reply {
            answer,
            arrived: None,
        }
    }

    fn apply(&self, step: Step) {
        let process = |host| self.process(host);
        match step {
            Step::Kill(host) => {
                process(host).want(false);
                process(host).kill();
            }
            Step::CutPower(host) => {
                process(host).want(false);
                process(host).order(Order::PowerCut);
                process(host).signal(Signal::SIGCONT);
            }
            Step::Start(host) => process(host).want(true),
            Step::Wipe(host) => {
                process(host).wipe();
                // A bench's own token goes with its disk.
                self.clients.lock().retain(|(of, _), _| *of != host);
            }
            Step::Freeze(host) => process(host).signal(Signal::SIGSTOP),
            Step::Thaw(host) => process(host).signal(Signal::SIGCONT),
            Step::Tell(host, order) => process(host).order(order),
            Step::Wire(from, to, flow) => self.network.set(from, to, flow),
            Step::CutLinks(one, other) => self.network.cut(one, other),
            Step::Instrument(..) => {}
        }
    }

    fn has_had_bad_disk(&self, host: Host) -> bool {
        self.process(host).has_had_bad_disk()
    }

    fn flip_bits(&self, host: Host, rng: &mut Rng) -> anyhow::Result<String> {
        damage::flip_bits(host, &self.folder_of(host).join(DATA_FOLDER), rng)
    }

    async fn follow(&self, via: Host, procedure: Procedure) -> anyhow::Result<()> {
        self.follow_runbook(via, procedure).await
    }

    fn awaits_token(&self, host: Host) -> bool {
        self.process(host).awaits_token()
    }

    async fn alarms(&self, host: Host) -> anyhow::Result<Vec<Alarm>> {
        let alarms = self.status(host).await?.alarms.into_iter();
        let found = alarms.map(|it| Alarm {
            kind: it.kind,
            part: String::new(),
            process: it.process,
            message: it.message,
            remedy: it.guidance,
        });
        Ok(found.collect())
    }

    async fn serves(&self, host: Host) -> bool {
        let Ok(client) = self.caller(host, Holder::Operator) else {
            return false;
        };
        let votes = async || {
            let members = self
                .status(host)
                .await
                .map(|it| it.controls)
                .unwrap_or_default();
            members.iter().any(|it| it.name == host.name() && it.voter)
        };
        let serves = client.is_ready().await && (!host.is_member() || votes().await);
        if serves {
            self.process(host).expect_refusal(false);
        }
        serves
    }

    fn log(&self, device: Device) -> Vec<Actuation> {
        self.instruments.log(device)
    }

    fn switchings(&self, device: Device) -> Vec<Switching> {
        self.instruments.switchings(device)
    }

    fn switch_on_by_hand(&self, device: Device) {
        self.instruments.switch_on_by_hand(device);
    }

    async fn whole(&self) -> anyhow::Result<Host> {
        let leader = self.check_whole().await?;
        for member in self.size.members() {
            // An export begins by catching up, which renews the member's authority.
            let client = self.client(member, "operator")?;
            let exported = client.call("mhs.evidence.export", json!({"limit": 1}));
            exported.await.with_context(|| format!("{member}"))?;
        }
        Ok(leader)
    }

    async fn export(&self, host: Host) -> anyhow::Result<Vec<Bundle>> {
        let client = self.client(host, "operator")?;
        let mut export = client.export(None);
        let mut pages = Vec::new();
        while let Some(page) = export.next_page().await? {
            pages.push(page.bundle);
        }
        Ok(pages)
    }

    fn ca_pem(&self) -> anyhow::Result<String> {
        let path = self.folder_of(Host::Member(1)).join("ca.pem");
        Ok(std::fs::read_to_string(path)?)
    }

    fn shut_down(&self) -> Aftermath {
        let mut aftermath = Aftermath::default();
        for host in self.size.hosts() {
            let process = self.process(host);
            process.want(false);
            process.kill();
            aftermath.struck.extend(process.struck());
            let log = process.log();
            let panics = log.lines().filter(|line| line.contains("panicked at"));
            (aftermath.panics).extend(panics.map(|line| format!("{host}: {line}")));
        }
        aftermath
    }
}
