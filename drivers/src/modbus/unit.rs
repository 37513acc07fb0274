//! One unit's requests, and getting back in step with it after one went unanswered.
//!
//! On TCP a new connection does that. RTU replies carry no ids, but a unit answers in order:
//! so it is sent a read that no profile makes, and whatever comes before that answer is stale.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio::time::Instant;
use tokio_modbus::{ExceptionCode, Request, Response};

use super::Settings;
use super::bus::{Answer, Bus, Errand, GRACE_MS, Trouble};
use super::marker::{self, Markers};
use super::point::Point;
use crate::wire::{Fault, Field, Order, Reply, Transport, millis, quote};

const MAX_STALE_REPLIES: usize = 4;

pub struct Unit {
    settings: Settings,
    bus: Arc<Bus>,
    /// A reply may be outstanding.
    in_doubt: bool,
    /// When the first request was made that nothing has followed from this unit.
    silent_since: Option<Instant>,
    markers: Markers,
    is_stop: bool,
}

impl Unit {
    pub fn new(settings: Settings, bus: Arc<Bus>) -> Self {
        Self {
            settings,
            bus,
            in_doubt: false,
            silent_since: None,
            markers: Markers::default(),
            is_stop: false,
        }
    }

    /// The unit is in doubt from here until the caller has accepted the answer.
    async fn call(
        &mut self,
        request: Request<'static>,
        patience: Duration,
    ) -> Result<Answer, Trouble> {
        self.in_doubt = true;
        let errand = Errand {
            unit: self.settings.unit,
            is_stop: self.is_stop,
            request,
            patience,
        };
        self.silent_since.get_or_insert_with(Instant::now);
        let answer = self.bus.call(errand).await;
        if matches!(answer, Ok(_) | Err(Trouble::Nonsense)) {
            self.silent_since = None;
        }
        answer
    }

    async fn request<T>(
        &mut self,
        what: &str,
        request: Request<'static>,
        accept: impl FnOnce(Response) -> Option<T>,
    ) -> Result<T, Fault> {
        let looks_like_marker = self.markers.resembles(&request);
        self.markers.note_request(&request);
        let answer = self.call(request, millis(self.settings.timeout_ms)).await;
        match answer.map_err(|trouble| self.fault(what, trouble))? {
            Ok(response) => {
                let accepted = accept(response).ok_or(self.fault(what, Trouble::Nonsense))?;
                self.in_doubt = false;
                Ok(accepted)
            }
            Err(exception) => {
                let fault = refusal(what, exception);
                self.in_doubt = looks_like_marker || matches!(fault, Fault::Unanswered(_));
                Err(fault)
            }
        }
    }

    fn fault(&self, what: &str, trouble: Trouble) -> Fault {
        match trouble {
            Trouble::Closed => Fault::Unsent("is not connected".into()),
            Trouble::Silence | Trouble::Displaced => Fault::silence(what, self.settings.timeout_ms),
            Trouble::Disconnected => Fault::Unanswered("was disconnected".into()),
            Trouble::Nonsense => Fault::Unanswered(format!(
                "answered {} with a frame that is garbled, or not for this request",
                quote(what)
            )),
        }
    }

    async fn await_marker(&mut self) -> Result<(), Trouble> {
        let patience = millis(self.settings.timeout_ms);
        for _ in 0..MAX_STALE_REPLIES {
            match self.call(self.markers.current(), patience).await {
                Ok(answer) if answer.iter().all(marker::answers_one) => {
                    self.markers.note_answer();
                    self.in_doubt = false;
                    return Ok(());
                }
                // The marker's own answer is still to come, and must not meet the next request.
                Ok(_) | Err(Trouble::Nonsense) => {
                    tokio::time::sleep(Duration::from_millis(GRACE_MS)).await;
                }
                Err(Trouble::Silence) => {
                    self.markers.note_silence();
                    return Err(Trouble::Silence);
                }
                Err(other) => return Err(other),
            }
        }
        Err(Trouble::Nonsense)
    }

    async fn get_in_step(&mut self) -> Result<(), String> {
        let mut marked = self.await_marker().await;
        if let (Err(Trouble::Silence), Some(since)) = (&marked, self.silent_since) {
            let patience = millis(self.settings.timeout_ms);
            let renewed = self.bus.renew_if_dead(since, patience, self.is_stop).await;
            // A serial server may pass a late reply on to the new connection.
            if renewed.map_err(|error| format!("cannot be reached: {error}"))? {
                marked = self.await_marker().await;
            }
        }
        marked.map_err(|trouble| self.fault("a test read", trouble).into_words())
    }
}

fn refusal(what: &str, exception: ExceptionCode) -> Fault {
    let code = u8::from(exception);
    let words = format!(
        "answered {} with exception {code} ({exception})",
        quote(what)
    );
    match exception {
        ExceptionCode::ServerDeviceBusy => Fault::Busy(words),
        ExceptionCode::GatewayPathUnavailable => Fault::Unsent(words),
        ExceptionCode::Acknowledge | ExceptionCode::GatewayTargetDevice => Fault::Unanswered(words),
        _ => Fault::Refused(words),
    }
}

#[async_trait]
impl Transport for Unit {
    fn connection(&self) -> Option<u64> {
        self.bus.connection()
    }

    async fn reach(&mut self) -> Result<(), String> {
        let (patience, is_rtu) = (millis(self.settings.timeout_ms), self.bus.is_rtu);
        let opened = self
            .bus
            .open(patience, self.is_stop, self.in_doubt && !is_rtu)
            .await;
        opened.map_err(|error| format!("cannot be reached: {error}"))?;
        self.in_doubt &= is_rtu;
        match self.in_doubt {
            true => self.get_in_step().await,
            false => Ok(()),
        }
    }

    /// If nothing was read on this port yet, a read shows whether it echoes. That takes no answer.
    async fn brace(&mut self) -> Result<(), String> {
        if self.bus.knows_its_echo() {
            return Ok(());
        }
        match self.await_marker().await {
            Ok(()) | Err(Trouble::Silence) => self.in_doubt = false,
            Err(trouble) => return Err(self.fault("a test read", trouble).into_words()),
        }
        Ok(())
    }

    async fn ask(&mut self, query: &str, field: &Field) -> Result<Reply, Fault> {
        let point = Point::parse(query, field.format, &self.settings).map_err(Fault::Unsent)?;
        let text = self.request(query, point.read(), |response| point.decode(response));
        text.await.map(Reply::from)
    }

    async fn send(&mut self, order: &Order<'_>) -> Result<Reply, Fault> {
        let point = self.settings.target(order.message).map_err(Fault::Unsent)?;
        let (request, echo) = point.write(order, &self.settings).map_err(Fault::Unsent)?;
        let confirmed = |response| (response == echo).then(Reply::default);
        self.request(&order.to, request, confirmed).await
    }

    async fn hasten(&mut self, orders: &[Order<'_>]) {
        if !self.in_doubt && orders.len() == 1 && self.bus.knows_its_echo() {
            return;
        }
        let mut in_doubt = self.in_doubt;
        for order in orders {
            let point = self.settings.target(order.message);
            if let Ok((request, _)) = point.and_then(|it| it.write(order, &self.settings)) {
                let answer = self.call(request, Duration::from_millis(GRACE_MS)).await;
                // While the echo is unknown, the unit's answer may have been taken for it.
                // The read that finds out also gets back in step.
                in_doubt |= answer.is_err() && self.bus.knows_its_echo();
            }
        }
        self.in_doubt = in_doubt;
    }

    fn hurry(&mut self, is_stop: bool) {
        self.is_stop = is_stop;
    }
}
