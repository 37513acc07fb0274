//! Faults that do not end by themselves, and the operator who follows the runbook after each.
//!
//! They strike during a storm, one at a time: the promises allow for the loss of one machine's data,
//! so the next waits until the last one's victim serves again.

use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use fabric_config::settings::Durability;
use fabric_schemas::receipt::Status;
use fastrand::Rng;
use futures::future::join_all;
use tokio_util::sync::CancellationToken;

use crate::facility::Host;
use crate::faults::Step;
use crate::history::{Call, Event};
use crate::schedule::pick;
use crate::testbed::{Clock, Procedure, Testbed, persist};
use crate::trial::Trial;

const LONGEST_CALM_MS: u64 = 9000;
/// How long an operator takes to turn to a machine. It outlasts the window of a slew limit.
const REACTION_MS: std::ops::Range<u64> = 1000..2500;
const AGAIN_AFTER: Duration = Duration::from_millis(300);
/// How many of a harmed bench's latest commands are sent again.
const RETRIES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Incident {
    /// A member is removed, and a new one is added in its place.
    Turnover,
    LostDisk,
    FlippedBits {
        is_running: bool,
    },
}

/// An incident that is over.
#[derive(Clone, Debug)]
pub struct Harm {
    pub incident: Incident,
    pub victim: Host,
    pub began: Instant,
    /// When the victim was first seen to raise an alarm for damage.
    pub alarmed: Option<Instant>,
    /// When the operator first asked a damaged bench to recover.
    pub recovering: Option<Instant>,
}

impl Incident {
    fn name(self, victim: Host) -> &'static str {
        match (self, victim.is_member()) {
            (Self::Turnover, _) => "member removed, and one added",
            (Self::LostDisk, true) => "lost disk of a member",
            (Self::LostDisk, false) => "lost disk of a bench",
            (Self::FlippedBits { is_running: true }, true) => "flipped bits of a running member",
            (Self::FlippedBits { is_running: true }, false) => "flipped bits of a running bench",
            (Self::FlippedBits { .. }, true) => "flipped bits of a stopped member",
            (Self::FlippedBits { .. }, false) => "flipped bits of a stopped bench",
        }
    }
}

/// Causes one incident after another until `over`, and returns when the last is mended.
pub async fn keep_causing(
    trial: &Trial<impl Testbed>,
    mut rng: Rng,
    over: &CancellationToken,
) -> anyhow::Result<()> {
    let size = trial.size();
    // Fewer than three members cannot spare one.
    let victims = match size.members {
        3.. => size.hosts(),
        _ => size.benches(),
    };
    loop {
        let calm = trial.sleep(Duration::from_millis(rng.u64(..LONGEST_CALM_MS)));
        if over.run_until_cancelled(calm).await.is_none() {
            return Ok(());
        }
        let victim = pick(&mut rng, &victims);
        let incident = match rng.u8(..4) {
            0 if victim.is_member() => Incident::Turnover,
            0 | 1 => Incident::LostDisk,
            _ => Incident::FlippedBits {
                is_running: rng.bool(),
            },
        };
        let mut operator = Operator::new(trial, incident, victim, rng.fork());
        operator.cause().await?;
        operator.mend().await?;
    }
}

/// Sets the durability, as the runbook says.
pub async fn choose(trial: &Trial<impl Testbed>, durability: Durability) -> anyhow::Result<()> {
    let procedure = Procedure::SetDurability(durability);
    persist(trial, || trial.follow(Host::Member(1), procedure)).await?;
    trial.note(Event::Durability(durability));
    Ok(())
}

/// Sees one incident through.
pub struct Operator<'a, T> {
    trial: &'a Trial<T>,
    rng: Rng,
    harm: Harm,
}

impl<'a, T: Testbed> Operator<'a, T> {
    pub fn new(trial: &'a Trial<T>, incident: Incident, victim: Host, rng: Rng) -> Self {
        trial.note(Event::Fault(incident.name(victim)));
        let harm = Harm {
            incident,
            victim,
            began: trial.now(),
            alarmed: None,
            recovering: None,
        };
        Self { trial, rng, harm }
    }

    pub async fn cause(&mut self) -> anyhow::Result<()> {
        let (trial, victim) = (self.trial, self.harm.victim);
        match self.harm.incident {
            Incident::Turnover => {
                let remove = || self.follow(Procedure::Remove(victim));
                let removed = persist(trial, remove).await;
                removed.with_context(|| format!("{victim} could not be removed"))?;
                self.hesitate().await;
                trial.apply(Step::Wipe(victim));
            }
            Incident::LostDisk => {
                trial.apply(Step::Wipe(victim));
                self.hesitate().await;
            }
            Incident::FlippedBits { is_running } => {
                if !is_running {
                    trial.apply(Step::Kill(victim));
                }
                let damage = trial.facility.flip_bits(victim, &mut self.rng)?;
                trial.note(Event::Flipped(victim, damage));
                // A start checks every file, so that no damage stays hidden until the next incident.
                if is_running {
                    self.hesitate().await;
                    self.retry_latest().await;
                    trial.apply(Step::Kill(victim));
                }
                trial.apply(Step::Start(victim));
            }
        }
        Ok(())
    }

    /// Follows the runbook until the victim serves again, and enters the incident in the history.
    pub async fn mend(mut self) -> anyhow::Result<()> {
        let (trial, began) = (self.trial, self.trial.now());
        let mended = loop {
            match self.attend().await {
                Err(_) if trial.now() - began < crate::testbed::PATIENCE => {
                    trial.sleep(AGAIN_AFTER).await;
                }
                outcome => break outcome,
            }
        };
        trial.note(Event::Mended(self.harm.clone()));
        self.retry_latest().await;
        mended.with_context(|| format!("{} did not return to service", self.harm.victim))
    }

    /// Takes the step that the victim's state calls for. Ok if it calls for none.
    async fn attend(&mut self) -> anyhow::Result<()> {
        let (trial, victim) = (self.trial, self.harm.victim);
        if trial.facility.awaits_token(victim) {
            self.follow(Procedure::Admit(victim)).await?;
        }
        let mut alarms = trial.facility.alarms(victim).await?;
        alarms.retain(|it| it.kind.is_about_integrity() && it.process == victim.name());
        let Some(alarm) = alarms.first() else {
            ensure!(trial.facility.serves(victim).await, "it is not ready");
            return Ok(());
        };
        if self.harm.alarmed.is_none() {
            self.harm.alarmed = Some(trial.now());
            trial.note(Event::Alarm(alarm.clone()));
            self.retry_latest().await;
            self.hesitate().await;
        }
        // A member repairs itself.
        if !victim.is_member() {
            self.harm.recovering.get_or_insert(trial.now());
            self.follow(Procedure::Recover(victim)).await?;
        }
        anyhow::bail!("{alarm}")
    }

    /// At any member but the victim.
    fn follow(
        &mut self,
        procedure: Procedure,
    ) -> impl Future<Output = anyhow::Result<()>> + use<'a, T> {
        let mut others = self.trial.size().members();
        others.retain(|member| *member != self.harm.victim);
        self.trial.follow(pick(&mut self.rng, &others), procedure)
    }

    async fn hesitate(&mut self) {
        let pause = Duration::from_millis(self.rng.u64(REACTION_MS));
        self.trial.sleep(pause).await;
    }

    /// Sends the commands again that a bench completed last before the harm. It must remember them,
    /// or refuse.
    async fn retry_latest(&self) {
        let (trial, Harm { victim, began, .. }) = (self.trial, &self.harm);
        let calls = trial.history.calls();
        let is_earlier =
            |call: &&Call| call.ended < *began && call.status() == Some(Status::Completed);
        let earlier = calls.iter().rev().map(|call| &**call).filter(is_earlier);
        let own = earlier.filter_map(|call| {
            let command = call.command().filter(|it| it.device.host() == *victim)?;
            Some(trial.callers.command(call.via, command))
        });
        join_all(own.take(RETRIES)).await;
    }
}

impl<T: Testbed> Trial<T> {
    async fn follow(&self, via: Host, procedure: Procedure) -> anyhow::Result<()> {
        let outcome = self.facility.follow(via, procedure).await;
        let failure = outcome.as_ref().err().map(|error| format!("{error:#}"));
        self.note(Event::Followed(via, procedure, failure));
        outcome
    }
}
