//! The connection to one instrument. It is opened when needed, checks the identity, and decides
//! what a fault means for the outcome of a command.

mod reader;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use fabric_schemas::Code;
use fabric_schemas::backoff::Backoff;
use tokio::time::{Instant, timeout};

pub use self::reader::{Reader, Reading};
pub use self::watch::Watch;
use super::{
    BRIEF_WAIT_MS, Fault, Field, Identity, IdentityScope, Message, Outgoing, Reply, Transport,
    millis, quote,
};
use crate::wire::Kind;
use crate::{Address, Credentials, DriverError, Site};

/// After a failure to reach the instrument, callers are refused at once for a while, instead of
/// each waiting out a timeout of its own. That pause grows with each failure.
const FIRST_RETRY: Duration = Duration::from_millis(200);
const SLOWEST_RETRY: Duration = Duration::from_millis(3200);

pub struct Line {
    transport: Box<dyn Transport>,
    address: Option<Address>,
    credentials: Credentials,
    identity: Option<Identity>,
    /// The connection on which the identity was last right, unless it has been wrong since.
    identified: Option<u64>,
    /// The identity must be asked for again, though the connection has not changed.
    is_identity_due: bool,
    /// The latest request got an answer, if only a refusal or nonsense.
    was_answered: bool,
    /// It lasts until a request gets out, so that the pause grows.
    failure: Option<Failure>,
    backoff: Backoff,
    /// How many commands have been sent.
    commands: u64,
    /// How many times in a row each query has gone unanswered.
    silences: BTreeMap<String, u32>,
    /// One for each running action.
    watches: Vec<Weak<Watch>>,
    /// What the latest reply turned out to be.
    latest_reply: LatestReply,
}

#[derive(Clone, Copy, PartialEq)]
enum LatestReply {
    Ordinary,
    /// It told of a running action's failure, so it is no sign that the line is out of step.
    Alarm,
    Unexpected,
}

struct Failure {
    at: Instant,
    pause: Duration,
    error: DriverError,
}

impl Line {
    pub fn new(transport: Box<dyn Transport>, site: Site, identity: Option<Identity>) -> Self {
        Self {
            transport,
            address: site.address,
            credentials: site.credentials,
            identity,
            identified: None,
            is_identity_due: false,
            was_answered: false,
            failure: None,
            backoff: Backoff::random(FIRST_RETRY, SLOWEST_RETRY),
            commands: 0,
            silences: BTreeMap::new(),
            watches: Vec::new(),
            latest_reply: LatestReply::Ordinary,
        }
    }

    pub fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    /// Names the present connection, if it is known to lead to the right instrument.
    pub fn connection(&self) -> Option<u64> {
        let open = self.transport.connection();
        open.filter(|_| self.identity.is_none() || open == self.identified)
    }

    pub fn is_quarantined(&self) -> bool {
        self.transport.is_quarantined()
    }

    /// For how long callers are still refused at once.
    pub fn pause_left(&self) -> Duration {
        let left = |it: &Failure| it.pause.saturating_sub(it.at.elapsed());
        self.failure.as_ref().map(left).unwrap_or_default()
    }

    /// Lets the next caller try the instrument itself, though the latest attempt has just failed.
    pub fn end_pause(&mut self) {
        self.failure = None;
    }

    /// Does all the waiting that comes before a command. It actuates nothing.
    pub async fn prepare(&mut self) -> Result<(), DriverError> {
        self.transport.set_stop_mode(false);
        self.expire_identity();
        self.prepare_write(false).await
    }

    /// Makes the identity due again, if an answer to it holds for only one request. Returns whether
    /// it was due already.
    fn expire_identity(&mut self) -> bool {
        let is_identity_due = self.transport.identity_scope() == IdentityScope::Request;
        std::mem::replace(&mut self.is_identity_due, is_identity_due)
    }

    async fn prepare_write(&mut self, skip_identity: bool) -> Result<(), DriverError> {
        self.ensure_connected(skip_identity).await?;
        let braced = self.transport.prepare_write().await;
        braced.map_err(|why| DriverError::Unreachable(self.describe(&why)))
    }

    /// Connects and asks for the identity, ahead of the request that would do so.
    pub async fn connect(&mut self) -> Result<(), DriverError> {
        self.ensure_connected(false).await
    }

    /// With `skip_identity`, it does not ask for the identity.
    async fn ensure_connected(&mut self, skip_identity: bool) -> Result<(), DriverError> {
        if let Some(failure) = (self.failure.as_ref()).filter(|it| it.at.elapsed() < it.pause) {
            return Err(failure.error.clone());
        }
        let mut reached = self.transport.ensure_connected().await;
        if reached.is_ok() && !skip_identity {
            reached = self.identify().await;
        }
        reached.map_err(|why| self.back_off(&why))
    }

    fn back_off(&mut self, why: &str) -> DriverError {
        let error = DriverError::Unreachable(self.describe(why));
        if self.failure.is_none() {
            self.backoff.reset();
        }
        self.failure = Some(Failure {
            at: Instant::now(),
            pause: self.backoff.next_delay(),
            error: error.clone(),
        });
        error
    }

    async fn identify(&mut self) -> Result<(), String> {
        let is_due = self.is_identity_due || self.connection().is_none();
        let Some(identity) = self.identity.as_ref().filter(|_| is_due) else {
            return Ok(());
        };
        let field = identity.field();
        let reply = self.transport.ask(&identity.query, &field).await;
        if matches!(reply, Err(Fault::Refused(_))) {
            self.identified = None;
        }
        let reply = reply.map_err(Fault::into_message)?.text.unwrap_or_default();
        let answer = field.interpret(Kind::String, &reply).unwrap_or_default();
        if !answer
            .as_str()
            .is_some_and(|answer| identity.accepts(answer))
        {
            self.identified = None;
            return Err(format!(
                "answered {} with {}: it is not the instrument of this profile",
                quote(&identity.query),
                self.credentials.quote(&reply),
            ));
        }
        (self.identified, self.is_identity_due) = (self.transport.connection(), false);
        Ok(())
    }

    /// Whether a stop may skip the identity query. Only a wrong answer holds a stop back: an
    /// instrument that is too busy to answer must still get it.
    async fn stop_may_skip_identity(&mut self) -> bool {
        match self.transport.identity_scope() {
            IdentityScope::Topic => self.identified.is_some(),
            IdentityScope::Request if self.connection().is_some() => {
                self.expire_identity();
                let _only_a_wrong_answer_counts =
                    timeout(millis(BRIEF_WAIT_MS), self.identify()).await;
                self.connection().is_some()
            }
            _ => false,
        }
    }

    /// Records how a request ended. If its future is dropped this never runs, so the identity stays
    /// due.
    fn note(&mut self, reply: &Result<Reply, Fault>, was_identity_due: bool) {
        self.was_answered = !matches!(reply, Err(Fault::Unsent(_) | Fault::Unanswered(_)));
        if !matches!(reply, Err(Fault::Unanswered(_))) {
            self.is_identity_due = was_identity_due;
        }
        if !matches!(reply, Err(Fault::Unsent(_))) {
            self.failure = None;
        }
    }

    /// Until this is called, reads keep the priority of a stop, which they confirm.
    pub fn leave_stop_mode(&mut self) {
        self.transport.set_stop_mode(false);
    }

    /// Reads these fields, and fails if one of them cannot be read.
    pub async fn read(&mut self, fields: &[(Kind, &Field)]) -> Result<Vec<Reading>, DriverError> {
        self.leave_stop_mode();
        self.confirm(fields).await
    }

    /// Reads without leaving stop mode.
    pub async fn confirm(
        &mut self,
        fields: &[(Kind, &Field)],
    ) -> Result<Vec<Reading>, DriverError> {
        let (mut reader, mut readings) = (Reader::begin(), Vec::new());
        for (kind, field) in fields {
            readings.push(reader.read(self, *kind, field).await?);
        }
        Ok(readings)
    }

    /// Puts the fields whose queries have lately gone unanswered last.
    pub fn likeliest_first<'a>(
        &self,
        mut fields: Vec<(Kind, &'a Field)>,
    ) -> Vec<(Kind, &'a Field)> {
        fields.sort_by_key(|(_, field)| self.silences.get(field.query.as_ref()?));
        fields
    }

    pub fn commands(&self) -> u64 {
        self.commands
    }

    /// Whether the latest reply made no sense.
    pub fn is_out_of_step(&self) -> bool {
        self.latest_reply == LatestReply::Unexpected
    }

    /// Shows `watch` every reply to a query, for as long as it lives.
    pub fn watch(&mut self, watch: &Arc<Watch>) {
        self.watches.retain(|it| it.strong_count() > 0);
        self.watches.push(Arc::downgrade(watch));
    }

    /// Whether an action is running.
    pub fn is_watched(&self) -> bool {
        self.watches.iter().any(|it| it.strong_count() > 0)
    }

    async fn ask(&mut self, field: &Field) -> Result<Reply, DriverError> {
        let query = field.query.as_deref().unwrap_or_default();
        self.latest_reply = LatestReply::Ordinary;
        self.ensure_connected(false).await?;
        let was_identity_due = self.expire_identity();
        let reply = self.transport.ask(query, field).await;
        self.note(&reply, was_identity_due);
        if let Err(Fault::Unanswered(_)) = reply {
            let silences = self.silences.entry(query.to_owned()).or_default();
            *silences = silences.saturating_add(1);
        } else {
            self.silences.remove(query);
        }
        self.latest_reply = match &reply {
            Ok(reply) => self.show_watches(field, reply),
            Err(Fault::Refused(_) | Fault::Busy(_)) => {
                let text = self.transport.refused_reply().map(str::to_owned);
                let refusal = text.map(Reply::from).unwrap_or_default();
                self.show_watches(field, &refusal)
            }
            Err(Fault::Garbled(_)) => LatestReply::Unexpected,
            Err(_) => LatestReply::Ordinary,
        };
        reply.map_err(|fault| self.unactuated(fault))
    }

    fn show_watches(&self, asked: &Field, reply: &Reply) -> LatestReply {
        let watches = self.watches.iter().filter_map(Weak::upgrade);
        let failed = watches.filter(|watch| watch.note(asked, reply, &self.credentials));
        match failed.count() {
            0 => LatestReply::Ordinary,
            _ => LatestReply::Alarm,
        }
    }

    /// Sends a command, once. [`Line::prepare`] comes first.
    pub async fn send(&mut self, order: &Outgoing<'_>) -> Result<Reply, DriverError> {
        let sent = order.to_string();
        self.commands += 1;
        self.latest_reply = LatestReply::Ordinary;
        let was_identity_due = self.expire_identity();
        let reply = self.transport.send(order).await;
        self.note(&reply, was_identity_due);
        let reply = match reply {
            Ok(reply) => reply,
            Err(Fault::Unanswered(why) | Fault::Garbled(why)) => {
                let message = format!("{} was sent, and {}", quote(&sent), self.describe(&why));
                return Err(DriverError::Unknown(message));
            }
            Err(fault) => return Err(self.unactuated(fault)),
        };
        let text = reply.text.as_deref().unwrap_or_default();
        match order.ack {
            Some(ack) if !ack.matches(text) => {
                let message = self.unexpected_reply(&sent, text, &quote(&ack.written));
                Err(DriverError::Unknown(message))
            }
            _ => Ok(reply),
        }
    }

    /// Sends the stop's commands. No back-off and no refusal of one holds the others back.
    ///
    /// With `has_safe_values`, any answer will do: an idle pump may refuse to stop, and the safe
    /// values then show whether it has.
    ///
    /// With safe values to show whether it worked, a refused command is returned and is no failure.
    pub async fn stop(
        &mut self,
        orders: &[Outgoing<'_>],
        has_safe_values: bool,
    ) -> Result<Option<DriverError>, DriverError> {
        self.transport.set_stop_mode(true);
        self.failure = None;
        let skip_identity = self.stop_may_skip_identity().await;
        if self.connection().is_none() {
            self.ensure_connected(skip_identity).await?;
        }
        // Repeating a stop is harmless. It is sent now for its effect, and again below for its
        // acknowledgements.
        self.transport.send_stop_now(orders).await;
        let (mut stopped, mut refusal) = (Ok(()), None);
        for order in orders {
            self.failure = None;
            // Something may have been sent, so silence no longer means that nothing happened.
            (self.prepare_write(skip_identity).await)
                .map_err(|error| DriverError::Unknown(error.to_string()))?;
            match self.send(order).await {
                Err(error) if has_safe_values && self.was_answered => {
                    tracing::info!(%error, "the safe values will show whether the stop worked");
                    refusal.get_or_insert(error);
                }
                sent => stopped = stopped.and(sent.map(drop)),
            }
        }
        stopped.map(|()| refusal)
    }

    /// Asks for the identity, though it is known.
    pub async fn identify_again(&mut self) -> Result<(), DriverError> {
        self.is_identity_due = true;
        // A line of text asks for the identity itself, to get back in step.
        self.transport.mark_out_of_step();
        self.ensure_connected(false).await
    }

    /// Reads what `command` writes.
    pub async fn read_target(&mut self, command: &Message) -> Result<(), DriverError> {
        let field = Field {
            query: Some(command.to.written.clone()),
            format: command.formats.first().copied(),
            ..Field::default()
        };
        self.hear(&field).await
    }

    /// Asks a field's query, only to hear from the instrument. A refusal is an answer too.
    pub async fn hear(&mut self, field: &Field) -> Result<(), DriverError> {
        match self.ask(field).await {
            // Noise, or an echo, is not the instrument's word.
            Err(garbled) if self.is_out_of_step() => Err(garbled),
            Ok(_) | Err(DriverError::Failed(..) | DriverError::Busy(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Empties the instrument's error queue, and returns what was in it.
    pub async fn queued_errors(&mut self) -> Result<Vec<String>, DriverError> {
        self.ensure_connected(false).await?;
        let errors = self.transport.queued_errors().await;
        errors.map_err(|fault| self.unactuated(fault))
    }

    /// The error for a fault after which nothing can have been actuated.
    fn unactuated(&mut self, fault: Fault) -> DriverError {
        match fault {
            Fault::Unsent(why) => self.back_off(&why),
            Fault::Unanswered(why) => DriverError::Unreachable(self.describe(&why)),
            Fault::Refused(why) | Fault::Garbled(why) => {
                DriverError::Failed(Code::DeviceFailed, self.describe(&why))
            }
            Fault::Busy(why) => DriverError::Busy(self.describe(&why)),
        }
    }

    fn unexpected_reply(&mut self, sent: &str, reply: &str, expected: &str) -> String {
        if self.latest_reply != LatestReply::Alarm {
            self.latest_reply = LatestReply::Unexpected;
            self.transport.mark_out_of_step();
        }
        let (sent, reply) = (quote(sent), self.credentials.quote(reply));
        self.describe(&format!(
            "answered {sent} with {reply}, which is not {expected}"
        ))
    }

    fn describe(&self, what: &str) -> String {
        let what = self.credentials.redact(what);
        // Errors go to callers, who must not learn the instrument's address (PROTO-042). It goes
        // only to the log.
        let address = self.address.as_ref().map(ToString::to_string);
        tracing::debug!(address, "the instrument {what}");
        format!("the instrument {what}")
    }
}
