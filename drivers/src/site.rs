//! What a bench adds to a profile: where the instrument is, and how to get in.

use std::path::PathBuf;
use std::sync::Arc;

use fabric_schemas::json::abridge;
use tokio::sync::watch;

use crate::{Address, Credentials, Software};

#[derive(Clone, Default)]
pub struct Site {
    pub address: Option<Address>,
    pub credentials: Credentials,
    /// Where an OPC UA client keeps its own certificate, and those of the servers that it trusts.
    pub pki_dir: PathBuf,
    /// Where a large block waits until its command has ended. With none, it waits in memory.
    pub spool_dir: Option<PathBuf>,
    /// Names the device to a broker: the same after a restart, and no other's. A probe has none.
    pub client_name: Option<String>,
    pub adapter_trust: AdapterTrust,
    /// Its adapter runs with all of this process's rights.
    pub is_unconfined: bool,
    pub secrets: Secrets,
    /// Where its adapter's libraries are reported.
    pub software: watch::Sender<Option<Software>>,
    pub tap: Tap,
}

/// What a bench keeps from an adapter, whatever its manifest asks for.
#[derive(Clone, Default)]
pub struct Secrets {
    pub paths: Vec<PathBuf>,
    pub variables: Vec<String>,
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
pub enum AdapterTrust {
    #[default]
    Nobody,
    /// The holder of this public key, by a signature.
    Signer(String),
    /// The person at the shell, who asked to run it.
    Caller,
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

    /// The same tap, from which these credentials are kept.
    pub(crate) fn hiding(self, credentials: Credentials) -> Self {
        let Some(listener) = self.0 else {
            return Self::default();
        };
        Self::new(move |direction, bytes| {
            let text = String::from_utf8_lossy(bytes);
            match credentials.redact(&text) {
                same if same == text => listener(direction, bytes),
                redacted => listener(direction, redacted.as_bytes()),
            }
        })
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
        let stream = Some(self.shared_stream()?).filter(|it| it.station().is_none());
        stream.ok_or("only an instrument of `[text]` has `?address=` or `?gpib=`; remove it".into())
    }

    /// The same, where it may name one of several instruments on the stream.
    pub(crate) fn shared_stream(&self) -> Result<Address, String> {
        self.credentials.expect_none()?;
        let stream =
            (self.address.clone()).filter(|it| !matches!(it, Address::Url(_) | Address::Other(_)));
        stream.ok_or_else(|| self.misplaced("tcp://HOST:PORT or serial:///dev/PORT"))
    }

    /// The address, for a protocol that has these schemes.
    pub(crate) fn url(&self, schemes: &[&str]) -> Result<reqwest::Url, String> {
        match &self.address {
            Some(Address::Url(url)) if schemes.contains(&url.scheme()) => Ok(url.clone()),
            _ => Err(self.misplaced(&format!("{}://HOST:PORT", schemes.join("://HOST:PORT or ")))),
        }
    }

    fn misplaced(&self, form: &str) -> String {
        let Some(address) = &self.address else {
            return format!("where is the instrument? Its protocol needs an address like {form}");
        };
        let address = abridge(&address.to_string(), 120);
        format!("its protocol cannot use {address:?}, and needs an address like {form}")
    }
}
