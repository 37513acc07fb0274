//! Whose key a certificate holds, by the word of the facility's CA.

use ed25519_dalek::VerifyingKey;
use ed25519_dalek::pkcs8::DecodePublicKey;
use fabric_schemas::{Code, MhsError, Name, Timestamp};
use x509_parser::certificate::X509Certificate;
use x509_parser::oid_registry::OID_X509_DN_QUALIFIER;
use x509_parser::pem::Pem;
use x509_parser::x509::AttributeTypeAndValue;

/// The organisational unit of a bench's certificate.
pub const BENCH_ROLE: &str = "bench";
/// The organisational unit of a control member's certificate.
pub const CONTROL_ROLE: &str = "control";

/// What the CA vouches for.
#[derive(Clone, Debug)]
pub struct Certified {
    pub name: Name,
    pub role: String,
    pub key: VerifyingKey,
    pub issuance: Issuance,
}

/// Where a certificate stands among the facility's issuing keys, each of which is named by its
/// date. Both are zero for a certificate that the root key issued itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Issuance {
    /// The date of the key that issued it.
    pub generation: Timestamp,
    /// It says that issuing keys of an earlier date are revoked.
    pub revoked_before: Timestamp,
}

impl Issuance {
    /// An issuing key can revoke only its predecessors, whatever the certificate claims.
    pub fn of(holder: &X509Certificate, issuer: &X509Certificate) -> Self {
        let generation = Self::date_of(issuer);
        Self {
            generation,
            revoked_before: Self::claimed_by(holder).min(generation),
        }
    }

    /// The serial number of an issuing key's certificate is its date in milliseconds, followed by
    /// 64 random bits.
    pub fn date_of(issuer: &X509Certificate) -> Timestamp {
        let bytes = issuer.raw_serial().iter();
        let serial = bytes.fold(0, |serial: u128, byte| serial << 8 | u128::from(*byte));
        Timestamp::from_ms((serial >> 64) as u64)
    }

    /// The subject's dnQualifier.
    pub fn claimed_by(holder: &X509Certificate) -> Timestamp {
        let claim = sole(holder.subject().iter_by_oid(&OID_X509_DN_QUALIFIER));
        claim.and_then(|it| it.parse().ok()).unwrap_or_default()
    }
}

/// `certificate_pem` is the holder's certificate, followed by its issuing key's unless the root key
/// issued it. The root's is the last in `ca_pem`.
///
/// Validity dates are not checked: evidence must verify long after its certificates expire.
pub fn certified_key(certificate_pem: &str, ca_pem: &str) -> Result<Certified, MhsError> {
    let invalid = |why| MhsError::new(Code::SignatureInvalid, format!("the certificate {why}"));
    let root = decode(ca_pem).pop().ok_or_else(not_an_authority)?;
    let root = root.parse_x509().map_err(|_| not_an_authority())?;
    let blocks = decode(certificate_pem);
    let chain: Result<Vec<_>, _> = blocks.iter().map(Pem::parse_x509).collect();
    let chain = chain.map_err(|_| invalid("is not X.509"))?;
    let (holder, issuance) = match &chain[..] {
        [] => return Err(invalid("is not PEM")),
        [holder] if is_signed_by(holder, &root) => (holder, Issuance::default()),
        [holder, issuer] if is_issuer_under(issuer, &root) && is_signed_by(holder, issuer) => {
            (holder, Issuance::of(holder, issuer))
        }
        _ => return Err(invalid("was not issued by the trusted CA")),
    };
    let name = sole(holder.subject().iter_common_name()).and_then(|name| name.parse().ok());
    let role = sole(holder.subject().iter_organizational_unit());
    let (name, role) = name
        .zip(role)
        .ok_or_else(|| invalid("does not state one name and one role"))?;
    let key = VerifyingKey::from_public_key_der(holder.public_key().raw)
        .map_err(|_| invalid("holds no Ed25519 key"))?;
    Ok(Certified {
        name,
        role: role.to_owned(),
        key,
        issuance,
    })
}

/// The root's own certificate is no issuing key's: its serial number is not a date.
pub fn is_issuer_under(issuer: &X509Certificate, root: &X509Certificate) -> bool {
    issuer.is_ca() && issuer.public_key().raw != root.public_key().raw && is_signed_by(issuer, root)
}

fn is_signed_by(certificate: &X509Certificate, issuer: &X509Certificate) -> bool {
    certificate.issuer() == issuer.subject()
        && (certificate.verify_signature(Some(issuer.public_key()))).is_ok()
}

pub(super) fn check_authority(ca_pem: &str) -> Result<(), MhsError> {
    (decode(ca_pem).pop())
        .filter(|pem| pem.parse_x509().is_ok_and(|ca| ca.is_ca()))
        .map(drop)
        .ok_or_else(not_an_authority)
}

fn not_an_authority() -> MhsError {
    MhsError::new(Code::InvalidParams, "this is not a CA's certificate in PEM")
        .remedy("Name the facility's ca.pem.")
}

fn decode(text: &str) -> Vec<Pem> {
    let text = text.trim_start_matches('\u{feff}');
    let blocks = Pem::iter_from_buffer(text.as_bytes());
    blocks.map_while(Result::ok).collect()
}

fn sole<'a, 'b: 'a>(
    mut attributes: impl Iterator<Item = &'a AttributeTypeAndValue<'b>>,
) -> Option<&'b str> {
    let first = attributes.next()?.as_str().ok()?;
    attributes.next().is_none().then_some(first)
}
