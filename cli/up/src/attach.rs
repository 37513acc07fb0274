//! An instrument on its way into a bench's file, from `up --attach` or `add`.

use std::fs::{self, File};
use std::io::Write;
use std::path::{self, Path};
use std::str::FromStr;

use anyhow::{Context, anyhow, ensure};
use ed25519_dalek::SigningKey;
use ed25519_dalek::pkcs8::spki::der::pem::LineEnding;
use ed25519_dalek::pkcs8::{DecodePrivateKey, EncodePrivateKey};
use fabric_config::Source;
use fabric_drivers::{Address, Profile};
use fabric_evidence::signer::Signer;
use fabric_schemas::Name;
use fabric_schemas::ids::random_bytes;
use fabric_schemas::manifest::Mode;
use tempfile::NamedTempFile;

#[derive(Clone)]
pub struct Attachment {
    /// The first, if absent.
    pub bench: Option<Name>,
    /// If absent, it is named after its profile.
    pub name: Option<Name>,
    /// A bundled profile's name, or an absolute path.
    pub source: String,
    pub profile: Profile,
    pub address: Option<Address>,
    pub mode: Mode,
    /// Whether a new device gets `armed = true`.
    pub arms: bool,
    /// Any other keys of its `[[device]]`.
    pub more: toml::Table,
}

impl Attachment {
    /// `profile` is a bundled profile's name, or a file.
    pub fn new(profile: &str, address: Option<Address>) -> anyhow::Result<Self> {
        let loaded = Profile::load(profile, Path::new(""))?;
        let source = match Profile::BUNDLED.contains(&profile) {
            true => profile.to_owned(),
            false => path::absolute(profile)?.display().to_string(),
        };
        Ok(Self {
            bench: None,
            name: None,
            source,
            mode: loaded.physical_mode(),
            arms: true,
            profile: loaded,
            address,
            more: toml::Table::new(),
        })
    }

    pub fn is_adapter(&self) -> bool {
        self.profile.permissions().is_some()
    }

    /// Gives an adapter its `signed_by`. If it has no signature that holds, it is signed with the
    /// key in `key_file`, which is made if need be.
    pub fn sign(&mut self, key_file: &Path) -> anyhow::Result<()> {
        if !self.is_adapter() || self.more.contains_key("signed_by") {
            return Ok(());
        }
        let signer = match self.profile.signer() {
            Some(signer) => signer,
            None => {
                let key = read_or_create_key(key_file)?;
                let ours = Signer(key.verifying_key()).to_string();
                let (source, former) = (&self.source, self.profile.claimed_signer());
                ensure!(
                    former.and_then(Result::ok).is_none_or(|it| it == ours),
                    "{source} has changed since another key signed it. If that is meant, run \
                     `labfabric adapter sign` with that key, or delete {source}.sig"
                );
                (self.profile.sign(&key)).map_err(|why| anyhow!("{source}: {why}"))?
            }
        };
        self.more.insert("signed_by".into(), signer.into());
        Ok(())
    }
}

fn read_or_create_key(path: &Path) -> anyhow::Result<SigningKey> {
    let key = || -> anyhow::Result<_> {
        if !path.exists() {
            let pem = SigningKey::from_bytes(&random_bytes()).to_pkcs8_pem(LineEnding::LF);
            let folder = path.parent().unwrap_or(path);
            fs::create_dir_all(folder)?;
            // Only its owner can read a temporary file.
            let mut draft = NamedTempFile::new_in(folder)?;
            draft.write_all(pem.map_err(anyhow::Error::msg)?.as_bytes())?;
            draft.as_file().sync_all()?;
            draft.persist_noclobber(path)?;
        }
        let pem = Source::read(path, File::open(path))?.text;
        SigningKey::from_pkcs8_pem(pem.trim()).map_err(anyhow::Error::msg)
    };
    key().with_context(|| format!("cannot use {} as a key for adapters", path.display()))
}

/// `[BENCH/][NAME=]PROFILE[=ADDRESS]`
impl FromStr for Attachment {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let is_profile = |text: &str| Profile::BUNDLED.contains(&text) || Path::new(text).is_file();
        let (head, address) = split_address(text, is_profile);
        let (mut profile, mut bench, mut name) = (head, None, None);
        if let Some((first, rest)) = profile.split_once('/')
            && !is_profile(profile)
            && (first.strip_prefix('b')).is_some_and(|number| number.parse::<u16>().is_ok())
        {
            (bench, profile) = (Some(first.parse()?), rest);
        }
        if let Some((first, rest)) = profile.split_once('=').filter(|_| !is_profile(profile)) {
            (name, profile) = (Some(first.parse()?), rest);
        }
        let attachment = Self::new(profile, address.map(str::parse).transpose()?)?;
        if !attachment.is_adapter() {
            let address = attachment.address.clone();
            let address =
                address.context("write PROFILE=ADDRESS, such as julabo=tcp://127.0.0.1:9999")?;
            (attachment.profile.driver(address, attachment.mode))
                .map_err(|error| anyhow::Error::msg(error.message.clone()))?;
        }
        Ok(Self {
            bench,
            name,
            ..attachment
        })
    }
}

/// Both a path and an address may hold `=`, but an address has a `:` before its first.
fn split_address(text: &str, is_profile: impl Fn(&str) -> bool) -> (&str, Option<&str>) {
    let before_colon = ["://", "::"].iter().filter_map(|it| text.find(it)).min();
    match text[..before_colon.unwrap_or(text.len())].rsplit_once('=') {
        // What follows a profile is meant as its address, even if it is none.
        Some((head, rest)) if before_colon.is_some() || is_profile(head) && !is_profile(rest) => {
            (head, Some(&text[head.len() + 1..]))
        }
        _ => (text, None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bench_and_a_name_may_come_before_the_profile() {
        let address = "tcp://127.0.0.1:9?gpib=5";
        for (head, bench, name) in [
            ("julabo", None, None),
            ("left=julabo", None, Some("left")),
            ("b2/julabo", Some("b2"), None),
            ("b2/psu=julabo", Some("b2"), Some("psu")),
        ] {
            let parsed: Attachment = format!("{head}={address}").parse().unwrap();
            assert_eq!(parsed.bench.as_ref().map(Name::as_str), bench);
            assert_eq!(parsed.name.as_ref().map(Name::as_str), name);
            assert_eq!(parsed.source, "julabo");
            assert_eq!(parsed.address.unwrap().to_string(), address);
        }
    }
}
