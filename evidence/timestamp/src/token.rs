//! A time-stamp token: a CMS `SignedData` around a `TSTInfo`.

use std::time::Duration;

use cms::content_info::ContentInfo;
use cms::signed_data::{EncapsulatedContentInfo, SignerInfo, SignerInfos};
use der::asn1::{Int, ObjectIdentifier};
use der::{Any, Decode, Encode, Sequence, Tag, Tagged};
use fabric_schemas::{Digest, Timestamp};
use rustls_pki_types::{CertificateDer, TrustAnchor, UnixTime};
use sha2::{Digest as _, Sha256, Sha384, Sha512};
use webpki::{ALL_VERIFICATION_ALGS, EndEntityCert, KeyUsage};
use x509_cert::Certificate;
use x509_cert::ext::pkix::ExtendedKeyUsage;
use x509_tsp::TstInfo;

use crate::{SHA_256, Stamp, StampError};

const SHA_384: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.16.840.1.101.3.4.2.2");
const SHA_512: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.16.840.1.101.3.4.2.3");
const CONTENT_TYPE: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.9.3");
const MESSAGE_DIGEST: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.9.4");
const TST_INFO: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.113549.1.9.16.1.4");
static TIME_STAMPING: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.5.5.7.3.8");
const MAX_CERTIFICATES: usize = 16;

/// As the `cms` crate's, which refuses a certificate that is listed twice. Authorities do that.
#[derive(Sequence)]
struct SignedData {
    version: u8,
    digest_algorithms: Any,
    content: EncapsulatedContentInfo,
    #[asn1(context_specific = "0", tag_mode = "IMPLICIT", optional = "true")]
    certificates: Option<Vec<Any>>,
    #[asn1(context_specific = "1", tag_mode = "IMPLICIT", optional = "true")]
    crls: Option<Vec<Any>>,
    signers: SignerInfos,
}

/// One that a time-stamping certificate has signed. Nobody has vouched for that certificate yet.
pub struct Token {
    at: Timestamp,
    nonce: Option<Int>,
    authority: String,
    signer: CertificateDer<'static>,
    certificates: Vec<CertificateDer<'static>>,
}

impl Token {
    pub fn open(encoded: &[u8], digest: &Digest) -> Result<Self, StampError> {
        let signed: SignedData = ContentInfo::from_der(encoded)?.content.decode_as()?;
        let (Some(content), [signer]) = (&signed.content.econtent, signed.signers.0.as_slice())
        else {
            return Err(StampError::Signature);
        };
        let (info, at) = read_info(content.value())?;
        let imprint = &info.message_imprint;
        if imprint.hash_algorithm.oid != SHA_256 || imprint.hashed_message.as_bytes() != digest.0 {
            return Err(StampError::OtherRequest);
        }
        let message = signed_attributes(signer, content.value()).ok_or(StampError::Signature)?;
        let mut certificates = Vec::new();
        for certificate in signed.certificates.iter().flatten().take(MAX_CERTIFICATES) {
            certificates.push(CertificateDer::from(certificate.to_der()?));
        }
        let found = certificates.iter().find_map(|certificate| {
            let authority = name_of_authority(certificate)?;
            has_signed(certificate, &message, signer.signature.as_bytes())
                .then(|| (authority, certificate.clone()))
        });
        let (authority, signer) = found.ok_or(StampError::Signature)?;
        Ok(Self {
            at,
            nonce: info.nonce,
            authority,
            signer,
            certificates,
        })
    }

    pub fn nonce(&self) -> Option<&[u8]> {
        self.nonce.as_ref().map(Int::as_bytes)
    }

    /// Checks the path from its certificate to one of `roots`.
    pub fn certify(&self, roots: &[TrustAnchor<'_>]) -> Result<Stamp, StampError> {
        let untrusted = |cause| StampError::Untrusted {
            authority: self.authority.clone(),
            cause,
        };
        let signer = EndEntityCert::try_from(&self.signer).map_err(untrusted)?;
        let path = signer.verify_for_usage(
            ALL_VERIFICATION_ALGS,
            roots,
            &self.certificates,
            UnixTime::since_unix_epoch(Duration::from_millis(self.at.as_ms())),
            // This applies to the issuers too, which need not name any purpose.
            KeyUsage::required_if_present(TIME_STAMPING.as_bytes()),
            None,
            None,
        );
        path.map_err(untrusted)?;
        Ok(Stamp {
            authority: self.authority.clone(),
            at: self.at,
        })
    }
}

/// RFC 3161 allows a fraction of a second, which `der` refuses. It is rounded up, so that a stamp
/// is never taken for earlier than it is.
fn read_info(encoded: &[u8]) -> der::Result<(TstInfo, Timestamp)> {
    let mut fields = Vec::<Any>::from_der(encoded)?;
    let mut rounding = Duration::ZERO;
    if let Some(time) = (fields.iter_mut()).find(|it| it.tag() == Tag::GeneralizedTime)
        && let Some(point) = time.value().iter().position(|byte| *byte == b'.')
    {
        let whole_seconds = [&time.value()[..point], b"Z"].concat();
        *time = Any::new(Tag::GeneralizedTime, whole_seconds)?;
        rounding = Duration::from_secs(1);
    }
    let info = TstInfo::from_der(&fields.to_der()?)?;
    let at = Timestamp::from_ms(0).plus(info.gen_time.to_unix_duration() + rounding);
    Ok((info, at))
}

/// The bytes that the signature covers, if they say that `content` is a time stamp and have its digest.
fn signed_attributes(signer: &SignerInfo, content: &[u8]) -> Option<Vec<u8>> {
    let attributes = signer.signed_attrs.as_ref()?;
    let value_of = |oid: ObjectIdentifier| {
        let attribute = attributes.iter().find(|it| it.oid == oid)?;
        attribute.values.get(0).map(Any::value)
    };
    let digest = match signer.digest_alg.oid {
        oid if oid == SHA_256 => Sha256::digest(content).to_vec(),
        oid if oid == SHA_384 => Sha384::digest(content).to_vec(),
        oid if oid == SHA_512 => Sha512::digest(content).to_vec(),
        _ => return None,
    };
    if value_of(CONTENT_TYPE)? != TST_INFO.as_bytes() || value_of(MESSAGE_DIGEST)? != digest {
        return None;
    }
    attributes.to_der().ok()
}

/// None unless the certificate is for time stamping. A web server's under the same root is not.
fn name_of_authority(certificate: &[u8]) -> Option<String> {
    let certificate = Certificate::from_der(certificate).ok()?.tbs_certificate;
    let (_, purposes) = certificate.get::<ExtendedKeyUsage>().ok()??;
    (purposes.0.contains(&TIME_STAMPING)).then(|| certificate.subject.to_string())
}

/// CMS may name only the key's type, so each algorithm is tried. None of them is weak.
fn has_signed(certificate: &CertificateDer<'_>, message: &[u8], signature: &[u8]) -> bool {
    let Ok(key) = EndEntityCert::try_from(certificate) else {
        return false;
    };
    let mut algorithms = ALL_VERIFICATION_ALGS.iter();
    algorithms.any(|it| key.verify_signature(*it, message, signature).is_ok())
}
