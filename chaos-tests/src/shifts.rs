//! Outputs in the workload. Each oven has one owner after another, who switches it on, may have
//! it cut, and ends in order or abandons it.
//!
//! A shift goes on through faults, and the next begins only when it is over. So whatever the oven's
//! own log shows meanwhile belongs to that shift.

use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric_access::session::MAX_TTL_S;
use fabric_drivers::simulated::Switcher;
use fabric_plan::PlanId;
use fabric_schemas::receipt::Status;
use fabric_schemas::{Code, LeaseId, SessionId};
use fastrand::Rng;
use serde::Deserialize;
use tokio_util::sync::CancellationToken;

use crate::facility::{Device, Host};
use crate::history::{Call, Event};
use crate::jobs::{LONG_LEASE_S, Leased};
use crate::plans::Shown;
use crate::request::Request;
use crate::schedule::pick;
use crate::testbed::{Clock, Testbed};
use crate::trial::Trial;

/// The life of a session or a lease that is meant to run out.
const SHORT_S: u64 = 2;
const SOAK_MS: u64 = 1200;
/// Of a plan that is meant to be cancelled. No run lasts so long.
const ENDLESS_SOAK_MS: u64 = 86_400_000;
const AGAIN_AFTER: Duration = Duration::from_millis(200);
/// How long an output that was left on is watched.
const LINGER: Duration = Duration::from_millis(700);
/// How long a shift waits for anything, once the facility is whole again. Only a run that fails does.
const PATIENCE_WHEN_CALM: Duration = Duration::from_secs(20);
const MAX_SWITCHES: usize = 4;

/// Who the owner is, and how it ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    SessionCloses,
    LeaseIsReleased,
    PlanCompletes,
    SessionExpires,
    SessionIsAbandoned,
    LeaseIsBroken,
    LeaseLapses,
    PlanIsCancelled,
}

impl Ending {
    pub const ALL: [Self; 8] = [
        Self::SessionCloses,
        Self::LeaseIsReleased,
        Self::PlanCompletes,
        Self::SessionExpires,
        Self::SessionIsAbandoned,
        Self::LeaseIsBroken,
        Self::LeaseLapses,
        Self::PlanIsCancelled,
    ];

    pub fn is_orderly(self) -> bool {
        matches!(
            self,
            Self::SessionCloses | Self::LeaseIsReleased | Self::PlanCompletes
        )
    }

    pub fn is_of_plan(self) -> bool {
        matches!(self, Self::PlanCompletes | Self::PlanIsCancelled)
    }

    fn lease_s(self) -> Option<u64> {
        match self {
            Self::LeaseIsReleased | Self::LeaseIsBroken => Some(LONG_LEASE_S),
            Self::LeaseLapses => Some(SHORT_S),
            _ => None,
        }
    }
}

/// What somebody else does to the output while it is owned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cut {
    Safe,
    /// And a reset.
    Stop,
    /// Between the stop and the reset, the oven is switched on at its own panel.
    StopAndTamper,
}

/// A shift that is over.
#[derive(Clone, Debug)]
pub struct Shift {
    pub oven: Device,
    pub session: SessionId,
    pub began: Instant,
    pub ending: Ending,
    pub cut: Option<Cut>,
    /// A plan that was meant to complete may fail, and a lease that was to be released may be lost.
    pub is_abandoned: bool,
    /// The answer that told of its end.
    pub end: Option<Arc<Call>>,
}

/// Keeps the oven in work until `over`.
pub async fn keep_working(
    trial: &Trial<impl Testbed>,
    oven: Device,
    mut rng: Rng,
    over: &CancellationToken,
) {
    let cuts = [Cut::Safe, Cut::Safe, Cut::Stop, Cut::StopAndTamper];
    while !over.is_cancelled() {
        let ending = pick(&mut rng, &Ending::ALL);
        let cut = Some(pick(&mut rng, &cuts)).filter(|_| rng.u8(..5) < 2);
        work(trial, oven, ending, cut, rng.fork()).await;
        trial.sleep(AGAIN_AFTER).await;
    }
}

/// One shift, which enters the history as an [`Event::Shift`] if its session could be opened.
pub async fn work(
    trial: &Trial<impl Testbed>,
    oven: Device,
    ending: Ending,
    cut: Option<Cut>,
    mut rng: Rng,
) {
    let ttl_s = match ending {
        Ending::SessionExpires => SHORT_S,
        _ => MAX_TTL_S,
    };
    let (began, via) = (trial.now(), member(trial, &mut rng));
    let opened = trial.callers.call(via, Request::Open(oven, ttl_s)).await;
    let Some(Opened { session_id }) = opened.result() else {
        return;
    };
    let shift = Shift {
        oven,
        session: session_id,
        began,
        ending,
        cut,
        is_abandoned: !ending.is_orderly(),
        end: None,
    };
    let mut worker = Worker { trial, rng, shift };
    match ending.is_of_plan() {
        true => worker.run_plan().await,
        false => worker.command().await,
    }
    worker.finish().await;
}

#[derive(Deserialize)]
struct Opened {
    session_id: SessionId,
}

fn member(trial: &Trial<impl Testbed>, rng: &mut Rng) -> Host {
    Host::Member(rng.u8(1..=trial.size().members))
}

/// Whether asking again would change nothing.
fn is_final(call: &Call) -> bool {
    let is_settled = |it: &fabric_schemas::MhsError| !it.retryable && call.was_denied();
    call.answer.as_ref().err().is_none_or(is_settled)
}

struct Worker<'a, T> {
    trial: &'a Trial<T>,
    rng: Rng,
    shift: Shift,
}

impl<T: Testbed> Worker<'_, T> {
    async fn command(&mut self) {
        let (oven, ending) = (self.shift.oven, self.shift.ending);
        let mut lease = None;
        if let Some(ttl_s) = ending.lease_s() {
            let acquired = self.own(Request::Acquire(oven, ttl_s)).await;
            let Some(leased) = acquired.result::<Leased>() else {
                return;
            };
            lease = Some(leased.lease);
        }
        if self.switch_on(&lease).await && self.suffer_cut().await {
            self.switch_on(&lease).await;
        }
        let end = match (ending, lease) {
            (Ending::SessionCloses, _) => Request::Close { abandons: false },
            (Ending::SessionIsAbandoned, _) => Request::Close { abandons: true },
            (Ending::LeaseIsReleased, Some(lease)) => Request::Release(lease),
            (Ending::LeaseIsBroken, Some(lease)) => Request::Break(lease),
            _ => return,
        };
        self.shift.end = self.insist(end).await;
    }

    /// As a program would: after a refusal that has told it something, it tries again.
    async fn switch_on(&mut self, lease: &Option<LeaseId>) -> bool {
        for _ in 0..MAX_SWITCHES {
            let request = Request::SwitchOn(self.shift.oven, self.trial.new_id(), lease.clone());
            let call = self.own(request).await;
            if call.status() == Some(Status::Completed) {
                return true;
            }
            if call.failed_with(Code::EstopEngaged) {
                self.reset().await;
            }
        }
        false
    }

    /// The plan switches the oven on, soaks, and switches it on once more.
    async fn run_plan(&mut self) {
        let (id, is_doomed) = (self.trial.new_id::<PlanId>(), self.shift.is_abandoned);
        let soak_ms = if is_doomed { ENDLESS_SOAK_MS } else { SOAK_MS };
        let run = self.insist(Request::Bake(self.shift.oven, id, soak_ms));
        if run.await.is_none_or(|it| it.receipt.is_none()) {
            return;
        }
        let mut was_on = false;
        while self.pause().await {
            let got = self.other(Request::GetPlan(id)).await;
            let shown = got.result::<Shown>();
            if let Some(ended) = shown.as_ref().filter(|it| it.ended_at.is_some()) {
                self.shift.is_abandoned = ended.state != "completed";
                self.shift.end = Some(got);
                return;
            }
            if !was_on && self.has_switched_on() {
                was_on = true;
                self.suffer_cut().await;
            }
            if is_doomed && was_on || shown.is_some_and(|it| it.asks()) {
                self.other(Request::CancelPlan(id)).await;
            }
        }
    }

    /// False if this shift has none.
    async fn suffer_cut(&mut self) -> bool {
        let (trial, oven) = (self.trial, self.shift.oven);
        let Some(cut) = self.shift.cut else {
            return false;
        };
        let via = match self.rng.u8(..4) {
            0 => oven.host(),
            _ => member(trial, &mut self.rng),
        };
        if cut == Cut::Safe {
            trial.callers.call(via, Request::Safe(oven)).await;
            return true;
        }
        let stop = trial.callers.call(via, Request::Stop(Some(oven))).await;
        let is_kept = stop
            .receipt
            .as_ref()
            .is_some_and(|it| it.evidence.is_some());
        if cut == Cut::StopAndTamper && is_kept {
            let at = self.trial.now();
            trial.facility.switch_on_by_hand(oven);
            self.until_off().await;
            trial.note(Event::Tampered(oven, at));
        }
        self.reset().await;
        true
    }

    /// Watches what becomes of the output, and clears the way for the next shift.
    async fn finish(mut self) {
        match (self.has_switched_on(), self.shift.is_abandoned) {
            (true, true) => self.until_off().await,
            (true, false) => self.trial.sleep(LINGER).await,
            (false, _) => {}
        }
        self.trial.note(Event::Shift(self.shift.clone()));
        if !self.has_switched_on() {
            self.reset().await;
        }
        self.insist(Request::Close { abandons: false }).await;
    }

    fn has_switched_on(&self) -> bool {
        let log = self.trial.facility.switchings(self.shift.oven);
        (log.iter()).any(|it| it.at > self.shift.began && it.by == Switcher::Command)
    }

    async fn until_off(&self) {
        let (instruments, oven) = (&self.trial.facility, self.shift.oven);
        let is_on = || {
            instruments
                .switchings(oven)
                .last()
                .is_some_and(|it| it.is_on)
        };
        while is_on() && self.pause().await {}
    }

    async fn reset(&mut self) {
        let reset = Request::Reset(self.shift.oven, self.trial.new_id());
        self.other(reset).await;
    }

    /// None if it was never answered for good.
    async fn insist(&mut self, request: Request) -> Option<Arc<Call>> {
        loop {
            let call = match request {
                Request::Break(_) => self.other(request.clone()).await,
                _ => self.own(request.clone()).await,
            };
            if is_final(&call) {
                return Some(call);
            }
            self.pause().await.then_some(())?;
        }
    }

    /// False once there is no point in waiting any longer.
    async fn pause(&self) -> bool {
        self.trial.sleep(AGAIN_AFTER).await;
        let calm_since = *self.trial.calm_since.lock();
        calm_since.is_none_or(|since| self.trial.now() - since < PATIENCE_WHEN_CALM)
    }

    async fn own(&mut self, request: Request) -> Arc<Call> {
        let (via, session) = (member(self.trial, &mut self.rng), &self.shift.session);
        self.trial
            .callers
            .call_in(Some(session), via, request)
            .await
    }

    async fn other(&mut self, request: Request) -> Arc<Call> {
        let via = member(self.trial, &mut self.rng);
        self.trial.callers.call(via, request).await
    }
}
