//! A scripted instrument on a socket or a pty.

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::Address;
use crate::rig::eventually;
use crate::simulated::pty;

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

pub struct Fake {
    pub address: Address,
    heard: Arc<Mutex<Vec<String>>>,
    unasked: mpsc::Sender<&'static str>,
    serving: AbortOnDropHandle<()>,
}

struct Player<S> {
    script: S,
    heard: Arc<Mutex<Vec<String>>>,
    unasked: mpsc::Receiver<&'static str>,
}

impl<S: Script> Player<S> {
    async fn play(
        &mut self,
        commands: impl AsyncRead + Unpin,
        mut replies: impl AsyncWrite + Unpin,
    ) {
        let mut commands = BufReader::new(commands).lines();
        loop {
            let reply = tokio::select! {
                Some(text) = self.unasked.recv() => text.to_owned(),
                command = commands.next_line() => {
                    let Ok(Some(command)) = command else { return };
                    self.heard.lock().push(command.clone());
                    (self.script)(&command)
                }
            };
            if replies.write_all(reply.as_bytes()).await.is_err() {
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
        let serving = serve(Player {
            heard: Arc::clone(&heard),
            script,
            unasked,
        });
        Self {
            serving: AbortOnDropHandle::new(tokio::spawn(serving)),
            unasked: sender,
            address,
            heard,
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
