//! Pinning extension profiles. The record holds each profile whole, with its key.

use fabric_control_core::state::{Change, Maintenance};
use fabric_facade::methods::{PinExtension, PinnedExtension, UnpinExtension, UnpinnedExtension};
use fabric_facade::{AdminRequest, Handler, features, refuse_tokens};
use fabric_schemas::{Code, MhsError, json};

use super::Member;

const PINNED: &str = "x-cap.labfabric.extension_pinned.v1";
const UNPINNED: &str = "x-cap.labfabric.extension_unpinned.v1";

impl Handler<PinExtension> for Member {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        PinExtension(pin): PinExtension,
    ) -> Result<PinnedExtension, MhsError> {
        let offered = features(&self.cluster.state().directory, request.transports);
        let mut required = pin.profile.requires.iter();
        if let Some(lacking) = required.find(|feature| !offered.contains(&feature.as_str())) {
            let lacking = json::abridge(lacking, 80);
            let offered = offered.join(", ");
            let message = format!("it requires {lacking:?}, and this facility offers {offered}");
            return Err(MhsError::new(Code::UnsupportedFeature, message).reason("feature_missing"));
        }
        refuse_tokens(request.params)?;
        pin.profile.verify(&pin.signed_by).map_err(|why| {
            MhsError::new(Code::InvalidParams, format!("the profile: {why}"))
                .reason("extension_unverified")
                .remedy("Ask the organisation for its signed profile and its public key.")
        })?;
        let receipt = self.account(&request.caller.principal, PINNED, &pin);
        let pinned = PinnedExtension {
            uri: pin.profile.uri.clone(),
            version: pin.profile.version.clone(),
        };
        let command = Change::Maintenance(Maintenance::Pin(Box::new(pin)));
        self.enact(command, &receipt).await?;
        Ok(pinned)
    }
}

impl Handler<UnpinExtension> for Member {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: UnpinExtension,
    ) -> Result<UnpinnedExtension, MhsError> {
        let receipt = self.account(&request.caller.principal, UNPINNED, &params);
        let command = Change::Maintenance(Maintenance::Unpin(params.uri.clone(), params.major));
        self.enact(command, &receipt).await?;
        Ok(UnpinnedExtension {
            uri: params.uri,
            major: params.major,
        })
    }
}
