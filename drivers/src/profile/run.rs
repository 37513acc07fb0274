//! Runs one command: sends it, follows it, and says what is known if it breaks off.

use std::sync::Arc;

use fabric_schemas::json::abridge;
use fabric_schemas::manifest::same_value;
use fabric_schemas::receipt::Progress;
use fabric_schemas::{Code, Object};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::file::{Action, Kind, Output, Property, Until};
use crate::turns::{Epoch, Turns};
use crate::wire::{BRIEF_WAIT_MS, Conversion, Field, Line, Outgoing, Reader, Reading, Reply};
use crate::wire::{Watch, millis, plain, quote};
use crate::{DriverError, Execution};

/// A running action is given up as unknown after this many failed polls in a row.
const MAX_FAILED_POLLS: u32 = 3;

/// A scale that the instrument gave, and in which a value was then spelled.
pub struct Scale {
    pub name: String,
    pub field: Field,
    pub conversion: Conversion,
    /// The indices of the commands that carry the value.
    pub carriers: Vec<usize>,
}

/// What an adapter says of a command that it follows.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Report {
    done: bool,
    percent: Option<f64>,
    /// Why it failed, if it did.
    failure: Option<String>,
    result: Value,
}

/// A command under way. It may go on until it is cancelled, or a stop begins.
pub struct Run<'a> {
    line: &'a Turns<Line>,
    execution: &'a Execution,
    epoch: Epoch,
    /// The connection on which the instrument took the command.
    pub connection: Option<u64>,
    /// The highest reading of the action's `progress` output.
    pub furthest: f64,
    /// Present from before a long action's commands until its end.
    watch: Option<Arc<Watch>>,
    scales: Vec<Scale>,
}

impl<'a> Run<'a> {
    pub fn new(line: &'a Turns<Line>, execution: &'a Execution) -> Self {
        Self {
            epoch: line.epoch(),
            connection: None,
            furthest: 0.0,
            watch: None,
            scales: Vec::new(),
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

    pub async fn unless_cancelled<T>(
        &self,
        work: impl Future<Output = Result<T, DriverError>>,
    ) -> Result<T, DriverError> {
        tokio::select! {
            biased;
            () = self.execution.cancelled() => Err(DriverError::Cancelled),
            done = work => done,
        }
    }

    async fn interruptibly<T>(
        &self,
        work: impl Future<Output = Result<T, DriverError>>,
    ) -> Result<T, DriverError> {
        let work = async {
            let done = self.line.until_stop(self.epoch, work).await;
            done.unwrap_or(Err(DriverError::Cancelled))
        };
        self.unless_cancelled(work).await
    }

    /// Has the line look out for the action's failure, from the moment that its commands are taken.
    pub fn watch_for(&mut self, until: &Until, watched: &Property) {
        self.watch = Some(Arc::new(Watch::new(until.failures(watched))));
    }

    pub fn rely_on(&mut self, scale: Scale) {
        self.scales.push(scale);
    }

    /// An earlier command may have chosen another range, unit or channel. The digits in the command
    /// at `index` would then mean another value than the one that passed the limits.
    async fn check_scales(&self, line: &mut Line, index: usize) -> Result<(), DriverError> {
        for scale in &self.scales {
            if index == 0 || !scale.carriers.contains(&index) {
                continue;
            }
            let mut reader = Reader::begin();
            if reader.present_conversion(line, &scale.field).await? != Ok(scale.conversion) {
                let name = &scale.name;
                let why = format!("{name} had another scale, so it was not sent; send it again");
                return Err(DriverError::Failed(Code::DeviceFailed, why));
            }
        }
        Ok(())
    }

    /// Returns the reply to the last command.
    pub async fn actuate(&mut self, orders: &[Outgoing<'_>]) -> Result<Reply, DriverError> {
        let (mut sent, mut taken, mut reply) = (0, 0, Reply::default());
        let work = async {
            let mut line = self.line.take().await;
            for (index, order) in orders.iter().enumerate() {
                self.check_scales(&mut line, index).await?;
                line.prepare().await?;
                // Checked while the line is held, so that no actuation can follow a stop.
                self.check()?;
                sent += 1;
                reply = line.send(order).await?;
                taken += 1;
            }
            self.watch.iter().for_each(|watch| line.watch(watch));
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
    pub async fn observe(&self, fields: &[(Kind, &Field)]) -> Result<Vec<Reading>, DriverError> {
        if fields.is_empty() {
            return Ok(Vec::new());
        }
        let work = async {
            let mut failures = 0;
            loop {
                let mut line = self.line.take().await;
                // An instrument that was stopped, or reset, looks like one that has finished.
                self.check()?;
                let read = self.poll(&mut line, fields).await;
                if let Some(failure) = self.watch.as_ref().and_then(|watch| watch.failure()) {
                    let message = format!("the instrument {failure}");
                    return Err(DriverError::Failed(Code::DeviceFailed, message));
                }
                let was_lost = line.connection() != self.connection;
                let pause = line.pause_left();
                drop(line);
                failures += 1;
                let why = match read {
                    _ if was_lost => "the connection was lost".into(),
                    Ok(readings) => return Ok(readings),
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

    /// Observes the one of these fields that the instrument is likeliest to answer.
    pub async fn hear_any(&self, fields: Vec<(Kind, &Field)>) -> Result<(), DriverError> {
        let choose = async { Ok(self.line.take().await.likeliest_first(fields)) };
        let mut fields = self.interruptibly(choose).await?;
        fields.truncate(1);
        self.observe(&fields).await.map(drop)
    }

    /// The failing states are asked for last, so that an action which has ended by failing is never
    /// taken for complete.
    async fn poll(
        &self,
        line: &mut Line,
        fields: &[(Kind, &Field)],
    ) -> Result<Vec<Reading>, DriverError> {
        line.leave_stop_mode();
        let (mut reader, mut readings) = (Reader::begin(), Vec::new());
        for (kind, field) in fields {
            readings.push(reader.read(line, *kind, field).await?);
        }
        for condition in self.watch.iter().flat_map(|watch| watch.polled()) {
            reader.test(line, condition).await?;
        }
        Ok(readings)
    }

    /// Fetches a measurement once. Its action is known to be over, so if it cannot be fetched, the
    /// action has failed, and its outcome is not unknown.
    pub async fn fetch(&self, fields: &[(Kind, &Field)]) -> Result<Vec<Reading>, DriverError> {
        let work = async {
            let mut line = self.line.take().await;
            self.check()?;
            let why = match line.read(fields).await {
                Ok(readings) if line.connection() == self.connection => return Ok(readings),
                Ok(_) => "the connection was lost, so the instrument may have been reset".into(),
                Err(error) => error.to_string(),
            };
            let message = format!("the action was carried out, but its result was not read: {why}");
            Err(DriverError::Failed(Code::DeviceFailed, message))
        };
        self.interruptibly(work).await
    }

    /// Adds to the message of a failure how far the action got. The bench has yet to stop the
    /// instrument, so this waits only briefly.
    async fn with_amount(&self, error: DriverError, done: Option<&Output>) -> DriverError {
        let (DriverError::Failed(code, message), Some(done)) = (&error, done) else {
            return error;
        };
        let read = async {
            let mut line = self.line.take().await;
            let read = line.read(&[(done.kind, &done.wire)]).await?;
            Ok(read
                .first()
                .and_then(Reading::value)
                .and_then(Value::as_f64))
        };
        let amount = match timeout(millis(BRIEF_WAIT_MS), self.interruptibly(read)).await {
            Ok(Ok(Some(amount))) if amount >= self.furthest => amount.to_string(),
            _ => format!("at least {}", self.furthest),
        };
        let unit = done.unit.as_deref().filter(|unit| *unit != "1");
        let unit = unit.map(|unit| format!(" {unit}")).unwrap_or_default();
        let message = format!("{message}; {} was {amount}{unit} by then", done.name);
        DriverError::Failed(code.clone(), message)
    }

    async fn pause(&self, ms: u32) -> Result<(), DriverError> {
        let pause = async {
            sleep(millis(ms)).await;
            Ok(())
        };
        self.interruptibly(pause).await
    }

    /// Asks the adapter how far `command` is, until it is over. Returns its result.
    pub async fn follow_command(&self, command: &str, every_ms: u32) -> Result<Reply, DriverError> {
        let field = Field {
            query: Some(command.to_owned()),
            is_progress: true,
            ..Field::default()
        };
        let (command, mut reported) = (quote(command), None);
        loop {
            self.pause(every_ms).await?;
            let readings = self.observe(&[(Kind::String, &field)]).await?;
            let text = readings.first().and_then(|it| it.value()?.as_str());
            let report: Report = serde_json::from_str(text.unwrap_or_default()).map_err(|_| {
                DriverError::Unknown(format!("the adapter does not say how far {command} is"))
            })?;
            if let Some(why) = report.failure {
                let message = format!("the instrument failed in {command}: {}", abridge(&why, 500));
                return Err(DriverError::Failed(Code::DeviceFailed, message));
            }
            if report.done {
                return Ok(plain(&report.result).into_owned().into());
            }
            let percent = report.percent.map(|it| it.floor().clamp(0.0, 100.0));
            if percent > reported {
                reported = percent;
                self.execution.report(Progress {
                    percent,
                    ..Progress::default()
                });
            }
        }
    }

    /// Polls until the action is over. `watched` is the property of `until`.
    pub async fn follow(
        &mut self,
        action: &Action,
        (until, watched): (&Until, &Property),
        input: &Object,
    ) -> Result<(), DriverError> {
        let progress = action.progress.as_ref();
        let whole = progress.and_then(|progress| input.get(&progress.of_input)?.as_f64());
        let done = progress.and_then(|progress| action.output(&progress.output));
        let mut fields = vec![(watched.kind, &watched.wire)];
        fields.extend(done.map(|it| (it.kind, &it.wire)));
        let mut reported = None;
        loop {
            self.pause(until.every_ms).await?;
            let readings = match self.observe(&fields).await {
                Ok(readings) => readings,
                Err(error) => return Err(self.with_amount(error, done).await),
            };
            let value = |index: usize| readings.get(index).and_then(Reading::value);
            let is_end = |shown| until.equals.iter().any(|end| same_value(shown, end));
            if value(0).is_some_and(is_end) {
                self.watch = None;
                return Ok(());
            }
            let done = value(1).and_then(Value::as_f64);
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
