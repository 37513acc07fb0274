//! What a bench adds to a profile: where the instrument is, and how to get in.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use fabric_schemas::source::Source;

use crate::Address;

#[derive(Clone, Default)]
pub struct Site {
    pub address: Option<Address>,
    pub credentials: Credentials,
    /// Where an OPC UA client keeps its own certificate, and those of the servers that it trusts.
    pub pki_dir: PathBuf,
    pub vouching: Vouching,
    pub tap: Tap,
}

impl From<Address> for Site {
    fn from(address: Address) -> Self {
        Self {
            address: Some(address),
            ..Self::default()
        }
    }
}

/// On whose word an adapter's code may run.
#[derive(Clone, Default)]
pub enum Vouching {
    #[default]
    Nobody,
    /// The holder of this public key, by a signature.
    Signer(String),
    /// The person at the shell, who asked to run it.
    Caller,
}

/// Only where they are kept. They are read for each new connection, so a change needs no reload.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Credentials {
    pub user: Option<String>,
    pub secret_file: Option<PathBuf>,
    pub secret_env: Option<String>,
    pub ca_file: Option<PathBuf>,
}

impl Credentials {
    /// The password or token. An error names the key, and neither the secret nor its place.
    pub(crate) fn secret(&self) -> Result<Option<String>, String> {
        let (key, text) = match (&self.secret_file, &self.secret_env) {
            (Some(path), _) => ("secret_file", read(path)),
            (None, Some(name)) => (
                "secret_env",
                std::env::var(name).map_err(|e| match e {
                    std::env::VarError::NotPresent => "the variable is not set".to_owned(),
                    std::env::VarError::NotUnicode(_) => "the variable is not UTF-8".to_owned(),
                }),
            ),
            (None, None) => return Ok(None),
        };
        let text = text.map_err(|why| format!("`{key}`: {why}"))?;
        let secret = text.trim();
        if secret.is_empty() || secret.contains(char::is_control) {
            return Err(format!("`{key}` must hold the secret alone, on one line"));
        }
        Ok(Some(secret.to_owned()))
    }

    pub(crate) fn ca_pem(&self) -> Result<Option<String>, String> {
        let pem = self.ca_file.as_ref().map(read).transpose();
        pem.map_err(|why| format!("`ca_file`: {why}"))
    }

    /// For a protocol that logs in with a name and a password, or not at all.
    pub(crate) fn login(&self) -> Result<Option<(String, String)>, String> {
        match (self.user.clone(), self.secret()?) {
            (Some(user), Some(password)) => Ok(Some((user, password))),
            (None, None) => Ok(None),
            _ => Err("`credentials` needs both `user` and a secret here".into()),
        }
    }

    pub(crate) fn expect_none(&self) -> Result<(), String> {
        let message = "this protocol has no log-in; remove `credentials`";
        (*self == Self::default())
            .then_some(())
            .ok_or(message.into())
    }
}

fn read(path: &PathBuf) -> Result<String, String> {
    let source = Source::read(path, File::open(path));
    source.map(|it| it.text).map_err(|mistake| mistake.message)
}

/// Shows someone what passes on the line. Credentials never do.
#[derive(Clone, Default)]
pub struct Tap(Option<Arc<Listener>>);

type Listener = dyn Fn(Direction, &[u8]) + Send + Sync;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Sent,
    Received,
}

impl Tap {
    pub fn new(listener: impl Fn(Direction, &[u8]) + Send + Sync + 'static) -> Self {
        Self(Some(Arc::new(listener)))
    }

    pub(crate) fn sent(&self, bytes: impl AsRef<[u8]>) {
        self.0
            .iter()
            .for_each(|it| it(Direction::Sent, bytes.as_ref()));
    }

    pub(crate) fn received(&self, bytes: impl AsRef<[u8]>) {
        self.0
            .iter()
            .for_each(|it| it(Direction::Received, bytes.as_ref()));
    }
}

impl Site {
    /// The address, for a protocol that runs on a stream of bytes.
    pub(crate) fn stream(&self) -> Result<Address, String> {
        self.credentials.expect_none()?;
        let stream = (self.address.clone()).filter(|it| !matches!(it, Address::Url(_)));
        stream.ok_or_else(|| misplaced("tcp://HOST:PORT or serial:///dev/PORT"))
    }

    /// The address, for a protocol that has these schemes.
    pub(crate) fn url(&self, schemes: &[&str]) -> Result<reqwest::Url, String> {
        match &self.address {
            Some(Address::Url(url)) if schemes.contains(&url.scheme()) => Ok(url.clone()),
            _ => Err(misplaced(&format!(
                "{}://HOST:PORT",
                schemes.join("://HOST:PORT or ")
            ))),
        }
    }
}

fn misplaced(form: &str) -> String {
    format!("where is the instrument? Its protocol needs an address like {form}")
}
