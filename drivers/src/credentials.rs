//! How a bench gets in to an instrument, and keeping that out of the record and the log.

use std::collections::VecDeque;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use fabric_schemas::Digest;
use fabric_source::Source;
use parking_lot::Mutex;
use serde_json::Value;

use crate::wire::quote;

const MAX_SPELLINGS: usize = 64;
/// A shorter secret could be part of a real reading by chance.
const MIN_HIDDEN_IN_VALUES: usize = 8;

/// Where an instrument's credentials are kept. The secret is read for each new connection, so a
/// change needs no reload.
#[derive(Clone, Default)]
pub struct Credentials {
    pub user: Option<String>,
    pub secret_file: Option<PathBuf>,
    pub secret_env: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub used: RecentSecrets,
}

/// The spellings of the latest secrets, shared by all clones. A process or a connection may
/// still repeat one that has been replaced.
#[derive(Clone, Default)]
pub struct RecentSecrets(Arc<Mutex<VecDeque<String>>>);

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
        let mut used = self.used.0.lock();
        for spelling in spellings(self.user.as_deref(), secret) {
            used.retain(|known| *known != spelling);
            used.push_front(spelling);
        }
        used.truncate(MAX_SPELLINGS);
        Ok(Some(secret.to_owned()))
    }

    /// Hides the secret in text from the instrument. Call it before shortening or escaping the
    /// text, after which the secret would no longer be found.
    pub(crate) fn redact(&self, said: &str) -> String {
        self.hide(said, 0)
    }

    /// Hides the secret in a value that was read, and goes into the record.
    pub(crate) fn redact_value(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.hide(&text, MIN_HIDDEN_IN_VALUES).into(),
            other => other,
        }
    }

    fn hide(&self, said: &str, least_length: usize) -> String {
        let mut used = self.used.0.lock().clone();
        used.retain(|spelling| spelling.len() >= least_length);
        used.make_contiguous().sort_by_key(String::len);
        let longest_first = used.iter().rev();
        longest_first.fold(said.to_owned(), |text, it| text.replace(it, "[secret]"))
    }

    pub(crate) fn quote(&self, said: &str) -> String {
        quote(&self.redact(said))
    }

    /// None if there is no `ca_file` that can be read.
    pub fn ca_digest(&self) -> Option<Digest> {
        Some(Digest::of_bytes(self.ca_pem().ok()??.as_bytes()))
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
        let has_secret = self.secret_file.is_some() || self.secret_env.is_some();
        (!has_secret && self.user.is_none() && self.ca_file.is_none())
            .then_some(())
            .ok_or(message.into())
    }
}

fn read(path: &PathBuf) -> Result<String, String> {
    let source = Source::read(path, File::open(path));
    source.map(|it| it.text).map_err(|mistake| mistake.message)
}

/// The secret as it is, inside a JSON string with and without ASCII escapes, and for HTTP Basic.
fn spellings(user: Option<&str>, secret: &str) -> Vec<String> {
    let quoted = Value::from(secret).to_string();
    let in_json = &quoted[1..quoted.len() - 1];
    let in_ascii = in_json.encode_utf16().map(|unit| match u8::try_from(unit) {
        Ok(byte) if byte.is_ascii() => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    });
    let mut all = vec![secret.to_owned(), in_json.to_owned(), in_ascii.collect()];
    all.extend(user.map(|user| STANDARD_NO_PAD.encode(format!("{user}:{secret}"))));
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_every_secret_that_was_used_is_hidden() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let credentials = Credentials {
            user: Some("lab".into()),
            secret_file: Some(file.path().into()),
            ..Credentials::default()
        };
        for secret in ["hunter2", "hunter2\"\u{e9}"] {
            std::fs::write(&file, secret).unwrap();
            credentials.clone().secret().unwrap();
        }
        for spelling in [
            "hunter2",
            "bGFiOmh1bnRlcjI",
            "hunter2\"\u{e9}",
            "hunter2\\\"\\u00e9",
        ] {
            assert_eq!(credentials.redact(&format!("<{spelling}>")), "<[secret]>");
        }
        let value = |text: &str| credentials.redact_value(text.into());
        assert_eq!(value("<hunter2\"\u{e9}>"), "<[secret]>");
        assert_eq!(value("hunter2"), "hunter2");
        let cut_in_the_secret = format!("{}hunter2", ".".repeat(115));
        assert!(!credentials.quote(&cut_in_the_secret).contains("hunt"));
    }
}
