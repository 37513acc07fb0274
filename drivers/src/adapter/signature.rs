//! An Ed25519 signature over an adapter's manifest and its code, kept beside the manifest.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use ed25519_dalek::pkcs8::spki::der::pem::LineEnding;
use ed25519_dalek::pkcs8::{DecodePrivateKey, EncodePrivateKey};
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use fabric_schemas::ids::random_bytes;
use fabric_schemas::source::Source;
use fabric_schemas::{Digest, json};
use serde::{Deserialize, Serialize};

use super::Settings;
use crate::profile::Origin;

const KEY_PREFIX: &str = "ed25519:";
const MAX_FILE_BYTES: u64 = 256 * 1024 * 1024;
const SIGN_AGAIN: &str = "if that is meant, run `labfabric adapter sign` on it again";

/// What is signed, in canonical form.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Claim {
    /// The format's version. Its name keeps the signature from meaning anything elsewhere.
    labfabric_adapter: u32,
    manifest: Digest,
    files: BTreeMap<String, Digest>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Signed {
    claim: Claim,
    signed_by: String,
    signature: String,
}

/// A new private key, as PKCS #8 in PEM.
pub fn generate_key() -> Result<String, String> {
    let pem = SigningKey::from_bytes(&random_bytes()).to_pkcs8_pem(LineEnding::LF);
    pem.map(|pem| pem.to_string())
        .map_err(|error| error.to_string())
}

pub(crate) fn path_of(origin: &Origin) -> Result<PathBuf, String> {
    Ok(origin.file()?.with_added_extension("sig"))
}

fn digest(path: &Path) -> std::io::Result<Digest> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(MAX_FILE_BYTES + 1)
        .read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(std::io::Error::other(
            "it is larger than the limit of 256 MiB",
        ));
    }
    Ok(Digest::of_bytes(&bytes))
}

fn claim(origin: &Origin, settings: &Settings) -> Result<Claim, String> {
    let folder = origin.folder()?;
    let files = settings
        .files
        .iter()
        .map(|name| match digest(&folder.join(name)) {
            Ok(digest) => Ok((name.clone(), digest)),
            Err(error) => Err(format!(
                "the adapter's file {name:?} cannot be read: {error}"
            )),
        });
    Ok(Claim {
        labfabric_adapter: 1,
        manifest: Digest::of_bytes(origin.text.as_bytes()),
        files: files.collect::<Result<_, _>>()?,
    })
}

/// Writes the signature, and returns the public key as a bench's file names it.
pub(crate) fn sign(origin: &Origin, settings: &Settings, key_pem: &str) -> Result<String, String> {
    let key = SigningKey::from_pkcs8_pem(key_pem.trim());
    let key = key.map_err(|_| "the key is not an Ed25519 private key in PEM")?;
    let claim = claim(origin, settings)?;
    let signed = Signed {
        signature: URL_SAFE_NO_PAD.encode(key.sign(json::canonical(&claim).as_bytes()).to_bytes()),
        signed_by: format!(
            "{KEY_PREFIX}{}",
            URL_SAFE_NO_PAD.encode(key.verifying_key())
        ),
        claim,
    };
    let written = fs::write(path_of(origin)?, format!("{:#}\n", json::to_value(&signed)));
    written.map_err(|error| format!("the signature cannot be written: {error}"))?;
    Ok(signed.signed_by)
}

pub(crate) fn verify(origin: &Origin, settings: &Settings, signed_by: &str) -> Result<(), String> {
    let key = signed_by
        .strip_prefix(KEY_PREFIX)
        .and_then(|text| VerifyingKey::try_from(&*URL_SAFE_NO_PAD.decode(text).ok()?).ok());
    let key = key.ok_or("`signed_by` is no public key; `labfabric adapter sign` prints one")?;
    let path = path_of(origin)?;
    let signed: Signed = (Source::read(&path, File::open(&path)).and_then(|it| it.parse_json()))
        .map_err(|why| {
            format!(
                "the adapter's signature: {}; run `labfabric adapter sign`",
                why.message
            )
        })?;
    let signature = URL_SAFE_NO_PAD.decode(&signed.signature).ok();
    let signature = signature.and_then(|bytes| Signature::from_slice(&bytes).ok());
    let message = json::canonical(&signed.claim);
    if signature.is_none_or(|it| key.verify_strict(message.as_bytes(), &it).is_err()) {
        return Err("the adapter was not signed by the key in `signed_by`".into());
    }
    let present = claim(origin, settings)?;
    if present == signed.claim {
        return Ok(());
    }
    let mut files = present.files.iter();
    let changed = files.find(|(name, digest)| signed.claim.files.get(*name) != Some(digest));
    let what = changed.map_or("manifest".into(), |(name, _)| format!("file {name:?}"));
    Err(format!(
        "the adapter's {what} has changed since it was signed; {SIGN_AGAIN}"
    ))
}
