//! Where the facility is, and who is calling.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use fabric_facade::client::{Client, DEFAULT_PORT};
use fabric_facade::sign_in::AS_AGENT;
use fabric_source::{Mistake, Source};

use super::Failure;
use super::remembered::Remembered;

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// An address of the facility; with several, calls fail over [default: that of `login`, or http://127.0.0.1:7400]
    #[arg(
        short = 'e',
        long = "endpoint",
        value_name = "URL",
        env = "MHS_ENDPOINTS",
        value_delimiter = ',',
        global = true
    )]
    endpoints: Vec<String>,
    /// A file that holds your token [default: the token in MHS_TOKEN, the file MHS_TOKEN_FILE, or that of `login`]
    #[arg(
        long,
        value_name = "FILE",
        alias = "operator-token-file",
        global = true
    )]
    token_file: Option<PathBuf>,
    /// Trust this CA for https:// addresses, in place of the system's
    #[arg(long, value_name = "FILE", env = "MHS_CA_FILE", global = true)]
    ca_file: Option<PathBuf>,
    /// Print JSON, for scripts
    #[arg(long, global = true)]
    pub json: bool,
}

impl Connection {
    pub fn client(&self) -> Result<Client, Failure> {
        self.client_of(&self.addresses())
    }

    pub(super) fn client_of(&self, addresses: &[String]) -> Result<Client, Failure> {
        self.connect(addresses, self.token(addresses)?)
    }

    /// For an agent host. With a person's sign-in it acts for them, and is never an operator.
    pub(super) fn client_for_agent(&self) -> Result<Client, Failure> {
        let addresses = self.addresses();
        let token = self.token(&addresses)?;
        let held = Remembered::load().ok().flatten();
        let is_given = self.token_file.is_some() || Self::has_token_variable();
        let token = match held.filter(|it| Some(&it.token) == token.as_ref()) {
            Some(held) if held.is_sign_in() => Some(held.token + AS_AGENT),
            // The agent would pass for that person, in its rights and in the record.
            Some(held) if held.principal.is_person() && !is_given => {
                let id = &held.principal.id;
                return Err(Failure::usage(
                    format!("`login` remembers the token of {id}, which is not lent to an agent"),
                    "Give the agent a token of its own with --token-file, or sign in with the identity provider.",
                ));
            }
            _ => token,
        };
        self.connect(&addresses, token)
    }

    /// The same facility, as the holder of another token.
    pub(super) fn client_as(&self, token_file: &Path) -> Result<Client, Failure> {
        self.connect(
            &self.addresses(),
            Some(read_text(token_file)?.trim().to_owned()),
        )
    }

    pub(super) fn connect(
        &self,
        addresses: &[String],
        token: Option<String>,
    ) -> Result<Client, Failure> {
        let held = match Remembered::load() {
            // Without it, nobody knows which facility is meant.
            Err(failure) if !self.has_addresses() => return Err(failure),
            held => held.ok().flatten().filter(|it| it.covers(addresses)),
        };
        let ca_pem = self.ca_pem(addresses, held.as_ref())?;
        Client::new(addresses, token.as_deref(), ca_pem.as_deref()).map_err(Failure::of_argument)
    }

    pub(super) fn ca_pem(
        &self,
        addresses: &[String],
        held: Option<&Remembered>,
    ) -> Result<Option<String>, Mistake> {
        // A CA file that is missing must not hold up a call, least of all a stop, that needs none.
        let needs_ca = addresses.iter().any(|url| !url.starts_with("http://"));
        let ca_file = self
            .ca_file
            .as_deref()
            .or(held.and_then(|it| it.ca_file.as_deref()));
        ca_file.filter(|_| needs_ca).map(read_text).transpose()
    }

    /// Puts these settings into the environment of a program that may change its folder.
    pub(super) fn hand_to(&self, program: &mut Command) -> Result<(), Failure> {
        program.env("MHS_ENDPOINTS", self.addresses().join(","));
        let mut token_file = env::var_os("MHS_TOKEN_FILE").map(PathBuf::from);
        if let Some(file) = &self.token_file {
            read_text(file)?;
            program.env_remove("MHS_TOKEN");
            token_file = Some(file.clone());
        }
        for (name, file) in [
            ("MHS_TOKEN_FILE", &token_file),
            ("MHS_CA_FILE", &self.ca_file),
        ] {
            if let Some(file) = file.as_ref().and_then(|file| path::absolute(file).ok()) {
                program.env(name, file);
            }
        }
        Ok(())
    }

    /// Whether an address was given or is remembered, rather than left at the default.
    pub(super) fn is_named(&self) -> bool {
        self.has_addresses() || Remembered::load().is_ok_and(|it| it.is_some())
    }

    fn has_addresses(&self) -> bool {
        self.endpoints.iter().any(|it| !it.trim().is_empty())
    }

    pub(super) fn addresses(&self) -> Vec<String> {
        let named: Vec<&str> = (self.endpoints.iter().map(|address| address.trim()))
            .filter(|address| !address.is_empty())
            .collect();
        if named.is_empty() {
            return match Remembered::load() {
                Ok(Some(held)) => held.endpoints,
                _ => vec![format!("http://127.0.0.1:{DEFAULT_PORT}")],
            };
        }
        // MHS_ENDPOINTS may also list `stdio:` commands, for other clients (CORE-121).
        let only_stdio = named.iter().all(|address| address.starts_with("stdio:"));
        (named.into_iter())
            .filter(|address| only_stdio || !address.starts_with("stdio:"))
            .map(str::to_owned)
            .collect()
    }

    pub(super) fn token_of_argument(&self) -> Result<Option<String>, Mistake> {
        let text = self.token_file.as_deref().map(read_text).transpose()?;
        Ok(text.map(|it| it.trim().to_owned()))
    }

    pub(super) fn has_token_variable() -> bool {
        set("MHS_TOKEN").or(set("MHS_TOKEN_FILE")).is_some()
    }

    pub(super) fn token(&self, addresses: &[String]) -> Result<Option<String>, Failure> {
        let text = match (&self.token_file, set("MHS_TOKEN"), set("MHS_TOKEN_FILE")) {
            (Some(file), ..) => read_text(file)?,
            (None, Some(token), _) => token.to_string_lossy().into_owned(),
            (None, None, Some(file)) => read_text(Path::new(&file))?,
            (None, None, None) => {
                let held = Remembered::load()?.filter(|it| it.covers(addresses));
                return Ok(held.map(|it| it.token));
            }
        };
        Ok(Some(text.trim().to_owned()))
    }
}

fn set(variable: &str) -> Option<OsString> {
    env::var_os(variable).filter(|value| !value.is_empty())
}

/// A small file that the user named.
pub(super) fn read_text(path: &Path) -> Result<String, Mistake> {
    Source::read(path, File::open(path)).map(|source| source.text)
}
