//! A transcript behind a socket or a serial port.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, ToSocketAddrs};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{Bytes, Framing, TRANSACTION_ID_BYTES, Transcript, escape};
use crate::Address;
use crate::simulated::pty;

const MAX_CONNECTIONS: usize = 16;
const MAX_REQUEST_BYTES: usize = 64 * 1024;
const MAX_UNKNOWN: usize = 256;
/// A request whose end cannot be told from its bytes ends in a pause of this length.
const PAUSE: Duration = Duration::from_millis(30);

/// It stops when it is dropped.
pub struct Playback {
    pub address: Address,
    player: Arc<Mutex<Player>>,
    _serving: AbortOnDropHandle<()>,
}

struct Player {
    transcript: Transcript,
    unused: BTreeSet<Bytes>,
    unknown: Vec<String>,
    on_unknown: Box<dyn Fn(&str) + Send>,
}

impl Playback {
    /// `on_unknown` hears once of each request to which the transcript has no answer.
    pub async fn on_socket(
        transcript: Transcript,
        listen: impl ToSocketAddrs,
        on_unknown: impl Fn(&str) + Send + 'static,
    ) -> io::Result<Self> {
        let listener = TcpListener::bind(listen).await?;
        let scheme = match transcript.framing {
            Framing::Http => "http",
            Framing::Bytes | Framing::ModbusTcp => "tcp",
        };
        let address = format!("{scheme}://{}", listener.local_addr()?).parse();
        let player = Player::new(transcript, on_unknown);
        Ok(Self {
            address: address.map_err(io::Error::other)?,
            _serving: AbortOnDropHandle::new(tokio::spawn(accept(listener, player.clone()))),
            player,
        })
    }

    /// `link` becomes the name of the port.
    pub fn on_pty(
        transcript: Transcript,
        link: &Path,
        on_unknown: impl Fn(&str) + Send + 'static,
    ) -> io::Result<Self> {
        if transcript.framing != Framing::Bytes {
            return Err(io::Error::other(
                "its protocol does not run on a serial port",
            ));
        }
        let (link, cable) = pty::open(link)?;
        let (address, player) = (link.address(), Player::new(transcript, on_unknown));
        let shared = player.clone();
        let serving = tokio::spawn(async move {
            let (_link, mut cable) = (link, cable);
            let _unplugged = play(&shared, &mut cable.commands, &mut cable.replies).await;
        });
        Ok(Self {
            address,
            player,
            _serving: AbortOnDropHandle::new(serving),
        })
    }

    /// The requests to which the transcript had no answer, as it would write them.
    pub fn unknown(&self) -> Vec<String> {
        self.player.lock().unknown.clone()
    }

    /// The transcript's commands that have not come.
    pub fn unused(&self) -> Vec<String> {
        let player = self.player.lock();
        player.unused.iter().map(|it| escape(it, false)).collect()
    }
}

async fn accept(listener: TcpListener, player: Arc<Mutex<Player>>) {
    let mut connections = JoinSet::new();
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            sleep(PAUSE).await;
            continue;
        };
        while connections.try_join_next().is_some() {}
        if connections.len() < MAX_CONNECTIONS {
            let player = player.clone();
            connections.spawn(async move {
                stream.set_nodelay(true)?;
                let (requests, replies) = stream.split();
                play(&player, requests, replies).await
            });
        }
    }
}

/// Answers requests until the other side goes away.
async fn play(
    player: &Mutex<Player>,
    mut requests: impl AsyncRead + Unpin,
    mut replies: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let greeting = player.lock().transcript.greeting.clone();
    replies.write_all(&greeting).await?;
    let (mut inbox, mut has_paused) = (Bytes::new(), false);
    while inbox.len() <= MAX_REQUEST_BYTES {
        let reply = player.lock().reply_to_next(&mut inbox, has_paused);
        if let Some(reply) = reply {
            replies.write_all(&reply).await?;
            continue;
        }
        let may_pause = !inbox.is_empty() && !has_paused;
        let more = requests.read_buf(&mut inbox);
        let received = match may_pause {
            true => timeout(PAUSE, more).await.ok(),
            false => Some(more.await),
        };
        has_paused = received.is_none();
        if received.transpose()? == Some(0) {
            break;
        }
    }
    Ok(())
}

impl Player {
    fn new(transcript: Transcript, on_unknown: impl Fn(&str) + Send + 'static) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self {
            unused: transcript.commands.keys().cloned().collect(),
            unknown: Vec::new(),
            on_unknown: Box::new(on_unknown),
            transcript,
        }))
    }

    /// Takes the first request out of `inbox`, if all of it has come.
    fn reply_to_next(&mut self, inbox: &mut Bytes, has_paused: bool) -> Option<Bytes> {
        if self.transcript.framing == Framing::Http {
            let request = take_http_request(inbox)?;
            return Some(http_reply(&self.answer(&request).unwrap_or("404".into())));
        }
        let length = self.request_length(inbox, has_paused)?;
        let request: Bytes = inbox.drain(..length).collect();
        let mut reply = self.answer(&request).unwrap_or_default();
        if self.transcript.framing == Framing::ModbusTcp {
            let id = reply.iter_mut().zip(request).take(TRANSACTION_ID_BYTES);
            id.for_each(|(byte, asked)| *byte = asked);
        }
        Some(reply)
    }

    /// A request is one that the transcript has, or else a line, or else all before a pause.
    fn request_length(&self, inbox: &[u8], has_paused: bool) -> Option<usize> {
        let inbox = self.transcript.without_id(inbox);
        let known = || self.transcript.requests.iter();
        let may_go_on = known().any(|it| it.len() > inbox.len() && it.starts_with(&inbox));
        if inbox.is_empty() || may_go_on && !has_paused {
            return None;
        }
        let whole = known()
            .filter(|it| inbox.starts_with(it))
            .map(Vec::len)
            .max();
        let is_line_end = |byte: &u8| b"\r\n".contains(byte);
        let line = inbox.iter().position(is_line_end).map(|end| {
            let ending = inbox[end..].iter().take_while(|byte| is_line_end(byte));
            end + ending.count()
        });
        let is_text = |length: &usize| inbox[..*length].is_ascii() && inbox[0] >= b' ';
        (whole.or(line.filter(is_text))).or(has_paused.then_some(inbox.len()))
    }

    fn answer(&mut self, request: &[u8]) -> Option<Bytes> {
        let (reply, request) = (
            self.transcript.answer(request),
            self.transcript.without_id(request),
        );
        self.unused.remove(&request);
        let shown = escape(&request, self.transcript.framing == Framing::ModbusTcp);
        if reply.is_none() && self.unknown.len() < MAX_UNKNOWN && !self.unknown.contains(&shown) {
            (self.on_unknown)(&shown);
            self.unknown.push(shown);
        }
        reply
    }
}

/// The method, the path and the body, with spaces between them.
fn take_http_request(inbox: &mut Bytes) -> Option<Bytes> {
    let head_length = inbox.windows(4).position(|it| it == b"\r\n\r\n")? + 4;
    let head = String::from_utf8_lossy(&inbox[..head_length]).into_owned();
    let stated_length = |line: &str| {
        let (name, value) = line.split_once(':')?;
        let length = value.trim().parse::<usize>().ok();
        length.filter(|_| name.eq_ignore_ascii_case("content-length"))
    };
    let length = head_length.saturating_add(head.lines().find_map(stated_length).unwrap_or(0));
    let body = inbox.get(head_length..length)?;
    let mut parts: Vec<_> = head.split(' ').take(2).map(str::as_bytes).collect();
    parts.extend(Some(body).filter(|body| !body.is_empty()));
    let request = parts.join(&b' ');
    inbox.drain(..length);
    Some(request)
}

/// `written` is a status and a body, or nothing for silence.
fn http_reply(written: &[u8]) -> Bytes {
    let Some((status, body)) = written.split_at_checked(3) else {
        return Bytes::new();
    };
    let (status, body) = (
        status.escape_ascii(),
        body.strip_prefix(b" ").unwrap_or(body),
    );
    let head = format!(
        "HTTP/1.1 {status} \r\nContent-Length: {}\r\n\r\n",
        body.len()
    );
    [head.as_bytes(), body].concat()
}
