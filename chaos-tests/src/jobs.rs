//! The work that callers do while faults strike: many short jobs, side by side.

use std::sync::Arc;
use std::time::Duration;

use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{ApprovalId, Code, LeaseId, PermitId};
use fastrand::Rng;
use futures::StreamExt;
use futures::future::{join, join_all};
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use crate::facility::{Device, Facility, Host, Kind};
use crate::history::Call;
use crate::request::{Command, Request};
use crate::schedule::pick;
use crate::testbed::{Clock, Testbed};
use crate::trial::Trial;

const MAX_OPEN_JOBS: usize = 64;
const MAX_ATTEMPTS: usize = 3;
pub const SHORT_LEASE_S: u64 = 1;
/// No run waits for it to expire.
pub const LONG_LEASE_S: u64 = 3000;

#[derive(Deserialize)]
pub struct Granted {
    pub permit_id: PermitId,
}

#[derive(Deserialize)]
pub struct Leased {
    pub lease: LeaseId,
    pub epoch: u64,
    device_ids: Vec<String>,
}

/// Starts jobs until `over`, and returns when the last has ended.
pub async fn keep_busy<T: Testbed>(trial: &Trial<T>, rng: Rng, over: &CancellationToken) {
    let jobs = futures::stream::unfold(rng, |mut rng| async move {
        trial
            .sleep(trial.facility.job_every().mul_f64(2.0 * rng.f64()))
            .await;
        let job = Job::new(trial, rng.fork(), over);
        (!over.is_cancelled()).then_some((job, rng))
    });
    jobs.for_each_concurrent(MAX_OPEN_JOBS, Job::run).await;
}

pub struct Job<'a, T = Facility> {
    trial: &'a Trial<T>,
    rng: Rng,
    over: CancellationToken,
}

impl<'a, T: Testbed> Job<'a, T> {
    pub fn new(trial: &'a Trial<T>, rng: Rng, over: &CancellationToken) -> Self {
        let over = over.clone();
        Self { trial, rng, over }
    }

    async fn run(mut self) {
        let bench = self.rng.u8(1..=self.trial.size().benches);
        let device = |kind| Device { bench, kind };
        let any = device(pick(&mut self.rng, Kind::SHARED));
        let (member, local) = (self.member(), Host::Bench(bench));
        match self.rng.u8(..100) {
            0..22 => self.insist(member, device(Kind::Psu)).await,
            22..42 => self.insist(member, device(Kind::Pump)).await,
            42..54 => self.insist(member, device(Kind::Reagent)).await,
            54..60 => self.insist(member, device(Kind::Heater)).await,
            60..70 => self.insist(local, any).await,
            70..80 => self.race_for_permit(device(Kind::Laser)).await,
            80..93 => self.work_under_lease(device(Kind::Heater)).await,
            93..97 => self.stop(member, Some(any), any).await,
            97..99 => self.stop(local, Some(any), any).await,
            _ => self.stop(member, None, any).await,
        }
    }

    fn member(&mut self) -> Host {
        Host::Member(self.rng.u8(1..=self.trial.size().members))
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    async fn pause(&mut self, up_to_ms: u64) {
        let pause = self
            .trial
            .sleep(Duration::from_millis(self.rng.u64(..up_to_ms)));
        self.over.run_until_cancelled(pause).await;
    }

    async fn ask(&mut self, request: Request) -> Arc<Call> {
        let via = self.member();
        self.trial.callers.call(via, request).await
    }

    /// Within the limits. A supply's range is wider than its slew, so some steps are too steep.
    pub fn modest(&mut self, device: Device) -> Command {
        let amount = match device.kind.is_pump() {
            true => 20.0 + 80.0 * self.rng.f64(),
            false => 0.1 + 2.8 * self.rng.f64(),
        };
        Command::with_id(self.trial.new_id(), device, amount)
    }

    /// Past the limit, and within what the instrument would do.
    pub fn excessive(&mut self, device: Device) -> Command {
        let amount = device.kind.max_amount() * (1.001 + self.rng.f64());
        Command::with_id(self.trial.new_id(), device, amount)
    }

    /// Sends one command again and again: after a doubt, twice at once, or long afterwards.
    async fn insist(&mut self, mut via: Host, device: Device) {
        let mut command = match self.chance(8) {
            true => self.excessive(device),
            false => self.modest(device),
        };
        if self.chance(20) {
            command.deadline_ms = self.rng.u64(10..400);
        }
        let trial = self.trial;
        let elsewhere = |job: &mut Self, via: Host| match via {
            Host::Member(_) => job.member(),
            Host::Bench(_) => via,
        };
        for _ in 0..MAX_ATTEMPTS {
            let first = trial.callers.command(via, &command);
            let call = if self.chance(8) {
                let twin = trial.callers.command(elsewhere(self, via), &command);
                join(first, twin).await.0
            } else {
                first.await
            };
            if self.chance(60) {
                self.clear_the_way(&call, device).await;
            }
            let is_settled = |status: Status| !status.is_in_progress() && status != Status::Unknown;
            match call.status().is_some_and(is_settled) {
                true if self.chance(85) => return,
                true => self.pause(5000).await,
                false => self.pause(2000).await,
            }
            via = elsewhere(self, via);
        }
    }

    /// Does what an operator would about the reason for a refusal.
    pub async fn clear_the_way(&mut self, refused: &Call, device: Device) {
        let (Some(error), via) = (refused.error(), refused.via) else {
            return;
        };
        let trial = self.trial;
        let call = |request| trial.callers.call(via, request);
        if error.code == Code::EstopEngaged {
            call(Request::Reset(device, self.trial.new_id())).await;
        } else if error.has_reason("outcome_unresolved") {
            self.resolve_unknowns(via, device).await;
        } else if error.has_reason("leased") && via.is_member() {
            for held in listed::<Leased>(&*call(Request::ListLeases).await, "leases") {
                if held.device_ids.contains(&device.id()) {
                    call(Request::Break(held.lease)).await;
                }
            }
        } else if error.code == Code::OperationLimit {
            for pending in listed::<Pending>(&*call(Request::ListApprovals).await, "approvals") {
                call(Request::Decide(pending.approval_id, false)).await;
            }
        }
    }

    /// Resolves a pump's unknown outcomes by its log.
    pub async fn resolve_unknowns(&self, via: Host, device: Device) {
        let trial = &self.trial;
        let call = |request| trial.callers.call(via, request);
        for unknown in listed::<Receipt>(&*call(Request::ListUnknown(device)).await, "commands") {
            let sent = unknown.vendor.fabric.input["volume"].as_f64();
            let log = trial.facility.log(device);
            let applied = (log.iter()).any(|it| Some(it.amount) == sent && it.took_effect());
            call(Request::Resolve(device, unknown.command_id, applied)).await;
        }
    }

    /// Has one request approved, once, and tries to collect it twice.
    pub async fn get_permits(&mut self, command: &Command) -> Vec<PermitId> {
        let request = Request::Permit(command.device, command.amount);
        let asked = self.ask(request.clone()).await;
        let details = asked.error().and_then(|it| it.details.get("approval_id"));
        let Some(approval) = details.and_then(|id| ApprovalId::deserialize(id).ok()) else {
            self.clear_the_way(&asked, command.device).await;
            return Vec::new();
        };
        self.ask(Request::Decide(approval, true)).await;
        let members: Vec<_> = (0..self.rng.u8(1..=2)).map(|_| self.member()).collect();
        let collect = |via| self.trial.callers.call(via, request.clone());
        let collected = join_all(members.into_iter().map(collect)).await;
        let granted = collected.iter().filter_map(|call| call.result::<Granted>());
        granted.map(|granted| granted.permit_id).collect()
    }

    /// Spends each permit under several command ids: two at once, and one more later.
    async fn race_for_permit(&mut self, device: Device) {
        let command = self.modest(device);
        let trial = self.trial;
        for permit in self.get_permits(&command).await {
            let spend = |via| {
                let permit = Some(permit.clone());
                let fresh = Command {
                    permit,
                    ..Command::with_id(trial.new_id(), device, command.amount)
                };
                trial.callers.call(via, Request::Command(fresh))
            };
            if self.chance(15) {
                self.ask(Request::Stop(Some(device))).await;
                self.ask(Request::Reset(device, self.trial.new_id())).await;
            }
            join(spend(self.member()), spend(self.member())).await;
            self.pause(4000).await;
            spend(self.member()).await;
        }
    }

    /// Holds a lease for a while, and goes on using it after it has ended.
    async fn work_under_lease(&mut self, device: Device) {
        let is_short = self.chance(40);
        let ttl_s = if is_short {
            SHORT_LEASE_S
        } else {
            LONG_LEASE_S
        };
        let acquired = self.ask(Request::Acquire(device, ttl_s)).await;
        let Some(Leased { lease, .. }) = acquired.result() else {
            if self.chance(50) {
                self.clear_the_way(&acquired, device).await;
            }
            return;
        };
        for turn in 0..4 {
            if turn == 2 && !is_short {
                self.ask(Request::Release(lease.clone())).await;
            }
            let lease = Some(lease.clone());
            let command = Command {
                lease,
                ..self.modest(device)
            };
            let call = self.ask(Request::Command(command)).await;
            if call.failed_with(Code::EstopEngaged) {
                self.clear_the_way(&call, device).await;
            }
            self.pause(if turn < 2 { 800 } else { 3000 }).await;
        }
    }

    /// Races a stop with a command or a safe state, and sends a command behind it. Later jobs reset the latch.
    async fn stop(&mut self, via: Host, scope: Option<Device>, device: Device) {
        let (trial, racer, other) = (self.trial, self.modest(device), self.member());
        // A plan whose dose was cut cannot be told to retry it, so the dosers are spared this.
        let racer = match self.chance(30) && device.kind != Kind::Doser {
            true => Request::Safe(device),
            false => Request::Command(racer),
        };
        let stop = async {
            self.pause(60).await;
            trial.callers.call(via, Request::Stop(scope)).await
        };
        join(trial.callers.call(other, racer), stop).await;
        self.pause(1500).await;
        let follower = self.modest(device);
        self.ask(Request::Command(follower)).await;
    }
}

#[derive(Deserialize)]
struct Pending {
    approval_id: ApprovalId,
}

fn listed<T: serde::de::DeserializeOwned>(call: &Call, member: &str) -> Vec<T> {
    let list = call.answer.as_ref().ok().map(|result| &result[member]);
    (list.and_then(|list| Vec::deserialize(list).ok())).unwrap_or_default()
}
