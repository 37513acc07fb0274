//! `labfabric run`: hands a code file to the Python SDK's runner, which writes its ledger.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::failure::Outcome;
use super::{Connection, Failure};

const RUNNER: &str = "labfabric.run";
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
    /// The interpreter, which must have the `labfabric` package
    #[arg(
        long,
        value_name = "PROGRAM",
        env = "LABFABRIC_PYTHON",
        default_value = "python3"
    )]
    python: PathBuf,
    #[command(flatten)]
    pub connection: Connection,
}

impl Run {
    /// Becomes the interpreter, so that signals and the exit code are the script's.
    pub fn run(&self) -> Outcome {
        self.check_interpreter()?;
        let mut runner = Command::new(&self.python);
        runner
            .args([SAFE_PATH, "-m", RUNNER])
            .args(self.connection.json.then_some("--json"))
            .arg("--")
            .args(&self.words);
        self.connection.hand_to(&mut runner)?;
        Err(self.unusable(runner.exec()))
    }

    fn check_interpreter(&self) -> Result<(), Failure> {
        let probe = Command::new(&self.python)
            .args([SAFE_PATH, "-c", &format!("import {RUNNER}")])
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
