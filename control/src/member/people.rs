//! Adding a person, which takes the root key: no operator's word makes a second person.

use std::sync::Arc;

use fabric_control_core::state::{AccessChange, Change, Token};
use fabric_facade::methods::{AddPerson, AddedPerson};
use fabric_facade::{AdminRequest, Handler, invalid_param};
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::{Code, MhsError, TokenId};
use fabric_trust::Certificate;
use serde_json::json;

use super::recorder::Recorder;
use crate::cluster::Cluster;

const PERSON_ADDED: &str = "x-cap.labfabric.person_added.v1";

pub struct People {
    cluster: Arc<Cluster>,
    recorder: Recorder,
    ca: Certificate,
}

impl People {
    pub fn new(cluster: &Arc<Cluster>, ca: &Certificate) -> Self {
        Self {
            cluster: cluster.clone(),
            recorder: Recorder::new(cluster.clone()),
            ca: ca.clone(),
        }
    }
}

impl Handler<AddPerson> for People {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: AddPerson,
    ) -> Result<AddedPerson, MhsError> {
        let statement = AddPerson::statement(&params.name, params.token_hash);
        let signature = hex::decode(&params.signature).unwrap_or_default();
        if !self.ca.has_signed(statement.as_bytes(), &signature) {
            let message = "this facility's root key did not sign that";
            let error = MhsError::new(Code::Forbidden, message).reason("root_key_required");
            return Err(error.remedy("Use the root.key that goes with this facility's ca.pem."));
        }
        let principal = Principal::new(params.name, PrincipalKind::Operator);
        (principal.check()).map_err(|why| invalid_param("name", &why))?;
        let token_id = TokenId::generate();
        let token = Token::lasting(token_id.clone(), principal, self.cluster.now());
        let input = json!({"token": token, "reason": params.reason});
        let change = Change::Access(AccessChange::CreateToken(params.token_hash, token));
        let by = &request.caller.principal;
        self.recorder
            .record(by, change, PERSON_ADDED, input)
            .await?;
        Ok(AddedPerson { token_id })
    }
}
