//! Passwords, tokens and secret URLs, which stay in files on the members' hosts.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use fabric_schemas::json;

use crate::Failure;

const MAX_BYTES: u64 = 4096;

/// An operator names both the file and the server that gets what it holds. The ending shows that
/// whoever runs the host meant the file for that, so no other file can be sent away.
pub fn read(path: &str) -> Result<String, Failure> {
    let refuse = |why: &str| Failure::from(format!("{}: {why}", json::abridge(path, 200)));
    let file = Path::new(path);
    if !file.is_absolute() || file.extension().is_none_or(|it| it != "secret") {
        // It may be the secret itself, given by mistake, so it is not repeated.
        return Err("the path of a secret's file must be absolute, and end in `.secret`".into());
    }
    let metadata = fs::metadata(file).map_err(|error| refuse(&error.to_string()))?;
    if !metadata.is_file() || metadata.len() > MAX_BYTES {
        return Err(refuse("it is not a file of 4 KiB or less"));
    }
    let mut text = String::new();
    File::open(file)
        .and_then(|it| it.take(MAX_BYTES).read_to_string(&mut text))
        .map_err(|error| refuse(&error.to_string()))?;
    let secret = text.trim_start_matches('\u{feff}').trim();
    match secret.is_empty() || secret.contains(char::is_control) {
        true => Err(refuse("it must hold one line")),
        false => Ok(secret.to_owned()),
    }
}
