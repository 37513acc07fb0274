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

/// For this long a unit may keep the bus from another's stop.
pub const GRACE_MS: u64 = 250;
const GRACE: Duration = Duration::from_millis(GRACE_MS);
/// For this long one unit's answer shows that another's silence is not the connection's fault.
const SIGN_OF_LIFE: Duration = Duration::from_secs(60);
/// More than this, unasked, is not a late reply.
const MAX_STRAY_BYTES: usize = 4096;

/// The RTU buses of this process.
static SHARED: Mutex<Vec<Weak<Bus>>> = Mutex::new(Vec::new());

pub struct Bus {
    address: Address,
    serial: SerialSettings,
    pub is_rtu: bool,
    tap: Tap,
    wire: tokio::sync::Mutex<Wire>,
    /// How many stops wait for the bus.
    stops: watch::Sender<usize>,
    /// The number of the open port, or 0.
    open: AtomicU64,
    /// Of the open port. Only RTU makes use of it.
    echo: Arc<Mutex<Echo>>,
}

struct Wire {
    port: Option<Cable>,
    /// Kept on TCP, where it numbers the requests.
    client: Option<Context>,
    openings: u64,
    /// Until then a unit may be talking, or the silence between frames lasts.
    free_at: Instant,
    /// When any unit last answered.
    heard_at: Option<Instant>,
}

pub type Answer = Result<Response, ExceptionCode>;

pub enum Trouble {
    Closed,
    Silence,
    /// A stop needed the bus before any answer came.
    Displaced,
    Nonsense,
    Disconnected,
}

/// One request, and for how long it may wait.
pub struct Errand {
    pub unit: u8,
    pub request: Request<'static>,
    pub patience: Duration,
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
            wire: tokio::sync::Mutex::new(Wire {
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

    async fn turn(&self, is_stop: bool) -> MutexGuard<'_, Wire> {
        if is_stop {
            self.stops.send_modify(|stops| *stops += 1);
            let _waiting = Waiting(&self.stops);
            return self.wire.lock().await;
        }
        loop {
            self.when_stops(|stops| *stops == 0).await;
            let wire = self.wire.lock().await;
            if *self.stops.borrow() == 0 {
                return wire;
            }
        }
    }

    async fn when_stops(&self, condition: impl FnMut(&usize) -> bool) {
        // The sender is ours, so the channel cannot close.
        let _ = self.stops.subscribe().wait_for(condition).await;
    }

    /// Opens the port, unless it is open and well. With `afresh`, in any case.
    pub async fn open(&self, patience: Duration, is_stop: bool, afresh: bool) -> io::Result<()> {
        let mut wire = self.turn(is_stop).await;
        // Over TCP nothing comes unasked, and the client would take it for the next reply.
        let is_well = |stray: usize| self.is_rtu || stray == 0;
        if !afresh && (wire.port.as_mut()).is_some_and(|port| port.drain().is_some_and(is_well)) {
            return Ok(());
        }
        self.reopen(&mut wire, patience).await
    }

    /// For a unit that has been silent `since`. A TCP connection on which no other was heard
    /// either is replaced, and then it returns true. A serial port stays open.
    pub async fn renew_if_dead(
        &self,
        since: Instant,
        patience: Duration,
        is_stop: bool,
    ) -> io::Result<bool> {
        let mut wire = self.turn(is_stop).await;
        if (wire.heard_at).is_some_and(|at| at > since && at.elapsed() < SIGN_OF_LIFE) {
            return Ok(false);
        }
        if matches!(self.address, Address::Tcp(_)) {
            return self.reopen(&mut wire, patience).await.map(|()| true);
        }
        if let Some(cable) = &wire.port {
            port::discard_unsent(&cable.port.lock());
        }
        Ok(false)
    }

    async fn reopen(&self, wire: &mut Wire, patience: Duration) -> io::Result<()> {
        self.close(wire);
        let port = port::open(&self.address, &self.serial, patience).await?;
        *self.echo.lock() = Echo::default();
        wire.port = Some(Cable {
            port: Arc::new(Mutex::new(port)),
            tap: self.tap.clone(),
            echo: None,
        });
        wire.openings += 1;
        self.open.store(wire.openings, Ordering::Relaxed);
        Ok(())
    }

    fn close(&self, wire: &mut Wire) {
        self.open.store(0, Ordering::Relaxed);
        wire.client = None;
        if let Some(cable) = wire.port.take() {
            port::discard_unsent(&cable.port.lock());
        }
    }

    pub async fn call(&self, errand: Errand) -> Result<Answer, Trouble> {
        let mut turn = self.turn(errand.is_stop).await;
        let wire = &mut *turn;
        let mut cable = wire.port.clone().ok_or(Trouble::Closed)?;
        let slave = Slave(errand.unit);
        let client = if self.is_rtu {
            sleep_until(wire.free_at).await;
            cable.drain().ok_or(Trouble::Closed)?;
            // It stays so if this future is dropped, because the reply may still be coming.
            wire.free_at = Instant::now() + GRACE;
            let is_answered_by_a_copy = matches!(
                errand.request,
                Request::WriteSingleCoil(..) | Request::WriteSingleRegister(..)
            );
            self.echo.lock().begin(is_answered_by_a_copy);
            cable.echo = Some(self.echo.clone());
            wire.client.insert(rtu::attach_slave(cable, slave))
        } else {
            (wire.client).get_or_insert_with(|| tcp::attach_slave(cable, slave))
        };
        let displaced = async {
            sleep(GRACE).await;
            self.when_stops(|stops| *stops > 0).await;
        };
        let answer = tokio::select! {
            biased;
            answer = client.call(errand.request) => answer,
            () = sleep(errand.patience) => {
                self.echo.lock().note_silence();
                return Err(Trouble::Silence);
            }
            () = displaced => return Err(Trouble::Displaced),
        };
        // Three and a half characters of 11 bits, and never under 1.75 ms.
        let gap = Duration::from_secs_f64((38.5 / f64::from(self.serial.baud)).max(0.00175));
        wire.free_at = Instant::now() + gap;
        if answer.is_ok() {
            wire.heard_at = Some(Instant::now());
            self.echo.lock().note_answer();
        }
        answer.map_err(|error| match error {
            tokio_modbus::Error::Transport(error) if error.kind() != io::ErrorKind::InvalidData => {
                self.close(wire);
                Trouble::Disconnected
            }
            _ => Trouble::Nonsense,
        })
    }
}

/// The port, lent to the Modbus client while the bus keeps hold of it.
#[derive(Clone)]
struct Cable {
    port: Arc<Mutex<Port>>,
    tap: Tap,
    /// While it is lent for an RTU request.
    echo: Option<Arc<Mutex<Echo>>>,
}

impl Cable {
    /// Discards what has come unasked, and says how much it was. None if the port is dead.
    fn drain(&mut self) -> Option<usize> {
        let mut total = 0;
        while let Some(read) = self.read(&mut [0; 256]).now_or_never() {
            total += read.ok().filter(|n| *n > 0 && total < MAX_STRAY_BYTES)?;
        }
        Some(total)
    }
}

impl std::fmt::Debug for Cable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Cable")
    }
}

type Polled<T> = Poll<io::Result<T>>;

impl Cable {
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

impl AsyncRead for Cable {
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

impl AsyncWrite for Cable {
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
