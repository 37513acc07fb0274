//! Runs the binary, and leaves no process behind.

use std::fmt::Debug;
use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Condvar, LazyLock, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

use fabric_facade::client::Client;
use fabric_schemas::MhsError;
use fabric_schemas::ids::random_bytes;
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;
use tokio::runtime::Runtime;

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(180);
/// A facility is up to seven processes.
const FACILITIES_AT_ONCE: usize = 2;

static FACILITIES: Mutex<usize> = Mutex::new(0);
static FACILITY_ENDED: Condvar = Condvar::new();
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// The right to run one facility. A test takes at most one.
pub struct Turn(());

impl Turn {
    pub fn take() -> Self {
        let count = FACILITIES.lock().unwrap();
        *FACILITY_ENDED
            .wait_while(count, |count| *count >= FACILITIES_AT_ONCE)
            .unwrap() += 1;
        Self(())
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *FACILITIES.lock().unwrap() -= 1;
        FACILITY_ENDED.notify_one();
    }
}

/// The binary, with none of the settings of whoever runs the tests.
pub fn labfabric(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_labfabric"));
    command.args(arguments).env_clear().stdin(Stdio::null());
    command
}

/// The probe's first `Ok`.
#[track_caller]
pub fn eventually<T, E: Debug>(mut probe: impl FnMut() -> Result<T, E>) -> T {
    let began = Instant::now();
    loop {
        match probe() {
            Ok(value) => return value,
            Err(last) => assert!(began.elapsed() < PATIENCE, "gave up waiting: {last:?}"),
        }
        sleep(Duration::from_millis(25));
    }
}

/// One call through the Rust client.
pub fn rpc(client: &Client, method: &str, params: Value) -> Result<Value, MhsError> {
    RUNTIME.block_on(client.call(method, params))
}

/// The first of `count` free ports in a row, below those that `up --port 0` or the kernel picks.
pub fn free_ports(count: u16) -> u16 {
    eventually(|| {
        let first = 2000 + u16::from_le_bytes(random_bytes()) % 4000;
        let bind = |port| TcpListener::bind(("127.0.0.1", port)).map(drop);
        (first..first + count).try_for_each(bind).map(|()| first)
    })
}

/// What a process left behind.
#[derive(Debug)]
pub struct Finished {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// Its stdout, given that it exited 0.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub fn assert_failed(&self, code: i32, saying: &str) {
        assert!(
            self.code == Some(code) && self.stderr.contains(saying),
            "{self:#?}"
        );
    }
}

/// Runs a command to its end.
#[track_caller]
pub fn run(command: &mut Command) -> Finished {
    Running::start(command).finish()
}

/// A process that leads a group of its own. Dropping it kills the whole group.
pub struct Running {
    child: Child,
    output: TempDir,
    /// Once the group is known to be empty, its id may become another's.
    is_gone: bool,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let output = TempDir::new().unwrap();
        let file = |name| File::create(output.path().join(name)).unwrap();
        command.stdout(file("stdout")).stderr(file("stderr"));
        let child = command.process_group(0).spawn().unwrap();
        Self {
            child,
            output,
            is_gone: false,
        }
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id().cast_signed())
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    pub fn stdout(&self) -> String {
        fs::read_to_string(self.output.path().join("stdout")).unwrap()
    }

    pub fn stderr(&self) -> String {
        fs::read_to_string(self.output.path().join("stderr")).unwrap()
    }

    /// Waits until the probe gives `Ok`, and fails at once if the process ends first.
    #[track_caller]
    pub fn until<T, E: Debug>(&mut self, mut probe: impl FnMut(&Self) -> Result<T, E>) -> T {
        eventually(|| {
            let ended = self.child.try_wait().unwrap();
            let outcome = probe(self).map_err(|error| format!("{error:?}\n{}", self.stderr()));
            if let (Some(status), Err(error)) = (ended, &outcome) {
                panic!("the process ended ({status}) before: {error}");
            }
            outcome
        })
    }

    /// Waits for `text` on stdout, and returns all of stdout.
    #[track_caller]
    pub fn until_it_says(&mut self, text: &str) -> String {
        self.until(|running| {
            let said = running.stdout();
            if said.contains(text) {
                Ok(said)
            } else {
                Err(said)
            }
        })
    }

    /// Waits for its end, and checks that no process of its group outlives it.
    #[track_caller]
    pub fn finish(&mut self) -> Finished {
        let status = eventually(|| self.child.try_wait().unwrap().ok_or_else(|| self.stderr()));
        self.is_gone = killpg(self.pid(), None).is_err();
        assert!(self.is_gone, "it left a process behind: {}", self.stderr());
        Finished {
            code: status.code(),
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }

    /// Asks it to end, and waits.
    #[track_caller]
    pub fn terminate(&mut self) -> Finished {
        self.signal(Signal::SIGTERM);
        self.finish()
    }

    /// Kills the whole group, as a power cut would.
    pub fn cut_power(&mut self) {
        if !std::mem::replace(&mut self.is_gone, true) {
            let _ = killpg(self.pid(), Signal::SIGKILL);
            let _ = self.child.wait();
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.cut_power();
    }
}

/// `labfabric up` on `dir`, with free ports.
pub fn up(dir: &Path, options: &[&str]) -> Command {
    let mut command = labfabric(&["up", "--port", "0", "--dir"]);
    command.arg(dir).args(options);
    command
}

/// A facility that is up.
pub struct Lab {
    pub up: Running,
    /// `facility.json`.
    pub layout: Value,
    pub dir: PathBuf,
    /// For the test's own files.
    pub scratch: TempDir,
    _turn: Turn,
}

impl Lab {
    /// One member and one bench.
    pub const SMALL: &[&str] = &["--controls", "1", "--benches", "1"];

    /// Starts `labfabric up` with `options`, and waits until it is ready.
    pub fn start(options: &[&str]) -> Self {
        let (_turn, scratch) = (Turn::take(), TempDir::new().unwrap());
        let dir = scratch.path().join("lab");
        let (up, layout) = Self::open(&dir, options);
        Self {
            up,
            layout,
            dir,
            scratch,
            _turn,
        }
    }

    /// Starts `up` again on the same folder, once the last one has ended.
    pub fn reopen(&mut self, options: &[&str]) {
        (self.up, self.layout) = Self::open(&self.dir, options);
    }

    fn open(dir: &Path, options: &[&str]) -> (Running, Value) {
        let mut running = Running::start(up(dir, options).arg("--json"));
        running.until_it_says("\n");
        let layout = fs::read(dir.join("facility.json")).unwrap();
        (running, serde_json::from_slice(&layout).unwrap())
    }

    /// The entry of a member or a bench in `facility.json`.
    pub fn process(&self, name: &str) -> &Value {
        let lists = ["controls", "benches"].map(|list| self.layout[list].as_array().unwrap());
        lists
            .into_iter()
            .flatten()
            .find(|entry| entry["name"] == name)
            .unwrap()
    }

    pub fn url(&self, name: &str) -> &str {
        self.process(name)["url"].as_str().unwrap()
    }

    /// `role` is `operator`, `second-operator`, `agent` or `viewer`.
    pub fn token_file(&self, role: &str) -> &str {
        self.layout["token_files"][role].as_str().unwrap()
    }

    /// The binary, set to call the first member as `role`.
    pub fn command(&self, role: &str, arguments: &[&str]) -> Command {
        let mut command = labfabric(arguments);
        command
            .env("MHS_ENDPOINTS", self.url("c1"))
            .env("MHS_TOKEN_FILE", self.token_file(role));
        command
    }

    pub fn client(&self, role: &str, member: &str) -> Client {
        let token = fs::read_to_string(self.token_file(role)).unwrap();
        Client::new([self.url(member)], Some(token.trim()), None).unwrap()
    }

    fn pid(&self, name: &str) -> Pid {
        let pid = self.process(name)["pid"].as_i64().unwrap();
        Pid::from_raw(pid.try_into().unwrap())
    }

    /// Signals one of `up`'s children.
    pub fn signal(&self, name: &str, signal: Signal) {
        kill(self.pid(name), signal).unwrap();
    }

    /// Kills one of `up`'s children, and waits until `up` has reaped it.
    pub fn kill(&mut self, name: &str) {
        self.signal(name, Signal::SIGKILL);
        self.until_it_ends(name);
    }

    pub fn until_it_ends(&mut self, name: &str) {
        let pid = self.pid(name);
        self.up
            .until(|_| kill(pid, None).err().ok_or("it is still there"));
    }

    /// Starts a process by its `argv`, from another folder and with no environment.
    pub fn restart(&self, name: &str) -> Running {
        self.restart_with(name, &[])
    }

    pub fn restart_with(&self, name: &str, environment: &[(&str, &str)]) -> Running {
        let argv: Vec<String> = serde_json::from_value(self.process(name)["argv"].clone()).unwrap();
        let mut command = Command::new(&argv[0]);
        Running::start(
            command
                .args(&argv[1..])
                .env_clear()
                .envs(environment.iter().copied())
                .current_dir("/")
                .stdin(Stdio::null()),
        )
    }
}
