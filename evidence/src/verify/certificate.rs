//! Whose key a certificate holds, by the word of the facility's CA.

use ed25519_dalek::VerifyingKey;
use ed25519_dalek::pkcs8::DecodePublicKey;
use fabric_schemas::{Code, MhsError, Name};
use x509_parser::pem::{Pem, parse_x509_pem};
use x509_parser::x509::AttributeTypeAndValue;

/// The organisational unit of a bench's certificate.
pub const BENCH_ROLE: &str = "bench";
/// The organisational unit of a control member's certificate.
pub const CONTROL_ROLE: &str = "control";

/// The name, role and key that the CA vouches for.
///
/// Validity dates are not checked: evidence must verify long after its certificates expire.
pub fn certified_key(
    certificate_pem: &str,
    ca_pem: &str,
) -> Result<(Name, String, VerifyingKey), MhsError> {
    let invalid = |why| MhsError::new(Code::SignatureInvalid, format!("the certificate {why}"));
    let ca = decode(ca_pem).ok_or_else(not_an_authority)?;
    let ca = ca.parse_x509().map_err(|_| not_an_authority())?;
    let leaf = decode(certificate_pem).ok_or_else(|| invalid("is not PEM"))?;
    let leaf = leaf.parse_x509().map_err(|_| invalid("is not X.509"))?;
    if leaf.issuer() != ca.subject() || leaf.verify_signature(Some(ca.public_key())).is_err() {
        return Err(invalid("was not issued by the trusted CA"));
    }
    let name = sole(leaf.subject().iter_common_name()).and_then(|name| name.parse().ok());
    let role = sole(leaf.subject().iter_organizational_unit());
    let (name, role) = name
        .zip(role)
        .ok_or_else(|| invalid("does not state one name and one role"))?;
    let key = VerifyingKey::from_public_key_der(leaf.public_key().raw)
        .map_err(|_| invalid("holds no Ed25519 key"))?;
    Ok((name, role.to_owned(), key))
}

pub(super) fn check_authority(ca_pem: &str) -> Result<(), MhsError> {
    decode(ca_pem)
        .filter(|pem| pem.parse_x509().is_ok_and(|ca| ca.is_ca()))
        .map(drop)
        .ok_or_else(not_an_authority)
}

fn not_an_authority() -> MhsError {
    MhsError::new(Code::InvalidParams, "this is not a CA's certificate in PEM")
        .remedy("Name the facility's ca.pem.")
}

fn decode(text: &str) -> Option<Pem> {
    let text = text.trim_start_matches('\u{feff}');
    parse_x509_pem(text.as_bytes()).ok().map(|(_, pem)| pem)
}

fn sole<'a, 'b: 'a>(
    mut attributes: impl Iterator<Item = &'a AttributeTypeAndValue<'b>>,
) -> Option<&'b str> {
    let first = attributes.next()?.as_str().ok()?;
    attributes.next().is_none().then_some(first)
}
