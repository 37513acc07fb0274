//! One unit's requests, and getting back in step with it after one went unanswered.
//!
//! On TCP a new connection does that. RTU replies carry no ids, but a unit answers in order:
//! so it is sent a read that no profile makes, and whatever comes before that answer is stale.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use tokio_modbus::{ExceptionCode, Request, Response};

use super::Settings;
use super::bus::{Answer, Bus, Errand, GRACE_MS, Trouble};
use super::point::Point;
use crate::wire::{Fault, Field, Order, Reply, Transport, millis, quote};

/// Its answer has three bytes of inputs, or is an exception to this function.
const MARKER: Request = Request::ReadDiscreteInputs(0, 17);
const MAX_STALE_REPLIES: usize = 4;

pub struct Unit {
    settings: Settings,
    bus: Arc<Bus>,
    /// A reply may be outstanding.
    in_doubt: bool,
    is_stop: bool,
}

impl Unit {
    pub fn new(settings: Settings, bus: Arc<Bus>) -> Self {
        Self {
            settings,
            bus,
            in_doubt: false,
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
        self.bus.call(errand).await
    }

    async fn request<T>(
        &mut self,
        what: &str,
        request: Request<'static>,
        accept: impl FnOnce(Response) -> Option<T>,
    ) -> Result<T, Fault> {
        let looks_like_marker = matches!(request, Request::ReadDiscreteInputs(..));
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
            Trouble::Silence => Fault::silence(what, self.settings.timeout_ms),
            Trouble::Disconnected => Fault::Unanswered("was disconnected".into()),
            Trouble::Nonsense => Fault::Unanswered(format!(
                "answered {} with a frame that is garbled, or not for this request",
                quote(what)
            )),
        }
    }

    async fn get_in_step(&mut self) -> Result<(), String> {
        let mut trouble = Trouble::Nonsense;
        for _ in 0..MAX_STALE_REPLIES {
            match self.call(MARKER, millis(self.settings.timeout_ms)).await {
                Ok(Ok(Response::ReadDiscreteInputs(bits))) if bits.len() <= 8 => {}
                Ok(_) => {
                    self.in_doubt = false;
                    return Ok(());
                }
                // The marker's own answer is still to come, and must not meet the next request.
                Err(Trouble::Nonsense) => tokio::time::sleep(Duration::from_millis(GRACE_MS)).await,
                Err(other) => {
                    trouble = other;
                    break;
                }
            }
        }
        Err(self.fault("discrete 0", trouble).into_words())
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
        if !self.in_doubt && orders.len() == 1 {
            return;
        }
        let mut in_doubt = self.in_doubt;
        for order in orders {
            let point = self.settings.target(order.message);
            if let Ok((request, _)) = point.and_then(|it| it.write(order, &self.settings)) {
                in_doubt |= self
                    .call(request, Duration::from_millis(GRACE_MS))
                    .await
                    .is_err();
            }
        }
        self.in_doubt = in_doubt;
    }

    fn hurry(&mut self, is_stop: bool) {
        self.is_stop = is_stop;
    }
}
