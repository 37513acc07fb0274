//! Pinning extension profiles. The record holds each profile whole, with its key.

use fabric_control_core::state::{Change, Maintenance};
use fabric_extension::Pin;
use fabric_facade::Errand;
use fabric_schemas::extension::Uri;
use fabric_schemas::{Code, MhsError};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Answer, Member, answer};

const PINNED: &str = "x-cap.labfabric.extension_pinned.v1";
const UNPINNED: &str = "x-cap.labfabric.extension_unpinned.v1";

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Major {
    uri: Uri,
    major: u64,
}

impl Member {
    pub(super) async fn pin_extension(&self, errand: &Errand<'_>) -> Answer {
        let pin: Pin = errand.params()?;
        pin.profile.verify(&pin.signed_by).map_err(|why| {
            MhsError::new(Code::InvalidParams, format!("the profile: {why}"))
                .reason("extension_unverified")
                .remedy("Ask the organisation for its signed profile and its public key.")
        })?;
        let receipt = self.account(&errand.caller.principal, PINNED, &pin);
        let pinned = json!({"uri": pin.profile.uri, "version": pin.profile.version});
        let command = Change::Maintenance(Maintenance::Pin(Box::new(pin)));
        self.enact(command, &receipt).await?;
        answer(pinned)
    }

    pub(super) async fn unpin_extension(&self, errand: &Errand<'_>) -> Answer {
        let named: Major = errand.params()?;
        let receipt = self.account(&errand.caller.principal, UNPINNED, &named);
        let command = Change::Maintenance(Maintenance::Unpin(named.uri.clone(), named.major));
        self.enact(command, &receipt).await?;
        answer(named)
    }
}
