//! Runs one command: sends it, follows it, and says what is known if it breaks off.

use std::time::Duration;

use fabric_schemas::manifest::same_value;
use fabric_schemas::receipt::Progress;
use fabric_schemas::{Code, Object};
use serde_json::Value;
use tokio::time::sleep;

use super::file::{Action, Kind, Resource, Until};
use crate::turns::{Epoch, Turns};
use crate::wire::{Field, Line, Outgoing, Reply, Values};
use crate::{DriverError, Execution};

/// A running action is given up as unknown after this many failed polls in a row.
const MAX_FAILED_POLLS: u32 = 3;

/// A command under way. It may go on until it is cancelled, or a stop begins.
pub struct Run<'a> {
    line: &'a Turns<Line>,
    execution: &'a Execution,
    epoch: Epoch,
    /// The connection on which the instrument took the command.
    pub connection: Option<u64>,
    /// The highest reading of the action's `progress` output.
    pub furthest: f64,
}

impl<'a> Run<'a> {
    pub fn new(line: &'a Turns<Line>, execution: &'a Execution) -> Self {
        Self {
            epoch: line.epoch(),
            connection: None,
            furthest: 0.0,
            line,
            execution,
        }
    }

    pub fn check(&self) -> Result<(), DriverError> {
        if self.execution.is_cancelled() || self.line.epoch() != self.epoch {
            return Err(DriverError::Cancelled);
        }
        Ok(())
    }

    async fn interruptibly<T>(
        &self,
        work: impl Future<Output = Result<T, DriverError>>,
    ) -> Result<T, DriverError> {
        tokio::select! {
            biased;
            () = self.execution.cancelled() => Err(DriverError::Cancelled),
            done = self.line.until_stop(self.epoch, work) => {
                done.unwrap_or(Err(DriverError::Cancelled))
            }
        }
    }

    /// Returns the reply to the last command.
    pub async fn actuate(&mut self, orders: &[Outgoing<'_>]) -> Result<Reply, DriverError> {
        let (mut sent, mut taken, mut reply) = (0, 0, Reply::default());
        let work = async {
            let mut line = self.line.take().await;
            for order in orders {
                line.prepare().await?;
                // Checked while the line is held, so that no actuation can follow a stop.
                self.check()?;
                sent += 1;
                reply = line.send(order).await?;
                taken += 1;
            }
            Ok(line.connection())
        };
        let outcome = self.interruptibly(work).await;
        self.connection = outcome.map_err(|error| match error {
            DriverError::Cancelled if sent > taken => DriverError::Unknown(
                "the command was interrupted after it was sent, before any acknowledgement".into(),
            ),
            DriverError::Unreachable(why)
            | DriverError::Busy(why)
            | DriverError::Failed(_, why)
                if taken > 0 =>
            {
                let all = orders.len();
                let message = format!("{taken} of {all} commands took effect, and then {why}");
                DriverError::Failed(Code::DeviceFailed, message)
            }
            other => other,
        })?;
        Ok(reply)
    }

    /// Reads what came of a command that the instrument took. The line is free in between.
    pub async fn observe(&self, fields: &[(Kind, &Field)]) -> Result<Values, DriverError> {
        if fields.is_empty() {
            return Ok(Values::default());
        }
        let work = async {
            let mut failures = 0;
            loop {
                let mut line = self.line.take().await;
                // An instrument that was stopped, or reset, looks like one that has finished.
                self.check()?;
                let read = line.read(fields).await;
                let was_lost = line.connection() != self.connection;
                let pause = line.pause_left();
                drop(line);
                failures += 1;
                let why = match read {
                    _ if was_lost => "the connection was lost".into(),
                    Ok(values) => return Ok(values),
                    Err(error) if failures == MAX_FAILED_POLLS => error.to_string(),
                    // Wait out the back-off first. A poll that it refused would count as failed
                    // without having been sent.
                    Err(_) => {
                        sleep(pause).await;
                        continue;
                    }
                };
                let message = format!("the instrument took the command, and then {why}");
                return Err(DriverError::Unknown(message));
            }
        };
        self.interruptibly(work).await
    }

    /// Polls until the action is over.
    pub async fn follow(
        &mut self,
        resource: &Resource,
        action: &Action,
        until: &Until,
        input: &Object,
    ) -> Result<(), DriverError> {
        let progress = action.progress.as_ref();
        let whole = progress.and_then(|progress| input.get(&progress.of_input)?.as_f64());
        let done = progress.and_then(|progress| action.output(&progress.output));
        let watched = resource.property(&until.property);
        let fields: Vec<_> = (watched.map(|p| (p.kind, &p.wire)).into_iter())
            .chain(done.map(|o| (o.kind, &o.wire)))
            .collect();
        let mut reported = None;
        loop {
            let pause = async {
                sleep(Duration::from_millis(until.every_ms.into())).await;
                Ok(())
            };
            self.interruptibly(pause).await?;
            let values = self.observe(&fields).await?.values;
            if values
                .first()
                .is_some_and(|value| same_value(value, &until.equals))
            {
                return Ok(());
            }
            let done = values.get(1).and_then(Value::as_f64);
            self.furthest = self.furthest.max(done.unwrap_or(0.0));
            let percent = (done.zip(whole))
                .map(|(done, whole)| (100.0 * done / whole).floor().clamp(0.0, 100.0))
                .filter(|percent| !percent.is_nan());
            if percent > reported {
                reported = percent;
                self.execution.report(Progress {
                    percent,
                    ..Progress::default()
                });
            }
        }
    }
}
