//! A child process that speaks JSON-RPC, one message to a line, and how often it is restarted.

mod supervisor;

use std::collections::HashMap;
use std::io;
use std::process::Stdio;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fabric_schemas::json;
use futures::StreamExt;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::process::{self, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::codec::{AnyDelimiterCodec, FramedRead};
use tokio_util::sync::CancellationToken;

pub use self::supervisor::Supervisor;
use crate::wire::Fault;
use crate::{Credentials, Site, Tap};

const MAX_LINE_BYTES: usize = 48 * 1024 * 1024;
const MAX_LOG_LINE_BYTES: usize = 64 * 1024;
const MAX_QUEUED: usize = 64;
/// How long the rest of a process's log may take to arrive, once it has ended.
const LOG_ENDS_WITHIN: Duration = Duration::from_millis(250);
const ENDED: &str = "ended";

/// Dropping it kills the process, and all that it started.
pub struct Child {
    requests: mpsc::Sender<String>,
    shared: Arc<Shared>,
}

struct Shared {
    group: Option<Pid>,
    calls: Mutex<Calls>,
    ended: CancellationToken,
    why: OnceLock<String>,
    /// The last line of its log. Python's names the exception that ended it.
    last_words: Mutex<String>,
    log_ended: CancellationToken,
}

#[derive(Default)]
struct Calls {
    last_id: u64,
    open: HashMap<u64, oneshot::Sender<Answer>>,
}

pub type Answer = Result<Value, Refusal>;

/// A JSON-RPC error.
#[derive(Debug, Deserialize)]
pub struct Refusal {
    pub code: i64,
    pub message: String,
    #[serde(default)]
    pub data: Value,
}

#[derive(Deserialize)]
pub struct Response {
    id: Option<u64>,
    #[serde(default)]
    result: Value,
    error: Option<Refusal>,
}

impl Response {
    pub fn answer(self) -> Answer {
        self.error.map_or(Ok(self.result), Err)
    }
}

pub fn request(id: u64, method: &str, params: Value) -> Value {
    json!({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
}

pub fn connect_pipes(command: &mut Command) {
    command.stdin(Stdio::piped());
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    // In a group of its own it outlasts a Ctrl-C, and can still be told to stop.
    command.process_group(0);
}

impl Child {
    /// `name` marks what it logs.
    pub fn spawn(mut command: Command, name: String, site: &Site) -> io::Result<Self> {
        connect_pipes(&mut command);
        Self::attend(command.spawn()?, None, name, site)
    }

    /// Takes a process whose command went through [`connect_pipes`]. `scratch` goes when it ends.
    pub fn attend(
        mut process: process::Child,
        scratch: Option<TempDir>,
        name: String,
        site: &Site,
    ) -> io::Result<Self> {
        let (tap, credentials) = (site.tap.clone(), site.credentials.clone());
        let pipes = process
            .stdin
            .take()
            .zip(process.stdout.take())
            .zip(process.stderr.take());
        let ((stdin, stdout), stderr) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;
        let (requests, queued) = mpsc::channel(MAX_QUEUED);
        let shared = Arc::new(Shared {
            group: process.id().map(|id| Pid::from_raw(id.cast_signed())),
            calls: Mutex::default(),
            ended: CancellationToken::new(),
            why: OnceLock::new(),
            last_words: Mutex::default(),
            log_ended: CancellationToken::new(),
        });
        tokio::spawn(log(stderr, name, credentials.clone(), shared.clone()));
        let own = shared.clone();
        tokio::spawn(async move {
            let why = tokio::select! {
                why = own.listen(stdout, &tap, &credentials) => why,
                why = feed(stdin, queued, &tap) => why,
                () = own.ended.cancelled() => String::new(),
            };
            own.end(why);
            // The process is reaped only after the kill. Until then its id cannot be reused, so the
            // kill cannot hit another process.
            drop(process.wait().await);
            tokio::task::spawn_blocking(move || drop(scratch));
        });
        Ok(Self { requests, shared })
    }

    pub async fn call(
        &self,
        method: &str,
        params: Value,
        time_limit: Duration,
    ) -> Result<Answer, Fault> {
        let (tell, answer) = oneshot::channel();
        {
            let mut calls = self.shared.calls.lock();
            calls.open.retain(|_, caller| !caller.is_closed());
            calls.last_id += 1;
            let line = format!("{}\n", request(calls.last_id, method, params));
            if self.has_ended() || self.requests.try_send(line).is_err() {
                return Err(Fault::Unsent(self.why()));
            }
            let id = calls.last_id;
            calls.open.insert(id, tell);
        }
        match timeout(time_limit, answer).await {
            Ok(Ok(answer)) => Ok(answer),
            Ok(Err(_)) => {
                let _or_late = timeout(LOG_ENDS_WITHIN, self.shared.log_ended.cancelled()).await;
                Err(Fault::Unanswered(self.why()))
            }
            Err(_) => Err(Fault::silence(method, time_limit.as_millis() as u32)),
        }
    }

    pub fn has_ended(&self) -> bool {
        self.shared.ended.is_cancelled()
    }

    /// Kills the process. `why` completes the sentence "its process …".
    pub fn end(&self, why: &str) {
        self.shared.end(why.to_owned());
    }

    fn why(&self) -> String {
        let why = self
            .shared
            .why
            .get()
            .map_or("takes no more requests", String::as_str);
        match self.shared.last_words.lock().as_str() {
            words if why == ENDED && !words.is_empty() => {
                format!("is out of reach: its process ended, and had last logged {words:?}")
            }
            _ => format!("is out of reach: its process {why}"),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.end("is no longer wanted");
    }
}

impl Shared {
    fn end(&self, why: String) {
        let mut calls = self.calls.lock();
        if self.why.set(why).is_ok() {
            let _already_gone = self.group.map(|group| killpg(group, Signal::SIGKILL));
            self.ended.cancel();
            calls.open.clear();
        }
    }

    async fn listen(&self, stdout: ChildStdout, tap: &Tap, credentials: &Credentials) -> String {
        let mut lines = FramedRead::new(stdout, by_line(MAX_LINE_BYTES));
        while let Some(line) = lines.next().await {
            let Ok(line) = line else {
                return "wrote a line of over 48 MiB".into();
            };
            tap.received(&line);
            if line.trim_ascii().is_empty() {
                continue;
            }
            let Ok(response) = serde_json::from_slice::<Response>(&line) else {
                let line = credentials.quote(&String::from_utf8_lossy(&line));
                return format!("wrote {line} on stdout, which is not JSON-RPC; log on stderr");
            };
            if let Some(caller) = response
                .id
                .and_then(|id| self.calls.lock().open.remove(&id))
            {
                let _gave_up = caller.send(response.answer());
            }
        }
        ENDED.into()
    }
}

fn by_line(max_bytes: usize) -> AnyDelimiterCodec {
    AnyDelimiterCodec::new_with_max_length(b"\n".into(), Vec::new(), max_bytes)
}

async fn feed(mut stdin: ChildStdin, mut queued: mpsc::Receiver<String>, tap: &Tap) -> String {
    while let Some(line) = queued.recv().await {
        tap.sent(line.trim_end());
        if stdin.write_all(line.as_bytes()).await.is_err() {
            break;
        }
    }
    ENDED.into()
}

async fn log(stderr: ChildStderr, name: String, credentials: Credentials, shared: Arc<Shared>) {
    let _when_it_ends = shared.log_ended.clone().drop_guard();
    let mut lines = FramedRead::new(stderr, by_line(MAX_LOG_LINE_BYTES));
    while let Some(Ok(line)) = lines.next().await {
        let line = credentials.redact(&String::from_utf8_lossy(&line));
        let line = json::abridge(line.trim_end(), 500);
        tracing::info!(process = name, line);
        if !line.is_empty() {
            *shared.last_words.lock() = line;
        }
    }
    // After an overlong line, the rest of the log is discarded, so that the child never blocks on a
    // full pipe.
    drop(tokio::io::copy(lines.get_mut(), &mut tokio::io::sink()).await);
}
