//! The four trust levels. A record's own `trust` is only a claim; what is shown is what its
//! signatures prove.

use std::fmt;

use fabric_evidence::signer::Signer;
use fabric_schemas::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Record, list, text};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Trust {
    Unsigned,
    SelfSigned,
    RegistryVerified,
    ManufacturerSigned,
}

impl fmt::Display for Trust {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A key that a registry recognises.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Key {
    pub key_id: Signer,
    pub owner: String,
    /// How the registry established whose it is (REG-019).
    pub binding: String,
    /// The manufacturer that it speaks for, as in `mhsdevice:<vendor>:…`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vendor: Option<String>,
    /// A signature has no date that could be believed, so none by this key counts any more.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revoked_at: Option<Timestamp>,
}

#[derive(Default)]
pub struct Keyring {
    pub keys: Vec<Key>,
    /// Unless the registry has signed its list of keys, being on it proves nothing.
    pub is_signed: bool,
}

impl Keyring {
    pub fn judge(&self, record: &Record) -> Trust {
        let proven = record.signers().into_iter().flatten();
        proven
            .map(|signer| self.trust_of(signer, record))
            .max()
            .unwrap_or(Trust::Unsigned)
    }

    pub fn trust_of(&self, signer: Signer, record: &Record) -> Trust {
        let mut entries = self.keys.iter().filter(|key| key.key_id == signer);
        if entries.clone().any(|key| key.revoked_at.is_some()) {
            return Trust::Unsigned;
        }
        let Some(key) = entries.next().filter(|_| self.is_signed) else {
            return Trust::SelfSigned;
        };
        let devices = match record.kind() {
            "device" => std::slice::from_ref(&record.0["id"]),
            _ => list(&record.0["devices"]),
        };
        let is_theirs = |vendor: &String| {
            !devices.is_empty()
                && devices
                    .iter()
                    .all(|id| text(id).split(':').nth(1) == Some(vendor))
        };
        match key.vendor.as_ref().is_some_and(is_theirs) {
            true => Trust::ManufacturerSigned,
            false => Trust::RegistryVerified,
        }
    }
}
