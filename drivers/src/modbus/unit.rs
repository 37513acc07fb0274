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
use super::bus::{Answer, Bus, BusError, BusRequest, GRACE_MS};
use super::marker::{self, Markers};
use super::point::Point;
use crate::wire::{Fault, Field, Outgoing, Reply, Transport, millis, quote};

const MAX_STALE_REPLIES: usize = 4;

pub struct Unit {
    settings: Settings,
    bus: Arc<Bus>,
    /// A reply may be outstanding.
    is_out_of_step: bool,
    /// When the oldest request was sent since which this unit has said nothing.
    silent_since: Option<Instant>,
    markers: Markers,
    is_stop: bool,
}

impl Unit {
    pub fn new(settings: Settings, bus: Arc<Bus>) -> Self {
        Self {
            settings,
            bus,
            is_out_of_step: false,
            silent_since: None,
            markers: Markers::default(),
            is_stop: false,
        }
    }

    /// The unit counts as out of step from here until the caller has accepted the answer.
    async fn call(
        &mut self,
        request: Request<'static>,
        time_limit: Duration,
    ) -> Result<Answer, BusError> {
        self.is_out_of_step = true;
        let bus_request = BusRequest {
            unit: self.settings.unit,
            is_stop: self.is_stop,
            request,
            time_limit,
        };
        self.silent_since.get_or_insert_with(Instant::now);
        let answer = self.bus.call(bus_request).await;
        if matches!(answer, Ok(_) | Err(BusError::Garbled)) {
            self.silent_since = None;
        }
        answer
    }

    async fn request<T>(
        &mut self,
        what: &str,
        request: Request<'static>,
        timeout_ms: Option<u32>,
        accept: impl FnOnce(Response) -> Option<T>,
    ) -> Result<T, Fault> {
        let looks_like_marker = self.markers.resembles(&request);
        self.markers.note_request(&request);
        let timeout_ms = timeout_ms.unwrap_or(self.settings.timeout_ms);
        let answer = match self.call(request, millis(timeout_ms)).await {
            Err(BusError::Silence) => return Err(Fault::silence(what, timeout_ms)),
            other => other.map_err(|bus_error| self.fault(what, bus_error))?,
        };
        match answer {
            Ok(response) => {
                let accepted = accept(response).ok_or(self.fault(what, BusError::Garbled))?;
                self.is_out_of_step = false;
                Ok(accepted)
            }
            Err(exception) => {
                let fault = refusal(what, exception);
                self.is_out_of_step = looks_like_marker || matches!(fault, Fault::Unanswered(_));
                Err(fault)
            }
        }
    }

    fn fault(&self, what: &str, bus_error: BusError) -> Fault {
        match bus_error {
            BusError::Closed => Fault::Unsent("is not connected".into()),
            BusError::Silence | BusError::Preempted => {
                Fault::silence(what, self.settings.timeout_ms)
            }
            BusError::Disconnected => Fault::Unanswered("was disconnected".into()),
            BusError::Garbled => Fault::Unanswered(format!(
                "answered {} with a frame that is garbled, or not for this request",
                quote(what)
            )),
        }
    }

    async fn await_marker(&mut self) -> Result<(), BusError> {
        let time_limit = millis(self.settings.timeout_ms);
        for _ in 0..MAX_STALE_REPLIES {
            match self.call(self.markers.current(), time_limit).await {
                Ok(answer) if answer.iter().all(marker::answers_one) => {
                    self.markers.note_answer();
                    self.is_out_of_step = false;
                    return Ok(());
                }
                // The marker's own answer is still to come, and must not meet the next request.
                Ok(_) | Err(BusError::Garbled) => {
                    tokio::time::sleep(Duration::from_millis(GRACE_MS)).await;
                }
                Err(BusError::Silence) => {
                    self.markers.note_silence();
                    return Err(BusError::Silence);
                }
                Err(other) => return Err(other),
            }
        }
        Err(BusError::Garbled)
    }

    async fn get_in_step(&mut self) -> Result<(), String> {
        let mut marked = self.await_marker().await;
        if let (Err(BusError::Silence), Some(since)) = (&marked, self.silent_since) {
            let time_limit = millis(self.settings.timeout_ms);
            let renewed = self
                .bus
                .renew_if_dead(since, time_limit, self.is_stop)
                .await;
            // A serial server may pass a late reply on to the new connection.
            if renewed.map_err(|error| format!("cannot be reached: {error}"))? {
                marked = self.await_marker().await;
            }
        }
        marked.map_err(|bus_error| self.fault("a test read", bus_error).into_message())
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

    async fn ensure_connected(&mut self) -> Result<(), String> {
        let (time_limit, is_rtu) = (millis(self.settings.timeout_ms), self.bus.is_rtu);
        let opened = self
            .bus
            .open(time_limit, self.is_stop, self.is_out_of_step && !is_rtu)
            .await;
        opened.map_err(|error| format!("cannot be reached: {error}"))?;
        self.is_out_of_step &= is_rtu;
        match self.is_out_of_step {
            true => self.get_in_step().await,
            false => Ok(()),
        }
    }

    /// Before the first write, a test read finds out whether the port echoes. An echo comes even if
    /// the unit is silent.
    async fn prepare_write(&mut self) -> Result<(), String> {
        if self.bus.knows_its_echo() {
            return Ok(());
        }
        match self.await_marker().await {
            Ok(()) | Err(BusError::Silence) => self.is_out_of_step = false,
            Err(bus_error) => return Err(self.fault("a test read", bus_error).into_message()),
        }
        Ok(())
    }

    async fn ask(&mut self, query: &str, field: &Field) -> Result<Reply, Fault> {
        let point = Point::parse(query, field.format, &self.settings).map_err(Fault::Unsent)?;
        let text = self.request(query, point.read(), field.timeout_ms, |response| {
            point.decode(response)
        });
        text.await.map(Reply::from)
    }

    async fn send(&mut self, order: &Outgoing<'_>) -> Result<Reply, Fault> {
        let point = self.settings.target(order.message).map_err(Fault::Unsent)?;
        let (request, echo) = point.write(order, &self.settings).map_err(Fault::Unsent)?;
        let confirmed = |response| (response == echo).then(Reply::default);
        self.request(&order.to, request, None, confirmed).await
    }

    async fn send_stop_now(&mut self, orders: &[Outgoing<'_>]) {
        if !self.is_out_of_step && orders.len() == 1 && self.bus.knows_its_echo() {
            return;
        }
        let mut is_out_of_step = self.is_out_of_step;
        for order in orders {
            let point = self.settings.target(order.message);
            if let Ok((request, _)) = point.and_then(|it| it.write(order, &self.settings)) {
                let answer = self.call(request, Duration::from_millis(GRACE_MS)).await;
                // While it is unknown whether the port echoes, the unit's answer may have been
                // discarded as an echo. The test read in `prepare_write` then gets back in step
                // anyway.
                is_out_of_step |= answer.is_err() && self.bus.knows_its_echo();
            }
        }
        self.is_out_of_step = is_out_of_step;
    }

    fn set_stop_mode(&mut self, is_stop: bool) {
        self.is_stop = is_stop;
    }
}
