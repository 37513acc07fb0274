//! An Ed25519 signature over an adapter's manifest and its code, kept beside the manifest.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ed25519_dalek::{Signature, Signer as _, SigningKey};
use fabric_evidence::signer::Signer;
use fabric_schemas::{Digest, json};
use fabric_source::Source;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::Settings;
use crate::origin::Origin;

const VERSION: u32 = 1;
const MAX_FILE_BYTES: u64 = 256 * 1024 * 1024;
const SIGN_AGAIN: &str = "if that is meant, run `labfabric adapter sign` on it again, and reload; \
                          or repeat the `labfabric add` or `up --attach` that brought it";

/// The digests of an adapter's code, by the names in its manifest.
pub type Files = BTreeMap<String, Digest>;

/// What is signed, in canonical form.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Claim {
    /// The format's version. Its name keeps the signature from meaning anything elsewhere.
    labfabric_adapter: u32,
    manifest: Digest,
    files: Files,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Signed {
    claim: Claim,
    signed_by: String,
    signature: String,
}

pub(crate) fn path_of(origin: &Origin) -> Result<PathBuf, String> {
    Ok(origin.file()?.with_added_extension("sig"))
}

struct Hashing(Sha256);

impl Write for Hashing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

fn digest(path: &Path) -> io::Result<Digest> {
    let mut hashing = Hashing(Sha256::new());
    let mut file = File::open(path)?.take(MAX_FILE_BYTES + 1);
    if io::copy(&mut file, &mut hashing)? > MAX_FILE_BYTES {
        return Err(io::Error::other("it is larger than the limit of 256 MiB"));
    }
    Ok(Digest(hashing.0.finalize().into()))
}

fn digest_of(origin: &Origin, name: &str) -> Result<Digest, String> {
    digest(&origin.folder()?.join(name))
        .map_err(|error| format!("the adapter's file {name:?} cannot be read: {error}"))
}

fn claim(origin: &Origin, settings: &Settings) -> Result<Claim, String> {
    let files = (settings.files.iter()).map(|name| Ok((name.clone(), digest_of(origin, name)?)));
    Ok(Claim {
        labfabric_adapter: VERSION,
        manifest: Digest::of_bytes(origin.text.as_bytes()),
        files: files.collect::<Result<_, String>>()?,
    })
}

/// Writes the signature, and returns the public key as a bench's file names it.
pub(crate) fn sign(
    origin: &Origin,
    settings: &Settings,
    key: &SigningKey,
) -> Result<String, String> {
    let claim = claim(origin, settings)?;
    let signed = Signed {
        signature: URL_SAFE_NO_PAD.encode(key.sign(json::canonical(&claim).as_bytes()).to_bytes()),
        signed_by: Signer(key.verifying_key()).to_string(),
        claim,
    };
    let written = fs::write(path_of(origin)?, format!("{:#}\n", json::to_value(&signed)));
    written.map_err(|error| format!("the signature cannot be written: {error}"))?;
    Ok(signed.signed_by)
}

fn read(origin: &Origin) -> Result<Signed, String> {
    let path = path_of(origin)?;
    let signed = Source::read(&path, File::open(&path)).and_then(|it| it.parse_json());
    signed.map_err(|why| {
        let why = why.message;
        format!("the adapter's signature: {why}; run `labfabric adapter sign`")
    })
}

/// The digests that the signature names. Nothing is verified.
pub(crate) fn claimed_files(origin: &Origin) -> Option<Files> {
    read(origin).ok().map(|signed| signed.claim.files)
}

/// The key that the signature names. Nothing is verified.
pub(crate) fn claimed_signer(origin: &Origin) -> Result<String, String> {
    read(origin).map(|signed| signed.signed_by)
}

fn changed(what: &str) -> String {
    format!("the adapter's {what} has changed since it was signed; {SIGN_AGAIN}")
}

/// Checks that the files still have the digests that [`verify`] found. It blocks.
pub(crate) fn check_files(origin: &Origin, files: &Files) -> Result<(), String> {
    for (name, signed) in files {
        if digest_of(origin, name)? != *signed {
            return Err(changed(&format!("file {name:?}")));
        }
    }
    Ok(())
}

pub(crate) fn verify(
    origin: &Origin,
    settings: &Settings,
    signed_by: &str,
) -> Result<Files, String> {
    let Signer(key) = (signed_by.parse())
        .map_err(|_| "`signed_by` is no public key; `labfabric adapter sign` prints one")?;
    let signed = read(origin)?;
    let signature = URL_SAFE_NO_PAD.decode(&signed.signature).ok();
    let signature = signature.and_then(|bytes| Signature::from_slice(&bytes).ok());
    let message = json::canonical(&signed.claim);
    if signature.is_none_or(|it| key.verify_strict(message.as_bytes(), &it).is_err()) {
        return Err("the adapter was not signed by the key in `signed_by`".into());
    }
    let claim = signed.claim;
    let is_same = claim.labfabric_adapter == VERSION
        && claim.manifest == Digest::of_bytes(origin.text.as_bytes())
        && (settings.files.iter()).all(|name| claim.files.contains_key(name));
    if !is_same {
        return Err(changed("manifest"));
    }
    check_files(origin, &claim.files).map(|()| claim.files)
}
