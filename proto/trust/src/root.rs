//! The root key, which no member holds. It certifies issuing keys, and opens backups.

#![allow(
    deprecated,
    reason = "the `age` program in distributions reads X25519 recipients, and not yet their successor"
)]

use std::fs::File;
use std::io::{self, BufRead, Read, Write};
use std::iter::once;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use age::stream::StreamWriter;
use age::{DecryptError, Decryptor, Encryptor, x25519};
use bech32::{Bech32, Hrp};
use fabric_schemas::ids::random_bytes;
use fabric_schemas::{Digest, Name, Timestamp};
use rcgen::{
    BasicConstraints, CertificateParams, CidrSubnet, CustomExtension, GeneralSubtree, IsCa, Issuer,
    KeyPair, KeyUsagePurpose, NameConstraints, SerialNumber, SigningKey,
};

use crate::authority::{YEAR_S, issuer_of, params};
use crate::{Authority, Certificate, TrustError};

const CA_LIFE: Duration = Duration::from_secs(50 * YEAR_S);
/// The start of 2025. A facility founded on an unset clock would expire when the clock is set.
const EARLIEST_FOUNDING_MS: u64 = 1_735_689_600_000;
const NETSCAPE_COMMENT: [u64; 7] = [2, 16, 840, 1, 113_730, 1, 13];
const MAX_FILE_BYTES: u64 = 1 << 20;
const IA5_STRING: u8 = 0x16;
const AGE_SECRET_PREFIX: Hrp = Hrp::parse_unchecked("AGE-SECRET-KEY-");

/// Its key is P-256, which every X.509 library verifies.
#[derive(Clone)]
pub struct RootKey {
    ca: Certificate,
    issuer: Arc<Issuer<'static, KeyPair>>,
}

impl RootKey {
    /// A new facility's root key, and its first issuing key.
    ///
    /// `ca.pem` begins with the certificate of that first key. So a verifier that reads only one
    /// certificate and follows no chain, as the first release's did, works until the first rotation.
    pub fn create(facility: &Name, now: Timestamp) -> Result<(Self, Authority), TrustError> {
        if now.as_ms() < EARLIEST_FOUNDING_MS {
            return Err(TrustError::ClockUnset(now));
        }
        let key = new_key()?;
        let certificate = ca_params(facility, now)?.self_signed(&key);
        let root_pem = certificate.map_err(TrustError::certificate)?.pem();
        let key_pem = key.serialize_pem();
        let first = Self::from_pem(&root_pem, &key_pem)?.new_issuing_key(now)?;
        let ca_pem = format!("{}{root_pem}", first.certificate_pem());
        let authority = Authority::from_pem(&ca_pem, first.certificate_pem(), &first.key_pem())?;
        Ok((Self::from_pem(&ca_pem, &key_pem)?, authority))
    }

    pub fn from_pem(ca_pem: &str, key_pem: &str) -> Result<Self, TrustError> {
        let ca = Certificate::root_in(ca_pem)?;
        let issuer = Arc::new(issuer_of(&ca, key_pem)?);
        Ok(Self { ca, issuer })
    }

    pub fn read(path: &Path) -> Result<Self, TrustError> {
        let (path, mut bytes) = (path.to_owned(), Vec::new());
        let read = File::open(&path).and_then(|it| it.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
        if let Err(cause) = read {
            return Err(TrustError::File { path, cause });
        }
        let text = String::from_utf8_lossy(&bytes);
        Self::from_text(&text).ok_or_else(|| {
            let why = if text.contains("-\0-\0-\0") {
                "it is UTF-16 (\"Unicode\") text; save it as UTF-8"
            } else if text.contains(AGE_SECRET_PREFIX.as_str()) {
                "the lines that begin with # are part of the key, and are missing or changed; copy the whole file"
            } else {
                "name the root.key that was written beside ca.pem"
            };
            TrustError::NotARootKey { path, why }
        })
    }

    pub fn from_text(text: &str) -> Option<Self> {
        let lines = text.lines().filter_map(|it| it.trim().strip_prefix("# "));
        let pem: String = lines.flat_map(|line| [line, "\n"]).collect();
        let (keys, certificates) = (pem.find("-----BEGIN")?, pem.find("-----BEGIN CERT")?);
        Self::from_pem(&pem[certificates..], pem.get(keys..certificates)?).ok()
    }

    /// The text of `root.key`. It is also an identity file for `age`, which skips the comments.
    pub fn to_text(&self) -> Result<String, TrustError> {
        let title = format!(
            "The root key of mhs://{}. Keep this whole file secret, and off the members' machines.",
            self.ca.facility
        );
        let key_pem = self.issuer.key().serialize_pem();
        let lines = once(title.as_str()).chain(key_pem.lines());
        let lines = lines.chain(self.ca.pem.lines());
        let comments: String = lines.flat_map(|line| ["# ", line, "\n"]).collect();
        Ok(format!("{comments}{}\n", self.age_secret()?))
    }

    pub fn ca(&self) -> &Certificate {
        &self.ca
    }

    /// The statement must begin with a line of text that says what it is for.
    pub fn sign(&self, statement: &[u8]) -> Result<Vec<u8>, TrustError> {
        let signature = self.issuer.key().sign(statement);
        signature.map_err(TrustError::certificate)
    }

    /// An issuing key that outranks all of an earlier `date`.
    ///
    /// Its certificate has the root's own subject. X.509 does not count such a one against the
    /// path length, which is 0 in the roots that the first release made.
    pub fn new_issuing_key(&self, date: Timestamp) -> Result<Authority, TrustError> {
        let mut params = ca_params(&self.ca.facility, self.ca.issued_at)?;
        let serial = [date.as_ms().to_be_bytes(), random_bytes()].concat();
        params.serial_number = Some(SerialNumber::from_slice(&serial));
        params.use_authority_key_identifier_extension = true;
        // Its thief cannot certify a host to a client that trusts `ca.pem` for HTTPS.
        params.name_constraints = Some(NameConstraints {
            permitted_subtrees: vec![GeneralSubtree::DnsName("invalid".to_owned())],
            excluded_subtrees: vec![
                GeneralSubtree::IpAddress(CidrSubnet::V4([0; 4], [0; 4])),
                GeneralSubtree::IpAddress(CidrSubnet::V6([0; 16], [0; 16])),
            ],
        });
        // Under the root's signature, so that nobody else can redirect the backups.
        let recipient = self.age_identity()?.to_public().to_string();
        let comment = [&[IA5_STRING, recipient.len() as u8], recipient.as_bytes()].concat();
        let comment = CustomExtension::from_oid_content(&NETSCAPE_COMMENT, comment);
        params.custom_extensions = vec![comment];

        let key = new_key()?;
        let certificate = params.signed_by(&key, &*self.issuer);
        let certificate = certificate.map_err(TrustError::certificate)?;
        Authority::from_pem(&self.ca.pem, &certificate.pem(), &key.serialize_pem())
    }

    /// Reading fails with `InvalidData` or `UnexpectedEof` where the file was altered or cut.
    pub fn decrypt<R: BufRead>(&self, file: R) -> io::Result<impl Read + use<R>> {
        let identity = self.age_identity().map_err(io::Error::other)?;
        let opened = Decryptor::new_buffered(file).and_then(|it| it.decrypt(once(&identity as _)));
        opened.map_err(|error| match error {
            DecryptError::NoMatchingKeys => io::Error::other("this root key does not open it"),
            DecryptError::Io(error) => error,
            other => io::Error::new(io::ErrorKind::InvalidData, other.to_string()),
        })
    }

    /// It follows from the P-256 key, so a root key from the first release has one too.
    fn age_secret(&self) -> Result<String, TrustError> {
        let seed = [b"labfabric backups\n", self.issuer.key().serialized_der()].concat();
        bech32::encode_upper::<Bech32>(AGE_SECRET_PREFIX, &Digest::of_bytes(&seed).0)
            .map_err(TrustError::certificate)
    }

    fn age_identity(&self) -> Result<x25519::Identity, TrustError> {
        self.age_secret()?.parse().map_err(TrustError::certificate)
    }
}

/// The public half of the key that opens backups.
#[derive(Clone)]
pub struct BackupRecipient(x25519::Recipient);

impl BackupRecipient {
    pub(crate) fn parse(text: &str) -> Result<Self, TrustError> {
        text.parse().map(Self).map_err(TrustError::certificate)
    }

    /// The file is whole only after [`StreamWriter::finish`].
    pub fn encrypt<W: Write>(&self, file: W) -> io::Result<StreamWriter<W>> {
        let encryptor = Encryptor::with_recipients(once(&self.0 as _));
        (encryptor.map_err(|error| io::Error::other(error.to_string()))?).wrap_output(file)
    }
}

fn new_key() -> Result<KeyPair, TrustError> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(TrustError::certificate)
}

fn ca_params(facility: &Name, from: Timestamp) -> Result<CertificateParams, TrustError> {
    let mut params = params(facility, "Labfabric facility CA", from, CA_LIFE)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(params)
}

#[cfg(test)]
mod tests;
