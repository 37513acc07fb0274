//! How a member whose copy is damaged or outvoted gets a sound one from the others.
//!
//! It may have lost a vote that it cast, or entries that it acknowledged. So it never returns under
//! its raft id. It makes a new key, and asks the others to put that in its place, as if an operator
//! had replaced it. It then starts again with empty databases, and catches up as a learner.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fabric_control_core::acts;
use fabric_control_core::coordinator::HeldStop;
use fabric_control_core::state::{Change, DISMISSED, Maintenance, PublicKey};
use fabric_evidence::key_id;
use fabric_proto::Role;
use fabric_schemas::{Code, MhsError, Name};
use fabric_trust::{Identity, Peer, TrustError};
use serde_json::json;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::recorder::Recorder;
use crate::cluster::Cluster;
use crate::keys::Keys;
use crate::peer::{self, Request};
use crate::store::{LogStore, blocking, recovery};

const MEMBER_REPAIRED: &str = "x-cap.labfabric.member_repaired.v1";
const CHECK_EVERY: Duration = Duration::from_millis(500);
const AFTER_FAILURE: Duration = Duration::from_secs(2);
/// Longer than a write may take.
const ANSWER_WITHIN: Duration = Duration::from_secs(15);
const MAX_CAUSE_CHARS: usize = 1000;

/// The side of the member that is asked. `former` proves with its old key who it is.
pub async fn readmit(
    cluster: &Arc<Cluster>,
    former: &Peer,
    key: PublicKey,
    cause: &str,
) -> Result<(), MhsError> {
    cluster.authority()?;
    let input = json!({
        "name": former.name,
        "cause": cause.chars().take(MAX_CAUSE_CHARS).collect::<String>(),
        "key_id": key.verifying_key().map(|key| key_id(&key)),
    });
    let change = Maintenance::Readmit(former.name.clone(), PublicKey::from(&former.key), key);
    let (recorder, by) = (
        Recorder::new(cluster.clone()),
        acts::process(Role::Control, &former.name),
    );
    let receipt = recorder.receipt(&by, MEMBER_REPAIRED, input);
    recorder
        .commit(Change::Maintenance(change), &receipt)
        .await
        .map(drop)
}

pub struct Repair {
    pub cluster: Arc<Cluster>,
    pub keys: Arc<Keys>,
    pub log: LogStore,
    pub folder: PathBuf,
}

impl Repair {
    pub fn has_begun(&self) -> bool {
        recovery::has_begun(&self.folder)
    }

    /// Waits until this member needs a repair, and then for `pause`. It returns once the next
    /// start will complete the repair, or with the reason why the cluster will not have it back.
    pub async fn until_readmitted(&self, pause: Duration) -> Result<(), String> {
        let cause = loop {
            sleep(CHECK_EVERY).await;
            if self.cause().is_some() {
                sleep(pause).await;
                if let Some(cause) = self.cause() {
                    break cause;
                }
            }
        };
        tracing::warn!(cause, "this member leaves raft, and asks to be readmitted");
        // The request can then commit only if the others have a quorum of their own.
        self.cluster.leave_raft().await;
        loop {
            for member in self.cluster.sound_members() {
                match self.ask(&member, &cause).await {
                    Ok(()) => return Ok(()),
                    Err(error) if error.has_reason(DISMISSED) => return Err(error.message.clone()),
                    Err(error) => tracing::warn!(%error, "this member has not been readmitted yet"),
                }
            }
            sleep(AFTER_FAILURE).await;
        }
    }

    /// None if its copy is sound, or if the others could not do without its vote.
    fn cause(&self) -> Option<String> {
        let fault = self.cluster.check_copy().err()?;
        let (state, sound) = (self.cluster.state(), self.cluster.sound_members());
        let voters = state.voters_without(&self.cluster.name);
        let sound_voters = voters.filter(|name| sound.contains(*name)).count();
        let has_majority = 2 * sound_voters > state.roster.noted_voters.len();
        // Without its log it casts no vote anyway, and its list of the voters may be old or lost.
        let risks_nothing = self.cluster.check_log().is_err() && sound.len() >= 2;
        (has_majority || risks_nothing).then(|| fault.message.clone())
    }

    async fn ask(&self, member: &Name, cause: &str) -> Result<(), MhsError> {
        self.pass_on_stops(member).await?;
        let folder = recovery::repair_folder(&self.folder);
        let key = {
            let folder = folder.clone();
            on_disk(move || Identity::load_or_create_key(&folder)).await?
        };
        let request = Request::Readmit {
            key: PublicKey::from(&key.verifying_key()),
            cause: cause.to_owned(),
        };
        peer::ask::<()>(&self.cluster.peers, member, &request, ANSWER_WITHIN).await?;

        let (identity, authority) = (self.keys.identity.clone(), self.keys.authority());
        let now = self.cluster.facility_time();
        on_disk(move || {
            let certificate =
                authority.issue(Role::Control, identity.name(), &key.verifying_key(), now)?;
            identity.with_key(key, &certificate)?.save(&folder)
        })
        .await
    }

    /// The log is about to be set aside, with the stops in it that are not known to be committed.
    /// If it cannot be read, the offers that the member has made from memory must do.
    async fn pass_on_stops(&self, member: &Name) -> Result<(), MhsError> {
        let log = self.log.clone();
        let held = blocking(move || log.stops::<HeldStop>()).await;
        for stop in held.unwrap_or_default() {
            let offer = Request::Offer(Box::new(stop));
            match peer::ask::<()>(&self.cluster.peers, member, &offer, ANSWER_WITHIN).await {
                // An earlier request went through, and its answer was lost.
                Err(error) if error.has_reason(DISMISSED) => break,
                taken => taken?,
            }
        }
        Ok(())
    }
}

async fn on_disk<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, TrustError> + Send + 'static,
) -> Result<T, MhsError> {
    let failed = |cause: String| MhsError::new(Code::Internal, cause);
    let done = spawn_blocking(work)
        .await
        .map_err(|error| failed(error.to_string()))?;
    done.map_err(|error| failed(error.to_string()))
}
