//! The commands that the Python SDK carries out: `run`, whose runner writes a script's ledger, and
//! `wrap`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::failure::Outcome;
use super::{Connection, Failure};

const RUNNER: &str = "labfabric.run";
const WRAPPER: &str = "labfabric.wrap";
/// Keeps files of the working folder from standing in for the SDK or the standard library.
const SAFE_PATH: &str = "-P";
const HOW_TO_INSTALL: &str = "Install Python 3.11 or later and `pip install ./sdk/python`, \
                              or name an interpreter that has the SDK with --python.";

#[derive(clap::Args)]
#[command(override_usage = "labfabric run [OPTIONS] SCRIPT [ARGUMENT]...")]
pub struct Run {
    /// The script; all that follows it is the script's own
    #[arg(value_name = "SCRIPT", required = true, trailing_var_arg = true)]
    words: Vec<OsString>,
    #[command(flatten)]
    python: Python,
    #[command(flatten)]
    pub connection: Connection,
}

impl Run {
    /// Becomes the interpreter, so that signals and the exit code are the script's.
    pub fn run(&self) -> Outcome {
        let mut runner = self.python.command(RUNNER)?;
        runner
            .args(self.connection.json.then_some("--json"))
            .arg("--")
            .args(&self.words);
        self.connection.hand_to(&mut runner)?;
        Err(self.python.unusable(runner.exec()))
    }
}

#[derive(clap::Args)]
pub struct Wrap {
    #[arg(value_parser = ["pymeasure", "qcodes", "ophyd", "pylabrobot", "gymnasium", "mujoco"])]
    library: String,
    /// The driver, such as pymeasure.instruments.keithley:Keithley2400; or a Gymnasium
    /// environment's id, or a MuJoCo model's file
    #[arg(value_name = "MODULE:CLASS")]
    driver: String,
    /// Where NAME.toml and NAME_adapter.py go
    #[arg(long, value_name = "DIR", default_value = ".")]
    out: PathBuf,
    /// The profile's name [default: the class's, in lower case]
    #[arg(long)]
    name: Option<String>,
    /// The properties and methods that you need, with commas. `*` stands for any text
    #[arg(long, value_name = "NAMES")]
    only: Vec<String>,
    /// An argument of the driver's constructor
    #[arg(long = "arg", value_name = "KEY=VALUE")]
    arguments: Vec<String>,
    /// Let the driver connect to its instrument while it is inspected
    #[arg(long, value_name = "ADDRESS", num_args = 0..=1, default_missing_value = "")]
    connect: Option<String>,
    #[command(flatten)]
    python: Python,
}

impl Wrap {
    pub fn run(&self) -> Outcome {
        let mut out = OsString::from("--out=");
        out.push(&self.out);
        let mut wrapper = self.python.command(WRAPPER)?;
        wrapper
            .arg(out)
            .args(self.name.iter().map(|it| format!("--name={it}")))
            .args(self.only.iter().map(|it| format!("--only={it}")))
            .args(self.arguments.iter().map(|it| format!("--arg={it}")))
            .args(self.connect.iter().map(|it| format!("--connect={it}")))
            .args(["--", self.library.as_str(), self.driver.as_str()]);
        Err(self.python.unusable(wrapper.exec()))
    }
}

#[derive(clap::Args)]
struct Python {
    /// The interpreter, which must have the `labfabric` package
    #[arg(
        long,
        value_name = "PROGRAM",
        env = "LABFABRIC_PYTHON",
        default_value = "python3"
    )]
    python: PathBuf,
}

impl Python {
    /// The command that runs a module of the SDK.
    fn command(&self, module: &str) -> Result<Command, Failure> {
        self.check_interpreter(module)?;
        let mut command = Command::new(&self.python);
        command.args([SAFE_PATH, "-m", module]);
        Ok(command)
    }

    fn check_interpreter(&self, module: &str) -> Result<(), Failure> {
        let probe = Command::new(&self.python)
            .args([SAFE_PATH, "-c", &format!("import {module}")])
            .stdin(Stdio::null())
            .output()
            .map_err(|error| self.unusable(error))?;
        if probe.status.success() {
            return Ok(());
        }
        let said = String::from_utf8_lossy(&probe.stderr);
        Err(match said.lines().last() {
            _ if self.is_too_old() => self.unusable("it is older than Python 3.11"),
            Some(cause) => self.unusable(cause),
            None => self.unusable(probe.status),
        })
    }

    fn is_too_old(&self) -> bool {
        // `-I` also keeps the working folder out, and every Python 3 in use knows it.
        let probe = Command::new(&self.python)
            .args(["-I", "-c", "import sys; print(sys.version_info < (3, 11))"])
            .stdin(Stdio::null())
            .output();
        probe.is_ok_and(|probe| probe.stdout.trim_ascii() == b"True")
    }

    fn unusable(&self, cause: impl std::fmt::Display) -> Failure {
        let message = format!("{} cannot run the SDK: {cause}", self.python.display());
        Failure::usage(message, HOW_TO_INSTALL)
    }
}
