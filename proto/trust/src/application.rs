//! The two messages of joining: a signed application for a certificate, and the admission.

use std::path::Path;

use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use fabric_proto::pb::{Admission, Application};
use fabric_proto::{CLUSTER_VERSION, Role};
use fabric_schemas::{Digest, Name};

use crate::identity::Invitation;
use crate::token::Secret;
use crate::{Authority, Certificate, Identity, JoinToken, TrustError};

/// The joiner has proved that it holds `key`. Its role and name are only claims.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JoinRequest {
    pub role: Role,
    pub name: Name,
    pub secret_digest: Digest,
    pub key: VerifyingKey,
    pub version: u32,
}

pub fn to_join(token: &JoinToken, key: &SigningKey) -> Application {
    sign(token.role, &token.name, &token.secret.0, token.ca, key)
}

/// It holds no secret: the signature proves the key that has joined.
pub fn to_renew(own: &Identity) -> Application {
    let ca = own.ca().fingerprint();
    sign(own.role(), own.name(), "", ca, own.signing_key())
}

fn sign(role: Role, name: &Name, secret: &str, ca: Digest, key: &SigningKey) -> Application {
    let mut application = Application {
        role: role.to_string(),
        name: name.to_string(),
        secret: secret.to_owned(),
        public_key: key.verifying_key().as_bytes().to_vec().into(),
        proof: Default::default(),
        version: CLUSTER_VERSION,
    };
    let proof = key.sign(statement(&application, ca).as_bytes());
    application.proof = proof.to_vec().into();
    application
}

/// Its first line keeps it apart from seals and TLS transcripts, which the same key signs.
fn statement(application: &Application, ca: Digest) -> String {
    let Application {
        role, name, secret, ..
    } = application;
    format!("labfabric join\n{ca}\n{role}\n{name}\n{secret}")
}

/// None if it is malformed, or not signed by its own key for this CA.
pub fn verify(application: Application, ca: Digest) -> Option<JoinRequest> {
    let key = VerifyingKey::try_from(&application.public_key[..]).ok()?;
    let proof = Signature::from_slice(&application.proof).ok()?;
    let statement = statement(&application, ca);
    key.verify_strict(statement.as_bytes(), &proof).ok()?;
    Some(JoinRequest {
        role: application.role.parse().ok()?,
        name: application.name.parse().ok()?,
        secret_digest: Secret(application.secret).digest(),
        key,
        version: application.version,
    })
}

/// The answer to a joiner that has been given this certificate.
pub fn admit(authority: &Authority, certificate_pem: String) -> Result<Admission, TrustError> {
    // The issuing key follows the role that was certified, not the one that was claimed.
    let holder = Certificate::from_pem(&certificate_pem)?.holder()?;
    Ok(Admission {
        certificate_pem,
        ca_pem: authority.ca_pem().to_owned(),
        issuer_pem: authority.certificate_pem().to_owned(),
        issuing_key_pem: (holder.role == Role::Control).then(|| authority.key_pem()),
    })
}

/// Checks an admission against the token, and saves the identity in `dir`. For a control member
/// it saves the [`Authority`] too.
pub fn accept(
    admission: &Admission,
    token: &JoinToken,
    key: SigningKey,
    dir: &Path,
) -> Result<Identity, TrustError> {
    let invitation = Invitation {
        seeds: token.seeds.clone(),
        invited_at: token.issued_at,
    };
    let ca_pem = &admission.ca_pem;
    let identity = Identity::assemble(key, None, &admission.certificate_pem, ca_pem, invitation)?;
    if !identity.is_named_by(token) {
        let cause = "it is not the one that the token names";
        return Err(TrustError::certificate(cause));
    }
    if token.role == Role::Control {
        Authority::from_pem(ca_pem, &admission.issuer_pem, admission.issuing_key_pem())?
            .save(dir)?;
    }
    identity.save(dir)?;
    Ok(identity)
}
