//! What a trial needs of the facility that it tests: real processes, or a simulation.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use fabric_config::settings::Durability;
use fabric_drivers::simulated::{Actuation, Switching};
use fabric_evidence::Bundle;
use fabric_fault_points::Order;
use fabric_schemas::alarm::Alarm;
use fabric_schemas::{MhsError, SessionId, Timestamp};
use fastrand::Rng;
use serde_json::Value;

use crate::facility::{Device, Host, Size};
use crate::faults::Step;
use crate::request::Request;

/// Only a run that fails waits this long for any one thing.
pub(crate) const PATIENCE: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(150);

/// Whose token a call comes with. At a bench's own endpoint, both are that bench's operator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    Agent,
    Operator,
}

/// A procedure of the runbook. Each may be repeated.
#[derive(Clone, Copy, Debug)]
pub enum Procedure {
    Remove(Host),
    /// Starts a machine with an empty disk as a new member, or as a bench's successor.
    Admit(Host),
    /// Has a damaged bench recover from the record.
    Recover(Host),
    SetDurability(Durability),
}

pub struct Reply {
    pub answer: Result<Value, MhsError>,
    /// When the process that was called first had the request. Only a simulation can tell.
    pub arrived: Option<Instant>,
}

/// What the processes and instruments say of themselves after a run.
#[derive(Default)]
pub struct Aftermath {
    pub struck: Vec<Order>,
    pub panics: Vec<String>,
    /// For instruments with a latch of their own: each time that it was set (true) or lifted.
    pub latchings: BTreeMap<Device, Vec<(Instant, bool)>>,
}

pub trait Clock {
    fn now(&self) -> Instant;

    fn sleep(&self, length: Duration) -> impl Future<Output = ()>;
}

/// Repeats `attempt` until it succeeds, and otherwise gives its last failure.
pub async fn persist<T, F>(clock: &impl Clock, mut attempt: impl FnMut() -> F) -> anyhow::Result<T>
where
    F: Future<Output = anyhow::Result<T>>,
{
    let began = clock.now();
    loop {
        match attempt().await {
            Ok(value) => return Ok(value),
            Err(error) if clock.now() - began > PATIENCE => {
                anyhow::bail!("after {PATIENCE:?}, {error:#}")
            }
            Err(_) => clock.sleep(POLL).await,
        }
    }
}

pub struct RealTime;

impl Clock for RealTime {
    fn now(&self) -> Instant {
        Instant::now()
    }

    async fn sleep(&self, length: Duration) {
        tokio::time::sleep(length).await;
    }
}

pub trait Testbed: Clock {
    /// The mean time between two jobs of the callers.
    fn job_every(&self) -> Duration;

    fn size(&self) -> Size;

    /// What a right clock says.
    fn true_time(&self) -> Timestamp;

    fn send(
        &self,
        via: Host,
        holder: Holder,
        session: Option<&SessionId>,
        request: &Request,
    ) -> impl Future<Output = Reply>;

    /// Any step but an instrument's fault, which is injected by a call.
    fn apply(&self, step: Step);

    /// Whether its disk has been told to fail since its process started.
    fn has_had_bad_disk(&self, host: Host) -> bool;

    /// Damages what the host has stored, and says where.
    fn flip_bits(&self, host: Host, rng: &mut Rng) -> anyhow::Result<String>;

    /// One attempt, through the member `via`.
    fn follow(&self, via: Host, procedure: Procedure) -> impl Future<Output = anyhow::Result<()>>;

    /// Whether it stays down until it is [admitted](Procedure::Admit).
    fn awaits_token(&self, host: Host) -> bool;

    /// Those that its own status shows.
    fn alarms(&self, host: Host) -> impl Future<Output = anyhow::Result<Vec<Alarm>>>;

    /// Whether it takes commands and, if it is a member, votes.
    fn serves(&self, host: Host) -> impl Future<Output = bool>;

    /// Every command to act that has reached the instrument, in order, but for an oven's
    /// [switchings](Self::switchings).
    fn log(&self, device: Device) -> Vec<Actuation>;

    /// Every time that a supply's output was set, in order.
    fn switchings(&self, device: Device) -> Vec<Switching>;

    fn switch_on_by_hand(&self, device: Device);

    /// The leader, if every process is linked and every member has just heard from a quorum.
    fn whole(&self) -> impl Future<Output = anyhow::Result<Host>>;

    /// A member's copy of the record, or a bench's own chain.
    fn export(&self, host: Host) -> impl Future<Output = anyhow::Result<Vec<Bundle>>>;

    fn ca_pem(&self) -> anyhow::Result<String>;

    /// Ends every process.
    fn shut_down(&self) -> Aftermath;
}
