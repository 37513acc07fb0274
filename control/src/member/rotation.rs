//! Replaces the issuing key while the facility works.
//!
//! 1. The member that is asked ends all join tokens, and sends the key to each member that it is
//!    linked to. Each saves it, certifies a new key of its own, and proves that to its benches on the
//!    links that it has. No key is refused yet, so an interruption here harms nothing.
//! 2. Raft records that earlier keys are revoked. From here on each member finishes by itself.
//! 3. Each member's certificate now says so. Whoever sees one drops the links that were not proved
//!    in step 1, and a bench renews its own certificate.
//!
//! No request fetches the key. A member that was away holds exactly what the thief of its data folder
//! would, so nothing could tell the two apart, and it must join again with an operator's token.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use fabric_control_core::state::{Change, Maintenance};
use fabric_facade::methods::{KeyHolder, RotateCa, RotatedCa};
use fabric_facade::{AdminRequest, Handler};
use fabric_schemas::{Code, MhsError, Name, Timestamp};
use fabric_trust::{Authority, TrustError};
use futures::future::join_all;
use serde_json::json;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::benches::Benches;
use super::recorder::Recorder;
use crate::cluster::{CATCH_UP_WITHIN, Cluster};
use crate::keys::Keys;
use crate::peer::{self, Request};

const CA_ROTATED: &str = "x-cap.labfabric.ca_rotated.v1";
const JOIN_TOKENS_ENDED: &str = "x-cap.labfabric.join_tokens_ended.v1";

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// For a bench to take note, and to renew its certificate.
const PROVE_WITHIN: Duration = Duration::from_secs(15);
/// For a member to do a step, with its benches.
const STEP_WITHIN: Duration = Duration::from_secs(20);
const RELINK_WITHIN: Duration = Duration::from_secs(3);
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(50);
/// A key that is dated further ahead would outrank the key of a later restore.
const MAY_BE_AHEAD: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Rotations {
    cluster: Arc<Cluster>,
    benches: Benches,
    keys: Arc<Keys>,
}

fn refusal(reason: &'static str, message: impl Into<String>) -> MhsError {
    MhsError::new(Code::InvalidParams, message).reason(reason)
}

fn failed(error: impl ToString) -> MhsError {
    MhsError::new(Code::Internal, error.to_string())
}

impl Rotations {
    pub fn new(cluster: &Arc<Cluster>, benches: &Benches, keys: &Arc<Keys>) -> Self {
        Self {
            cluster: cluster.clone(),
            benches: benches.clone(),
            keys: keys.clone(),
        }
    }

    /// Renews this member's certificate when it is due, or when raft has recorded a revocation.
    pub async fn keep_certified(self) {
        loop {
            if let Ok(facility) = self.cluster.state().facility() {
                self.keys.identity.revoke_before(facility.revoked_before);
            }
            match self.keys.renew(self.cluster.facility_time()) {
                Ok(true) => drop(self.prove_to_benches().await),
                Ok(false) => {}
                Err(error) => {
                    tracing::error!(%error, "this member's certificate cannot be renewed")
                }
            }
            sleep(CHECK_EVERY).await;
        }
    }

    /// Step 1 at this member. It gives the benches that have taken note.
    pub async fn take_key(
        &self,
        certificate_pem: &str,
        key_pem: &str,
    ) -> Result<BTreeSet<Name>, MhsError> {
        let (new, keys) = (self.read_key(certificate_pem, key_pem)?, self.keys.clone());
        let replaced = spawn_blocking(move || keys.replace(new)).await;
        replaced.map_err(failed)?.map_err(failed)?;
        self.renew_and_prove().await
    }

    /// Step 3 at this member. It cannot be made to revoke its own key.
    pub async fn revoke(&self, before: Timestamp) -> Result<BTreeSet<Name>, MhsError> {
        if before > self.keys.authority().generation() {
            return Err(failed("it has not been given the new issuing key"));
        }
        self.keys.identity.revoke_before(before);
        self.renew_and_prove().await
    }

    async fn renew_and_prove(&self) -> Result<BTreeSet<Name>, MhsError> {
        (self.keys.renew(self.cluster.facility_time())).map_err(failed)?;
        Ok(self.prove_to_benches().await)
    }

    async fn prove_to_benches(&self) -> BTreeSet<Name> {
        let deadline = Instant::now() + PROVE_WITHIN;
        let proofs = self.benches.links().into_iter().map(async |link| {
            let proved = link.prove(&self.keys.identity, deadline).await;
            proved.ok().map(|()| link.name().clone())
        });
        join_all(proofs).await.into_iter().flatten().collect()
    }

    fn read_key(&self, certificate_pem: &str, key_pem: &str) -> Result<Authority, MhsError> {
        let read = Authority::from_pem(self.keys.identity.ca_pem(), certificate_pem, key_pem);
        read.and_then(|key| match key.is_root() {
            true => Err(TrustError::certificate("it is the root key itself")),
            false => Ok(key),
        })
        .map_err(|error| {
            refusal("key_foreign", error.to_string()).remedy("Name this facility's own root.key.")
        })
    }

    /// The caller's clock dated the key. The refusal names a date that would do.
    fn check_date(&self, new: &Authority) -> Result<(), MhsError> {
        let held = self.keys.authority();
        let latest = held.generation().max(self.keys.identity.revoked_before());
        let next = self
            .cluster
            .now()
            .max(latest.plus(Duration::from_millis(1)));
        let date = new.generation();
        let is_repeat = new.certificate_pem() == held.certificate_pem();
        if is_repeat || date > latest && date <= next.plus(MAY_BE_AHEAD) {
            return Ok(());
        }
        let message = format!("the key is dated {date}, and should be dated {next}");
        Err(refusal("key_misdated", message).detail("date", next))
    }

    /// The members on the roster that are in touch, and those that are not.
    async fn divide_members(&self) -> Result<(Vec<Name>, Vec<Name>), MhsError> {
        let state = self.cluster.state();
        // Whoever is left out must join again, so a link that is down for a moment gets time.
        let give_up = Instant::now() + RELINK_WITHIN;
        while Instant::now() < give_up
            && !(state.roster.members.keys()).all(|it| self.cluster.is_online(it))
        {
            sleep(ASK_AGAIN_AFTER).await;
        }
        let members = state.roster.members.keys().cloned();
        let (present, absent): (Vec<_>, _) = members.partition(|it| self.cluster.is_online(it));
        let voters = state.voters().filter(|it| present.contains(it)).count();
        if 2 * voters > state.roster.noted_voters.len() {
            return Ok((present, absent));
        }
        let error = refusal("would_lose_quorum", "too few of the members are in touch");
        Err(error.remedy("Start the members that are down first."))
    }

    async fn at_each(&self, members: &[Name], step: &Request) -> Result<BTreeSet<Name>, MhsError> {
        let answers = join_all(members.iter().map(|member| self.at(member, step))).await;
        let mut benches = BTreeSet::new();
        for (member, answer) in members.iter().zip(answers) {
            benches.extend(answer.map_err(|mut error| {
                error.message =
                    format!("the rotation is unfinished at {member}: {}", error.message);
                error
                    .reason("rotation_unfinished")
                    .remedy("Run the command again once that member is up, or it will be shut out.")
            })?);
        }
        Ok(benches)
    }

    /// Step 3 closes the connection that it travels on, so it may have to be sent again.
    async fn at(&self, member: &Name, step: &Request) -> Result<BTreeSet<Name>, MhsError> {
        let give_up = Instant::now() + STEP_WITHIN;
        loop {
            let answer = match step {
                Request::TakeKey {
                    certificate_pem,
                    key_pem,
                } if *member == self.cluster.name => self.take_key(certificate_pem, key_pem).await,
                Request::Revoke(before) if *member == self.cluster.name => {
                    self.revoke(*before).await
                }
                _ => peer::ask(&self.cluster.peers, member, step, STEP_WITHIN).await,
            };
            // The key goes only over the link that there was. Whoever holds the old key could
            // answer under that member's name on a new one.
            let may_repeat = matches!(step, Request::Revoke(_)) && Instant::now() < give_up;
            match answer {
                Err(error) if error.retryable && may_repeat => sleep(ASK_AGAIN_AFTER).await,
                answer => return answer,
            }
        }
    }
}

impl Handler<RotateCa> for Rotations {
    async fn handle(
        &self,
        request: &AdminRequest<'_>,
        params: RotateCa,
    ) -> Result<RotatedCa, MhsError> {
        let RotateCa {
            certificate_pem,
            key_pem,
            reason,
        } = params;
        let new = self.read_key(&certificate_pem, &key_pem)?;
        self.cluster.catch_up(CATCH_UP_WITHIN).await?;
        self.check_date(&new)?;
        // First, or a member's join token would fetch the new key behind the operator's back.
        let (recorder, by) = (
            Recorder::new(self.cluster.clone()),
            &request.caller.principal,
        );
        let no_key = Change::Maintenance(Maintenance::Revoke(Timestamp::default()));
        let input = json!({"reason": reason});
        (recorder.record(by, no_key, JOIN_TOKENS_ENDED, input)).await?;

        let (present, left_out) = self.divide_members().await?;
        let holder = |name: &Name| KeyHolder {
            name: name.clone(),
            address: self.cluster.peers.address_of(name),
        };
        let members: Vec<_> = present.iter().map(holder).collect();
        let take = Request::TakeKey {
            certificate_pem,
            key_pem,
        };
        self.at_each(&present, &take).await?;

        let revoked_before = new.generation();
        let input = json!({
            "revoked_before": revoked_before,
            "members": members,
            "left_out": left_out,
            "reason": reason,
        });
        let revoke = Change::Maintenance(Maintenance::Revoke(revoked_before));
        recorder.record(by, revoke, CA_ROTATED, input).await?;

        let renewed = self
            .at_each(&present, &Request::Revoke(revoked_before))
            .await?;
        let state = self.cluster.state();
        let (benches, away) = (state.benches.keys().cloned()).partition(|it| renewed.contains(it));
        Ok(RotatedCa {
            revoked_before,
            members,
            left_out,
            benches,
            away,
        })
    }
}
