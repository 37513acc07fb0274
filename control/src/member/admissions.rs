//! Members and benches that join, and their certificates.

use std::sync::Arc;

use ed25519_dalek::VerifyingKey;
use fabric_control_core::acts::{self, ClusterAct};
use fabric_control_core::state::{Admission, Change, Invitation, Maintenance, Proposal, PublicKey};
use fabric_control_methods::approvals::Approvals;
use fabric_control_methods::lifetime::lifetime;
use fabric_evidence::key_id;
use fabric_facade::methods::{CreateJoinToken, CreatedJoinToken};
use fabric_facade::{AdminRequest, Handler};
use fabric_proto::{Role, pb};
use fabric_schemas::{Code, MhsError, Name};
use fabric_trust::{JoinRequest, JoinToken, TrustError, application};
use serde_json::json;

use super::recorder::Recorder;
use crate::cluster::{CATCH_UP_WITHIN, Cluster};
use crate::keys::Keys;

const CERTIFICATE_RENEWED: &str = "x-cap.labfabric.certificate_renewed.v1";

const DEFAULT_JOIN_TTL_S: u64 = 3600;
const MAX_JOIN_TTL_S: u64 = 7 * 86_400;

fn uncertified(error: TrustError) -> MhsError {
    MhsError::new(Code::Internal, error.to_string())
}

#[derive(Clone)]
pub struct Admissions {
    cluster: Arc<Cluster>,
    recorder: Recorder,
    keys: Arc<Keys>,
    approvals: Approvals,
}

impl Admissions {
    pub fn new(cluster: &Arc<Cluster>, keys: &Arc<Keys>, approvals: &Approvals) -> Self {
        Self {
            cluster: cluster.clone(),
            recorder: Recorder::new(cluster.clone()),
            keys: keys.clone(),
            approvals: approvals.clone(),
        }
    }

    pub async fn join(&self, request: JoinRequest) -> Result<pb::Admission, MhsError> {
        let (role, name) = (request.role, &request.name);
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        let mut admission = Admission {
            token_hash: request.secret_digest,
            role,
            name: name.clone(),
            key: PublicKey::from(&request.key),
            certificate_pem: String::new(),
            version: request.version,
        };
        // Anyone can ask to join. Only a good token gets as far as the log.
        if self.cluster.state().check_admission(&admission)? {
            self.check_absent(role, name)?;
        }
        let authority = self.keys.authority();
        let issued = authority.issue(role, name, &request.key, self.cluster.facility_time());
        let certificate = issued.map_err(uncertified)?;
        admission.certificate_pem = certificate.clone();

        let key_id = key_id(&request.key);
        let receipt = self.recorder.receipt_of(
            ClusterAct::Joined { role, name, key_id },
            acts::process(role, name),
        );
        let proposal = Proposal::recorded(Change::Admit(admission), &receipt);
        self.cluster.write_everywhere(&proposal).await?;
        tracing::info!(%role, %name, "joined the facility");
        application::admit(&authority, certificate).map_err(uncertified)
    }

    /// A join replaces the member that has its name. Replacing a running one could cost the quorum.
    fn check_absent(&self, role: Role, name: &Name) -> Result<(), MhsError> {
        if role == Role::Control && self.cluster.is_online(name) {
            let message = format!("the member {name} is running");
            let error = MhsError::new(Code::InvalidParams, message).reason("member_running");
            return Err(error.remedy("Choose another name, or stop that member to replace it."));
        }
        Ok(())
    }

    pub async fn certify_bench(&self, name: &Name, key: &VerifyingKey) -> Result<String, MhsError> {
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        let bench = self
            .cluster
            .state()
            .registered(name, PublicKey::from(key))?
            .clone();
        let revoked_before = self.cluster.state().facility()?.revoked_before;
        self.keys.identity.revoke_before(revoked_before);
        let renewed = self
            .keys
            .authority()
            .renew(&bench.certificate_pem, self.cluster.facility_time());
        let Some(certificate) = renewed.map_err(uncertified)? else {
            return Ok(bench.certificate_pem.clone());
        };
        let input = json!({"name": name, "key_id": key_id(key)});
        let receipt = self.recorder.receipt(
            &acts::process(Role::Bench, name),
            CERTIFICATE_RENEWED,
            input,
        );
        let command = Change::Maintenance(Maintenance::Certify(
            name.clone(),
            bench.key,
            certificate.clone(),
        ));
        self.cluster
            .write(&Proposal::recorded(command, &receipt))
            .await?;
        Ok(certificate)
    }
}

impl Handler<CreateJoinToken> for Admissions {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: CreateJoinToken,
    ) -> Result<CreatedJoinToken, MhsError> {
        let CreateJoinToken { role, name, ttl_s } = params;
        let ttl = lifetime(ttl_s.unwrap_or(DEFAULT_JOIN_TTL_S), MAX_JOIN_TTL_S)?;
        self.check_absent(role, &name)?;
        // A member that has just started has yet to learn the leader's time.
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        // A member says who is calling, so whoever runs one can approve and sign as anybody.
        if role == Role::Control && self.cluster.state().relies_on_people()? {
            let act = format!("invite the control member {name}, which will say who is calling");
            (self.approvals)
                .require_second_person(request.caller, &act, json!({"invite_member": name}))
                .await?;
        }
        let (now, seeds) = (self.cluster.now(), self.cluster.peers.addresses());
        let expires_at = now.plus(ttl);
        let token = JoinToken::new(&self.keys.authority(), role, name.clone(), now, seeds);
        let act = ClusterAct::Invited {
            role,
            name: &name,
            expires_at,
        };
        let receipt = self
            .recorder
            .receipt_of(act, request.caller.principal.clone());
        let invitation = Invitation {
            role,
            name,
            expires_at,
            used_by: None,
        };
        let command = Change::Invite(token.secret_digest(), invitation);
        let proposal = Proposal::recorded(command, &receipt);
        self.cluster.write_everywhere(&proposal).await?;
        let token = token.to_string();
        Ok(CreatedJoinToken { token, expires_at })
    }
}
