//! Who signed a page, and whether that tells where its chain ends.

use fabric_schemas::{Code, MhsError};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{BENCH_ROLE, CONTROL_ROLE, Certified, certified_key};
use crate::{Bundle, BundleSignature, PAGE_JWS_HEADER};

/// What stands behind a page's `more` and `pending`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum End {
    Signed,
    /// A member exported it as version 1.0.0, which signed only the head. It is taken at its word,
    /// because such files must stay good, and no later page can be made to look like one.
    Stated,
    /// No signature covers the end, so whoever handled the file may have cut it here.
    Unsigned,
}

/// A signer is a control member, or a bench for its own chain.
pub(super) fn check(page: &Bundle, ca_pem: &str) -> Result<(Option<Certified>, End), MhsError> {
    let mut found = (None, End::Unsigned);
    if let Some(signed) = &page.signature {
        let signer = keeper(signed, page, ca_pem)?;
        let (name, key) = (&signer.name, &signer.key);
        let (signature, head) = (&signed.signature, &page.head_digest);
        if signature.verifies_under(PAGE_JWS_HEADER, key, head) {
            if page.fabric.signature.is_none() {
                return Err(invalid("the part over `more` and `pending` was removed"));
            }
        } else if !signature.verifies(key, head) {
            return Err(invalid(&format!("{name} did not sign this head")));
        } else if signer.role == CONTROL_ROLE {
            // Only a member's signature counts here. A bench's is the same as its seal, which
            // anyone could copy from any page.
            found.1 = End::Stated;
        }
        found.0 = Some(signer);
    }
    if let Some(signed) = &page.fabric.signature {
        let signer = keeper(signed, page, ca_pem)?;
        let (name, key) = (&signer.name, &signer.key);
        if !signed.signature.verifies(key, &page.end_digest()) {
            let why = format!("its head, time, `more` or `pending` is not what {name} signed");
            return Err(invalid(&why));
        }
        found = (Some(signer), End::Signed);
    }
    Ok(found)
}

fn keeper(signed: &BundleSignature, page: &Bundle, ca_pem: &str) -> Result<Certified, MhsError> {
    let signer =
        certified_key(&signed.certificate, ca_pem).map_err(|error| invalid(&error.message))?;
    let (name, role) = (&signer.name, &signer.role);
    let bench = page.genesis.genesis_document.bench.as_ref();
    if role != CONTROL_ROLE && (role != BENCH_ROLE || bench != Some(name)) {
        return Err(invalid(&format!("{name} does not keep this chain")));
    }
    Ok(signer)
}

fn invalid(why: &str) -> MhsError {
    let message = format!("the page's signature does not hold: {why}");
    MhsError::new(Code::SignatureInvalid, message)
}
