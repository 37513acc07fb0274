//! RFC 3161 time stamps: an authority's signed word that a digest existed at some time.
//!
//! This crate makes the request and checks the answer. The caller carries them.

mod token;

use der::asn1::{Int, ObjectIdentifier, OctetString};
use der::{Any, Decode, Encode};
use fabric_schemas::{Digest, Timestamp, json};
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, TrustAnchor};
use x509_cert::spki::AlgorithmIdentifier;
use x509_tsp::{MessageImprint, TimeStampReq, TimeStampResp, TspVersion};

use self::token::Token;

/// Of an answer. One with a chain of three RSA certificates has about 6 KiB.
pub const MAX_ANSWER_BYTES: usize = 32 * 1024;

const SHA_256: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.16.840.1.101.3.4.2.1");

#[derive(Debug, thiserror::Error)]
pub enum StampError {
    #[error("it holds no certificate in PEM")]
    NoRoots,
    #[error("it is not an RFC 3161 time stamp: {0}")]
    Malformed(#[from] der::Error),
    #[error("the authority refused: {0}")]
    Refused(String),
    #[error("the stamp is of another digest or request")]
    OtherRequest,
    #[error(
        "no time-stamping certificate in the stamp has signed it, with RSA, Ed25519, or ECDSA \
         over SHA-256 or SHA-384"
    )]
    Signature,
    #[error("the certificate of {authority} does not hold against the given roots: {cause}")]
    Untrusted {
        authority: String,
        cause: webpki::Error,
    },
}

/// A request for the stamp of one SHA-256 digest.
pub struct Request {
    digest: Digest,
    nonce: [u8; 16],
}

impl Request {
    pub fn new(digest: Digest, mut random: [u8; 16]) -> Self {
        // DER wants a positive number with no leading zero.
        random[0] = 1;
        let nonce = random;
        Self { digest, nonce }
    }

    /// The body to post as `application/timestamp-query`.
    pub fn to_der(&self) -> Result<Vec<u8>, StampError> {
        let request = TimeStampReq {
            version: TspVersion::V1,
            message_imprint: MessageImprint {
                hash_algorithm: AlgorithmIdentifier {
                    oid: SHA_256,
                    parameters: Some(Any::null()),
                },
                hashed_message: OctetString::new(self.digest.0)?,
            },
            req_policy: None,
            nonce: Some(Int::new(&self.nonce)?),
            // With its certificates, a stamp can be verified from a root alone.
            cert_req: true,
            extensions: None,
        };
        Ok(request.to_der()?)
    }

    /// The token in the authority's `answer`, if it answers this request and its signature holds.
    /// Without `roots`, nothing is known of who signed it.
    pub fn accept(&self, answer: &[u8], roots: Option<&Roots>) -> Result<Vec<u8>, StampError> {
        let answer = TimeStampResp::from_der(answer)?;
        let Some(token) = answer.time_stamp_token else {
            let words = answer.status.status_string.unwrap_or_default();
            let why = words.first().map_or("it gave no reason", |it| it.as_str());
            return Err(StampError::Refused(json::abridge(why, 200)));
        };
        let encoded = token.to_der()?;
        let token = Token::open(&encoded, &self.digest)?;
        if token.nonce() != Some(&self.nonce[..]) {
            return Err(StampError::OtherRequest);
        }
        if let Some(roots) = roots {
            token.certify(&roots.0)?;
        }
        Ok(encoded)
    }
}

/// What a verified token says.
#[derive(Clone, Debug, PartialEq)]
pub struct Stamp {
    /// The subject of its certificate.
    pub authority: String,
    pub at: Timestamp,
}

/// The root certificates of the authorities that somebody trusts.
#[derive(Default)]
pub struct Roots(Vec<TrustAnchor<'static>>);

impl Roots {
    pub fn from_pem(pem: &str) -> Result<Self, StampError> {
        let mut roots = Self::default();
        roots.add_pem(pem)?;
        Ok(roots)
    }

    pub fn add_pem(&mut self, pem: &str) -> Result<(), StampError> {
        let (pem, known) = (pem.trim_start_matches('\u{feff}'), self.0.len());
        for certificate in CertificateDer::pem_slice_iter(pem.as_bytes()).flatten() {
            let anchor = webpki::anchor_from_trusted_cert(&certificate);
            self.0.extend(anchor.map(|it| it.to_owned()));
        }
        match self.0.len() > known {
            true => Ok(()),
            false => Err(StampError::NoRoots),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Checks that an authority under these roots stamped `digest`. Its certificates must have been
    /// valid at the stamp's own time, so a stamp outlives them.
    pub fn verify(&self, token: &[u8], digest: &Digest) -> Result<Stamp, StampError> {
        Token::open(token, digest)?.certify(&self.0)
    }
}
