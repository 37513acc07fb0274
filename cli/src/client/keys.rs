//! `labfabric keygen`, and reading the key that it writes.

use std::path::{Path, PathBuf};

use ed25519_dalek::SigningKey;
use ed25519_dalek::pkcs8::spki::der::pem::LineEnding;
use ed25519_dalek::pkcs8::{DecodePrivateKey, EncodePrivateKey};
use fabric_evidence::signer::Signer;
use fabric_schemas::ids::random_bytes;
use fabric_source::Mistake;

use super::connection::read_text;
use super::failure::{Exit, Outcome};
use super::output;
use super::staged::Staged;

#[derive(clap::Args)]
pub struct Keygen {
    /// Where the secret key goes. If it is there already, only its public key is printed
    file: PathBuf,
}

impl Keygen {
    pub fn run(&self) -> Outcome {
        if !self.file.exists() {
            let pem = SigningKey::from_bytes(&random_bytes()).to_pkcs8_pem(LineEnding::LF);
            let pem = pem.map_err(|error| Mistake::new(self.file.display(), error))?;
            let mut staged = Staged::create_secret(&self.file)?;
            staged.write(pem.as_bytes())?;
            staged.commit()?;
            output::note("Keep this key secret, and away from the benches.");
        }
        output::line(Signer(read(&self.file)?.verifying_key()).to_string());
        Ok(Exit::Success)
    }
}

pub fn read(path: &Path) -> Result<SigningKey, Mistake> {
    SigningKey::from_pkcs8_pem(read_text(path)?.trim()).map_err(|_| {
        let why = "it is not an Ed25519 private key in PEM; `labfabric keygen` makes one";
        Mistake::new(path.display(), why)
    })
}
