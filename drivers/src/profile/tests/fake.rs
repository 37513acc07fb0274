//! A scripted instrument on a socket or a pty.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::Address;
use crate::rig::eventually;
use crate::simulated::pty;
use crate::wire::{from_latin1, latin1};

/// From a command to the bytes of its reply.
pub trait Script: FnMut(&str) -> String + Send + 'static {}
impl<F: FnMut(&str) -> String + Send + 'static> Script for F {}

/// The instrument of [`super::METER`], in good health.
pub fn healthy(command: &str) -> String {
    match command {
        "ID?" => "ACME 1\n",
        "LEVEL?" => "7.0\n",
        _ => "OK\n",
    }
    .into()
}

/// [`healthy`], but for these commands.
pub fn healthy_but(replies: &'static [(&str, &str)]) -> impl Script {
    |command: &str| match replies.iter().find(|(asked, _)| *asked == command) {
        Some((_, reply)) => (*reply).to_owned(),
        None => healthy(command),
    }
}

/// For a [`Fake::bytewise`]: it gives a reply as soon as the last byte of its request has come.
pub fn by_table(replies: &'static [(&str, &str)]) -> impl Script {
    let mut pending = String::new();
    move |byte: &str| {
        pending += byte;
        let found = replies
            .iter()
            .find(|(request, _)| pending.ends_with(request));
        found
            .inspect(|_| pending.clear())
            .map_or("", |(_, reply)| reply)
            .to_owned()
    }
}

pub struct Fake {
    pub address: Address,
    heard: Arc<Mutex<Vec<String>>>,
    is_bytewise: Arc<AtomicBool>,
    unasked: mpsc::Sender<&'static str>,
    serving: AbortOnDropHandle<()>,
}

struct Player<S> {
    script: S,
    heard: Arc<Mutex<Vec<String>>>,
    is_bytewise: Arc<AtomicBool>,
    unasked: mpsc::Receiver<&'static str>,
}

impl<S: Script> Player<S> {
    async fn play(
        &mut self,
        commands: impl AsyncRead + Unpin,
        mut replies: impl AsyncWrite + Unpin,
    ) {
        let (mut commands, mut line) = (BufReader::new(commands), Vec::new());
        loop {
            let reply = tokio::select! {
                Some(text) = self.unasked.recv() => text.to_owned(),
                byte = commands.read_u8() => {
                    let command = match byte {
                        Err(_) => return,
                        Ok(byte) if self.is_bytewise.load(Ordering::SeqCst) => latin1(&[byte]),
                        Ok(b'\n') => latin1(&std::mem::take(&mut line)).trim_end_matches('\r').into(),
                        Ok(byte) => {
                            line.push(byte);
                            continue;
                        }
                    };
                    self.heard.lock().push(command.clone());
                    (self.script)(&command)
                }
            };
            let reply = match self.is_bytewise.load(Ordering::SeqCst) {
                true => from_latin1(&reply).unwrap(),
                false => reply.into(),
            };
            if replies.write_all(&reply).await.is_err() {
                return;
            }
        }
    }
}

impl Fake {
    fn start<S, F>(address: Address, script: S, serve: impl FnOnce(Player<S>) -> F) -> Self
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let (heard, (sender, unasked)) = (Arc::default(), mpsc::channel(1));
        let is_bytewise = Arc::default();
        let serving = serve(Player {
            is_bytewise: Arc::clone(&is_bytewise),
            heard: Arc::clone(&heard),
            script,
            unasked,
        });
        Self {
            serving: AbortOnDropHandle::new(tokio::spawn(serving)),
            unasked: sender,
            address,
            heard,
            is_bytewise,
        }
    }

    /// Like a serial-to-network adapter, it is one instrument on whichever connection.
    pub async fn on_socket(script: impl Script) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = Address::Tcp(listener.local_addr().unwrap().to_string());
        Self::start(address, script, |mut player| async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                let (commands, replies) = stream.split();
                player.play(commands, replies).await;
            }
        })
    }

    pub fn on_pty(path: &Path, script: impl Script) -> Self {
        let (link, cable) = pty::open(path).unwrap();
        Self::start(link.address(), script, |mut player| async move {
            let (_link, mut cable) = (link, cable);
            player.play(&mut cable.commands, &mut cable.replies).await;
        })
    }

    /// From now on each byte is a command, and each character of a reply is one byte.
    pub fn bytewise(self) -> Self {
        self.is_bytewise.store(true, Ordering::SeqCst);
        self
    }

    pub fn heard(&self) -> Vec<String> {
        self.heard.lock().clone()
    }

    pub fn count(&self, command: &str) -> usize {
        self.heard().iter().filter(|each| *each == command).count()
    }

    pub async fn await_command(&self, command: &str) {
        eventually(async || self.count(command) > 0).await;
    }

    /// Returns once the text is on its way.
    pub async fn say(&self, text: &'static str) {
        self.unasked.send(text).await.unwrap();
        drop(self.unasked.reserve().await);
    }

    pub async fn unplug(self) {
        self.serving.abort();
        assert!(self.serving.await.unwrap_err().is_cancelled());
    }
}
