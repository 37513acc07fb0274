//! How a member shows a bench its new certificate on a link that stays open, so that no command
//! under way is lost.

use ed25519_dalek::{Signature, Signer, VerifyingKey};
use fabric_proto::Role;
use fabric_proto::pb::MemberProof;
use fabric_schemas::Name;

use crate::{Certificate, Identity, TrustError};

/// It names the bench's key, and is sent only to whoever has proved that key. So nobody else gets
/// a proof that this bench would accept.
fn statement(bench: &VerifyingKey) -> Vec<u8> {
    [&b"labfabric member\n"[..], bench.as_bytes()].concat()
}

pub fn prove(member: &Identity, bench: &VerifyingKey) -> MemberProof {
    let (key, certificate_pem) = member.signer();
    MemberProof {
        certificate_pem,
        signature: key.sign(&statement(bench)).to_vec().into(),
    }
}

/// The certificate, if it is that member's and the sender holds its key.
pub fn check(
    proof: &MemberProof,
    member: &Name,
    bench: &Identity,
) -> Result<Certificate, TrustError> {
    let certificate = Certificate::from_pem(&proof.certificate_pem)?;
    certificate.check_issued_by(bench.ca())?;
    let holder = certificate.holder()?;
    if (holder.role, &holder.name) != (Role::Control, member) {
        return Err(TrustError::certificate(format!("it is not {member}'s")));
    }
    let (key, statement) = (
        certificate.key()?,
        statement(&bench.signing_key().verifying_key()),
    );
    Signature::from_slice(&proof.signature)
        .and_then(|signature| key.verify_strict(&statement, &signature))
        .map_err(|_| TrustError::certificate("the sender did not prove its key"))?;
    Ok(certificate)
}
