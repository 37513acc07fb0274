//! One instrument's end of an open port, which others may have open too.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;

use super::prologix;
use crate::Tap;
use crate::port::{self, Port};

/// For this long after any instrument has answered, another's silence is not blamed on the
/// connection that they share.
const RECENT_ANSWER: Duration = Duration::from_secs(60);
const CHUNK_BYTES: usize = 16 * 1024;
/// So that an instrument that never stops talking cannot hold a thread.
const MAX_DISCARDED_CHUNKS: usize = 64;

/// It is closed when the last [`Link`] to it is dropped, or at its first error.
pub struct OpenPort {
    port: Option<Port>,
    is_tcp: bool,
    opened_at: Instant,
    heard_at: Option<Instant>,
    /// When an instrument was last sent anything.
    pub asked_at: Instant,
    /// The same, or when a GPIB adapter was, if that is later.
    pub written_at: Instant,
    /// The GPIB address that the adapter has. None until the adapter has been set up.
    selected: Option<u8>,
}

impl OpenPort {
    pub fn new(port: Port) -> Self {
        Self {
            is_tcp: matches!(port, Port::Left(_)),
            port: Some(port),
            opened_at: Instant::now(),
            heard_at: None,
            asked_at: Instant::now(),
            written_at: Instant::now(),
            selected: None,
        }
    }

    pub fn is_closed(&self) -> bool {
        self.port.is_none()
    }

    fn close(&mut self) {
        self.port.take().iter().for_each(port::discard_unsent);
    }

    /// Throws away what has arrived, and returns whether there was anything.
    pub fn discard_arrivals(&mut self, tap: &Tap) -> bool {
        let mut cx = Context::from_waker(Waker::noop());
        let mut discard = || {
            let read = self.poll_read(&mut cx, &mut |bytes| tap.received(bytes));
            matches!(read, Poll::Ready(Ok(())))
        };
        (0..MAX_DISCARDED_CHUNKS).take_while(|_| discard()).count() > 0
    }

    fn poll_read(&mut self, cx: &mut Context, take: &mut dyn FnMut(&[u8])) -> Poll<io::Result<()>> {
        let mut chunk = [0; CHUNK_BYTES];
        let mut chunk = ReadBuf::new(&mut chunk);
        let port = self.port.as_mut().ok_or(io::ErrorKind::NotConnected)?;
        let read = match ready!(Pin::new(port).poll_read(cx, &mut chunk)) {
            Ok(()) if chunk.filled().is_empty() => Err(io::ErrorKind::UnexpectedEof.into()),
            read => read,
        };
        read.inspect_err(|_| self.close())?;
        self.heard_at = Some(Instant::now());
        take(chunk.filled());
        Poll::Ready(Ok(()))
    }
}

pub struct Link {
    open: Arc<Mutex<OpenPort>>,
    tap: Tap,
    /// The instrument's address behind a Prologix adapter.
    gpib: Option<u8>,
    /// When the adapter was last told to read, if that was after the latest command.
    read_at: Option<Instant>,
}

/// Closes the port unless it is told that the write is whole, so that the next command cannot
/// complete half of this one.
struct Writing<'a>(Option<&'a Mutex<OpenPort>>);

impl Drop for Writing<'_> {
    fn drop(&mut self) {
        self.0.iter().for_each(|open| open.lock().close());
    }
}

impl Link {
    pub fn new(open: Arc<Mutex<OpenPort>>, tap: Tap, gpib: Option<u8>) -> Self {
        Self {
            open,
            tap,
            gpib,
            read_at: None,
        }
    }

    pub fn is_tcp(&self) -> bool {
        self.open.lock().is_tcp
    }

    pub fn is_closed(&self) -> bool {
        self.open.lock().is_closed()
    }

    pub fn opened_at(&self) -> Instant {
        self.open.lock().opened_at
    }

    pub fn discard_unsent(&self) {
        self.open.lock().port.iter().for_each(port::discard_unsent);
    }

    /// Gives up a port that seems dead, unless it has lately worked for another instrument.
    pub fn abandon(self) {
        let mut open = self.open.lock();
        let is_heard = open.heard_at.is_some_and(|at| at.elapsed() < RECENT_ANSWER);
        if Arc::strong_count(&self.open) == 1 || open.is_tcp && !is_heard {
            open.close();
        }
    }

    pub fn poll_read(&self, cx: &mut Context, mut take: impl FnMut(&[u8])) -> Poll<io::Result<()>> {
        self.open.lock().poll_read(cx, &mut |bytes| {
            self.tap.received(bytes);
            take(bytes);
        })
    }

    /// Sends these bytes to the instrument.
    pub async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.open.lock().asked_at = Instant::now();
        let Some(address) = self.gpib else {
            return self.write(bytes).await;
        };
        let selected = self.open.lock().selected.replace(address);
        if selected.is_none() {
            self.write(prologix::SETUP.as_bytes()).await?;
        }
        if selected != Some(address) {
            self.write(prologix::select(address).as_bytes()).await?;
        }
        self.read_at = None;
        self.write(&prologix::pass_on(bytes)).await
    }

    /// Lets the instrument talk, where it cannot by itself. Returns when to call this again.
    pub async fn listen(&mut self) -> io::Result<Option<Instant>> {
        if self.gpib.is_none() {
            return Ok(None);
        }
        let heard_at = self.open.lock().heard_at;
        let over_at = (self.read_at).map(|at| at.max(heard_at.unwrap_or(at)));
        let over_at = over_at.map(|at| at + prologix::READ_ENDS_AFTER);
        if over_at > Some(Instant::now()) {
            return Ok(over_at);
        }
        self.write(prologix::READ.as_bytes()).await?;
        self.read_at = Some(Instant::now());
        Ok(self.read_at.map(|at| at + prologix::READ_ENDS_AFTER))
    }

    async fn write(&self, mut bytes: &[u8]) -> io::Result<()> {
        self.tap.sent(bytes);
        let mut writing = Writing(Some(&self.open));
        while !bytes.is_empty() {
            let write = poll_fn(|cx| match &mut self.open.lock().port {
                Some(port) => Pin::new(port).poll_write(cx, bytes),
                None => Poll::Ready(Err(io::ErrorKind::NotConnected.into())),
            });
            let written = write.await?;
            if written == 0 {
                return Err(io::ErrorKind::WriteZero.into());
            }
            bytes = &bytes[written..];
        }
        writing.0 = None;
        self.open.lock().written_at = Instant::now();
        Ok(())
    }
}
