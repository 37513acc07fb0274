//! One port, on which one request is outstanding at a time. The units of an RTU bus share it.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::task::{self, Poll, ready};
use std::time::Duration;

use futures::FutureExt;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::sync::{MutexGuard, watch};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_modbus::client::{Client, Context, rtu, tcp};
use tokio_modbus::{ExceptionCode, Request, Response, Slave};

use super::echo::Echo;
use crate::port::{self, Port, SerialSettings};
use crate::{Address, Tap};

/// How long one unit's unanswered request may hold the bus while a stop for another unit waits.
pub const GRACE_MS: u64 = 250;
const GRACE: Duration = Duration::from_millis(GRACE_MS);
/// For this long after any unit has answered, another unit's silence is not blamed on the
/// connection.
const RECENT_ANSWER: Duration = Duration::from_secs(60);
/// More unrequested bytes than this are no late reply, and the port counts as dead.
const MAX_STRAY_BYTES: usize = 4096;

/// The RTU buses of this process.
static SHARED: Mutex<Vec<Weak<Bus>>> = Mutex::new(Vec::new());

pub struct Bus {
    address: Address,
    serial: SerialSettings,
    pub is_rtu: bool,
    tap: Tap,
    state: tokio::sync::Mutex<BusState>,
    /// How many stops wait for the bus.
    stops: watch::Sender<usize>,
    /// The number of the open port, or 0.
    open: AtomicU64,
    /// Of the open port. Only RTU makes use of it.
    echo: Arc<Mutex<Echo>>,
}

struct BusState {
    port: Option<SharedPort>,
    /// Kept on TCP, where it numbers the requests.
    client: Option<Context>,
    openings: u64,
    /// Until then a unit may be talking, or the silence between frames lasts.
    free_at: Instant,
    /// When any unit last answered.
    heard_at: Option<Instant>,
}

pub type Answer = Result<Response, ExceptionCode>;

pub enum BusError {
    Closed,
    Silence,
    /// A stop needed the bus before any answer came.
    Preempted,
    Garbled,
    Disconnected,
}

/// One request, and for how long it may wait.
pub struct BusRequest {
    pub unit: u8,
    pub request: Request<'static>,
    pub time_limit: Duration,
    pub is_stop: bool,
}

struct Waiting<'a>(&'a watch::Sender<usize>);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|stops| *stops -= 1);
    }
}

impl Bus {
    pub fn at(address: Address, serial: SerialSettings, is_rtu: bool, tap: Tap) -> Arc<Self> {
        let mut shared = SHARED.lock();
        shared.retain(|bus| bus.strong_count() > 0);
        let is_it = |bus: &Arc<Self>| is_rtu && bus.address == address && bus.serial == serial;
        if let Some(bus) = shared.iter().filter_map(Weak::upgrade).find(is_it) {
            return bus;
        }
        let bus = Arc::new(Self {
            address,
            serial,
            is_rtu,
            tap,
            state: tokio::sync::Mutex::new(BusState {
                port: None,
                client: None,
                openings: 0,
                free_at: Instant::now(),
                heard_at: None,
            }),
            stops: watch::Sender::new(0),
            open: AtomicU64::new(0),
            echo: Arc::default(),
        });
        shared.extend(is_rtu.then(|| Arc::downgrade(&bus)));
        bus
    }

    pub fn connection(&self) -> Option<u64> {
        Some(self.open.load(Ordering::Relaxed)).filter(|number| *number > 0)
    }

    /// Whether the answer to any write can be told from its echo.
    pub fn knows_its_echo(&self) -> bool {
        !self.is_rtu || self.echo.lock().is_known()
    }

    async fn turn(&self, is_stop: bool) -> MutexGuard<'_, BusState> {
        if is_stop {
            self.stops.send_modify(|stops| *stops += 1);
            let _waiting = Waiting(&self.stops);
            return self.state.lock().await;
        }
        loop {
            self.when_stops(|stops| *stops == 0).await;
            let state = self.state.lock().await;
            if *self.stops.borrow() == 0 {
                return state;
            }
        }
    }

    async fn when_stops(&self, condition: impl FnMut(&usize) -> bool) {
        // The sender is ours, so the channel cannot close.
        let _ = self.stops.subscribe().wait_for(condition).await;
    }

    /// Opens the port, unless it is open and well. With `afresh`, in any case.
    pub async fn open(
        &self,
        time_limit: Duration,
        is_stop: bool,
        reconnect: bool,
    ) -> io::Result<()> {
        let mut state = self.turn(is_stop).await;
        // Over TCP nothing comes unasked, and the client would take it for the next reply.
        let is_well = |stray: usize| self.is_rtu || stray == 0;
        if !reconnect && (state.port.as_mut()).is_some_and(|port| port.drain().is_some_and(is_well))
        {
            return Ok(());
        }
        self.reopen(&mut state, time_limit).await
    }

    /// Called when a unit has been silent `since` that time. If no other unit has answered either,
    /// a TCP connection is replaced, and this returns true. A serial port stays open.
    pub async fn renew_if_dead(
        &self,
        since: Instant,
        time_limit: Duration,
        is_stop: bool,
    ) -> io::Result<bool> {
        let mut state = self.turn(is_stop).await;
        if (state.heard_at).is_some_and(|at| at > since && at.elapsed() < RECENT_ANSWER) {
            return Ok(false);
        }
        if matches!(self.address, Address::Tcp(_)) {
            return self.reopen(&mut state, time_limit).await.map(|()| true);
        }
        if let Some(shared_port) = &state.port {
            port::discard_unsent(&shared_port.port.lock());
        }
        Ok(false)
    }

    async fn reopen(&self, state: &mut BusState, time_limit: Duration) -> io::Result<()> {
        self.close(state);
        let port = port::open(&self.address, &self.serial, time_limit).await?;
        *self.echo.lock() = Echo::default();
        state.port = Some(SharedPort {
            port: Arc::new(Mutex::new(port)),
            tap: self.tap.clone(),
            echo: None,
        });
        state.openings += 1;
        self.open.store(state.openings, Ordering::Relaxed);
        Ok(())
    }

    fn close(&self, state: &mut BusState) {
        self.open.store(0, Ordering::Relaxed);
        state.client = None;
        if let Some(shared_port) = state.port.take() {
            port::discard_unsent(&shared_port.port.lock());
        }
    }

    pub async fn call(&self, bus_request: BusRequest) -> Result<Answer, BusError> {
        let mut turn = self.turn(bus_request.is_stop).await;
        let state = &mut *turn;
        let mut shared_port = state.port.clone().ok_or(BusError::Closed)?;
        let slave = Slave(bus_request.unit);
        let client = if self.is_rtu {
            sleep_until(state.free_at).await;
            shared_port.drain().ok_or(BusError::Closed)?;
            // If this future is dropped, the bus stays reserved that long, because the reply may
            // still come.
            state.free_at = Instant::now() + GRACE;
            let is_answered_by_a_copy = matches!(
                bus_request.request,
                Request::WriteSingleCoil(..) | Request::WriteSingleRegister(..)
            );
            self.echo.lock().begin(is_answered_by_a_copy);
            shared_port.echo = Some(self.echo.clone());
            state.client.insert(rtu::attach_slave(shared_port, slave))
        } else {
            (state.client).get_or_insert_with(|| tcp::attach_slave(shared_port, slave))
        };
        let preempted = async {
            sleep(GRACE).await;
            self.when_stops(|stops| *stops > 0).await;
        };
        let answer = tokio::select! {
            biased;
            answer = client.call(bus_request.request) => answer,
            () = sleep(bus_request.time_limit) => {
                self.echo.lock().note_silence();
                return Err(BusError::Silence);
            }
            () = preempted => return Err(BusError::Preempted),
        };
        // Three and a half characters of 11 bits, and never under 1.75 ms.
        let gap = Duration::from_secs_f64((38.5 / f64::from(self.serial.baud)).max(0.00175));
        state.free_at = Instant::now() + gap;
        if answer.is_ok() {
            state.heard_at = Some(Instant::now());
            self.echo.lock().note_answer();
        }
        answer.map_err(|error| match error {
            tokio_modbus::Error::Transport(error) if error.kind() != io::ErrorKind::InvalidData => {
                self.close(state);
                BusError::Disconnected
            }
            _ => BusError::Garbled,
        })
    }
}

/// The port, lent to the Modbus client while the bus keeps hold of it.
#[derive(Clone)]
struct SharedPort {
    port: Arc<Mutex<Port>>,
    tap: Tap,
    /// While it is lent for an RTU request.
    echo: Option<Arc<Mutex<Echo>>>,
}

impl SharedPort {
    /// Discards what has come unasked, and says how much it was. None if the port is dead.
    fn drain(&mut self) -> Option<usize> {
        let mut total = 0;
        while let Some(read) = self.read(&mut [0; 256]).now_or_never() {
            total += read.ok().filter(|n| *n > 0 && total < MAX_STRAY_BYTES)?;
        }
        Some(total)
    }
}

impl std::fmt::Debug for SharedPort {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("SharedPort")
    }
}

type Polled<T> = Poll<io::Result<T>>;

impl SharedPort {
    fn poll_port(&self, cx: &mut task::Context, to: &mut ReadBuf) -> Polled<()> {
        let before = to.filled().len();
        ready!(Pin::new(&mut *self.port.lock()).poll_read(cx, to))?;
        if to.filled().len() == before {
            return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
        }
        self.tap.received(&to.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for SharedPort {
    fn poll_read(self: Pin<&mut Self>, cx: &mut task::Context, to: &mut ReadBuf) -> Polled<()> {
        let Some(mut echo) = self.echo.as_ref().map(|echo| echo.lock()) else {
            return self.poll_port(cx, to);
        };
        while echo.passed.is_empty() {
            let mut chunk = [0; 256];
            let mut chunk = ReadBuf::new(&mut chunk);
            ready!(self.poll_port(cx, &mut chunk))?;
            echo.note_received(chunk.filled());
        }
        let count = echo.passed.len().min(to.remaining());
        to.put_slice(&Vec::from_iter(echo.passed.drain(..count)));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for SharedPort {
    fn poll_write(self: Pin<&mut Self>, cx: &mut task::Context, bytes: &[u8]) -> Polled<usize> {
        let written = ready!(Pin::new(&mut *self.port.lock()).poll_write(cx, bytes))?;
        self.tap.sent(&bytes[..written]);
        if let Some(echo) = &self.echo {
            echo.lock().note_sent(&bytes[..written]);
        }
        Poll::Ready(Ok(written))
    }

    /// A serial port's own flush would block the thread until the bytes have left.
    fn poll_flush(self: Pin<&mut Self>, _: &mut task::Context) -> Polled<()> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut task::Context) -> Polled<()> {
        Pin::new(&mut *self.port.lock()).poll_shutdown(cx)
    }
}
