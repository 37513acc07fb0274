//! The cluster itself: who is in it, and inviting more.

use std::collections::BTreeSet;
use std::time::Duration;

use fabric_access::Caller;
use fabric_control_core::acts::ClusterAct;
use fabric_control_core::state::{Change, Feature, Invitation, Proposal};
use fabric_facade::methods::{
    BenchStatus, ClusterStatus, CreateJoinToken, CreatedJoinToken, ForkStatus, MemberStatus,
};
use fabric_facade::{AdminRequest, Handler};
use fabric_proto::Role;
use fabric_schemas::{Code, MhsError, Name};
use fabric_trust::JoinToken;
use futures::future::join_all;

use super::{CATCH_UP_WITHIN, Member, lifetime};
use crate::peer::{self, Request};

const DEFAULT_JOIN_TTL_S: u64 = 3600;
const MAX_JOIN_TTL_S: u64 = 7 * 86_400;
/// How long `x-fabric.status` waits for another member's list of benches.
const ASK_MEMBER_WITHIN: Duration = Duration::from_millis(500);

impl Member {
    pub(super) async fn cluster_status(&self, caller: &Caller) -> ClusterStatus {
        let (cluster, state) = (&self.cluster, self.cluster.state());
        let members = cluster.peers.linked().borrow().clone();
        let linked = self.benches.ready();
        let mut online = linked.clone();
        if linked.len() < state.benches.len() {
            let asked = members.iter().map(|member| {
                let (peers, request) = (&cluster.peers, &Request::Benches);
                peer::ask::<BTreeSet<Name>>(peers, member, request, ASK_MEMBER_WITHIN)
            });
            online.extend(join_all(asked).await.into_iter().flatten().flatten());
        }

        let alarms = cluster.alarms();
        let alarm_about = |name| alarms.iter().find(|it| cluster.subject_of(it) == name);
        let controls = state.roster.members.iter().map(|(name, key)| MemberStatus {
            name: name.clone(),
            online: cluster.is_online(name),
            version: state.versions.of(name),
            agreed_at: cluster.agreed_at(name),
            alarm: alarm_about(name).map(ToString::to_string),
            voter: state.roster.noted_voters.contains(&key.node_id()),
        });
        let benches = state.benches.iter().map(|(name, bench)| BenchStatus {
            name: name.clone(),
            fork: bench.fork.as_ref().map(|fork| ForkStatus {
                found_at: fork.found_at,
                reason: fork.reason.clone(),
            }),
            online: online.contains(name),
            version: state.versions.of(name),
            linked: linked.contains(name),
            devices: (state.devices_of(name).map(|held| &held.device_id))
                .filter(|id| caller.may_read(id))
                .cloned()
                .collect(),
        });
        let refusals = Feature::ALL.map(|feature| state.require(feature).err());
        let leader = cluster.leader();
        ClusterStatus {
            leader: leader
                .filter(|leader| cluster.is_online(leader) && cluster.authority().is_ok()),
            cluster_version: state.versions.cluster(),
            unavailable_features: refusals.into_iter().flatten().collect(),
            restored_at: state.facility.as_ref().and_then(|it| it.restored_at),
            controls: controls.collect(),
            benches: benches.collect(),
        }
    }

    /// A join takes a member's name over. Done to a running one, it could cost the quorum.
    pub(crate) fn check_absent(&self, role: Role, name: &Name) -> Result<(), MhsError> {
        if role == Role::Control && self.cluster.is_online(name) {
            let message = format!("the member {name} is running");
            let error = MhsError::new(Code::InvalidParams, message).reason("member_running");
            return Err(error.remedy("Choose another name, or stop that member to replace it."));
        }
        Ok(())
    }
}

impl Handler<CreateJoinToken> for Member {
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
        let (now, seeds) = (self.cluster.now(), self.cluster.peers.addresses());
        let expires_at = now.plus(ttl);
        let token = JoinToken::new(&self.authority, role, name.clone(), now, seeds);
        let act = ClusterAct::Invited {
            role,
            name: &name,
            expires_at,
        };
        let receipt = self.receipt(act, request.caller.principal.clone());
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
