//! Real processes as the subject of a trial.

use std::time::{Duration, Instant};

use anyhow::Context;
use fabric_drivers::simulated::{Actuation, Switching};
use fabric_evidence::Bundle;
use fabric_fault_points::Order;
use fabric_schemas::SessionId;
use nix::sys::signal::Signal;
use serde_json::json;

use super::{Device, Facility, Host, Size};
use crate::faults::Step;
use crate::request::Request;
use crate::testbed::{Aftermath, Clock, Holder, RealTime, Reply, Testbed};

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
        Reply {
            answer: self.clients[&(via, holder)].call(method, params).await,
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
