//! Backups outside a running member: taking one from a data folder, and restoring one.
//! All of these block.

mod merging;

use std::io::{self, BufRead, Seek};
use std::path::Path;
use std::time::Duration;

use fabric_access::Grant;
use fabric_control_core::acts::{self, ClusterAct};
use fabric_control_core::state::{Change, Proposal, PublicKey, Restoration, Token};
use fabric_evidence::{RESTORED, key_id};
use fabric_proto::Role;
use fabric_schemas::ids::IdSource;
use fabric_schemas::manifest::Verb;
use fabric_schemas::principal::Principal;
use fabric_schemas::secrets::{generate_token, token_hash};
use fabric_schemas::time::FacilityTime;
use fabric_schemas::{Code, MhsError, Name, Timestamp, TokenId};
use fabric_trust::{Authority, RootKey};
use serde_json::json;

use self::merging::Merger;
use crate::ControlError;
use crate::founding::{begin_log, empty_store};
use crate::raft::{StampedProposal, encode_proposal};
use crate::store::backup::{self, Ca, Contents, Summary};
use crate::store::{Store, recovery, spare};

pub struct Restored {
    pub contents: Contents,
    pub ca_pem: String,
    /// The text of `root.key`, if none was given and the backup held the key.
    pub root_key: Option<String>,
    /// The operator's bearer token. Every other has been revoked.
    pub token: String,
    /// How many receipts the other backups added to the newest.
    pub merged: u64,
    /// How many more they hold that contradict it, or follow a gap.
    pub left_out: u64,
}

/// For a member that is not running, such as the last one of a cluster that has lost its quorum.
pub fn back_up(
    data_dir: &Path,
    send: impl FnMut(Vec<u8>) -> io::Result<()>,
) -> Result<Summary, ControlError> {
    let authority = spare::load_key(data_dir, Authority::load)?
        .ok_or_else(|| ControlError::NotJoined(data_dir.to_owned()))?;
    let written = recovery::open_for_backup(data_dir).and_then(
        |Store {
             log,
             machine,
             file_store,
             ..
         }| {
            // After a crash, only the log has the last receipts that the member had answered for.
            let logged = log.evidence_after(machine.views().borrow().applied)?;
            backup::write(&machine.record(), logged, &file_store, &authority, send)
        },
    );
    written.map_err(ControlError::in_folder(data_dir))
}

/// The root key of the facility that a backup is of.
fn root_of(ca: &Ca, given: Option<&RootKey>) -> Result<RootKey, ControlError> {
    let problem = match (given, &ca.root_key_pem) {
        (Some(given), _) if ca.is_of(given) => return Ok(given.clone()),
        (None, Some(key_pem)) => return Ok(RootKey::from_pem(&ca.pem, key_pem)?),
        (Some(_), _) => "the root key is another facility's",
        (None, None) => "name the facility's root.key with --root-key",
    };
    Err(ControlError::Backup(io::Error::other(problem).into()))
}

/// Takes out the backup of the latest change.
fn take_newest<F: BufRead + Seek>(
    files: &mut Vec<F>,
    root: Option<&RootKey>,
) -> Result<F, ControlError> {
    let mut newest = (FacilityTime::from(Timestamp::default()), 0);
    if files.len() > 1 {
        for (place, file) in files.iter_mut().enumerate() {
            let changed = backup::last_change(&mut *file, root).map_err(ControlError::Backup)?;
            newest = newest.max((changed, place));
            file.rewind()
                .map_err(|error| ControlError::Backup(error.into()))?;
        }
    }
    let none = || MhsError::new(Code::InvalidParams, "a restore needs a backup").into();
    (!files.is_empty())
        .then(|| files.remove(newest.1))
        .ok_or_else(none)
}

/// Starts a new generation in an empty data folder, as a cluster of `member` alone, under a new
/// issuing key. The newest backup gives the state. The others add their receipts, artifacts, lockouts and retirements.
pub fn restore(
    data_dir: &Path,
    mut files: Vec<impl BufRead + Seek>,
    given_root: Option<&RootKey>,
    member: &Name,
    operator: Principal,
) -> Result<Restored, ControlError> {
    let store = empty_store(data_dir, member)?;
    let file = take_newest(&mut files, given_root)?;
    let loaded = backup::load_into(&store, file, given_root);
    let (contents, ca) = loaded.map_err(ControlError::Backup)?;
    let root = root_of(&ca, given_root)?;
    let state = store.machine.views().borrow().state.clone();
    if state.benches.contains_key(member) {
        return Err(MhsError::new(
            Code::InvalidParams,
            format!("{member} is the name of a bench"),
        )
        .into());
    }
    // If the time has been set back, the key of the founding, or of the last restore or rotation, may
    // be dated later than the last change. The new key must outrank it, but the facility's time must
    // not return to that date.
    let facility = state.facility()?;
    let replaced_at = facility.restored_at.unwrap_or(facility.genesis.created_at);
    let latest = state.time.max(replaced_at).max(facility.revoked_before);
    let generation = Timestamp::now().max(latest.plus(Duration::from_millis(1)));
    // The lost cluster may have begun eras after the backup, and benches remember the latest.
    let now = FacilityTime {
        era: generation.as_ms().max(state.facility_time().era + 1),
        time: Timestamp::now().max(state.time),
    };
    let authority = root
        .new_issuing_key(generation)?
        .revoking_before(generation);
    let identity = authority.enrol(Role::Control, member, now)?;
    let (key, token) = (identity.signing_key().verifying_key(), generate_token());

    let input = json!({
        "cut_after": contents.head,
        "backup_as_of": contents.as_of,
        "member": member,
        "key_id": key_id(&key),
        "former_members": state.roster.members.keys().collect::<Vec<_>>(),
        "operator": operator,
    });
    let by = acts::process(Role::Control, member);
    let receipt = ClusterAct::Of {
        class: RESTORED,
        input,
    }
    .receipt(
        &contents.endpoint_id,
        &state,
        by,
        now.time,
        &mut IdSource::random(),
    );
    let key = PublicKey::from(&key);
    let command = Change::Restore(Box::new(Restoration {
        generation,
        member: member.clone(),
        key,
        grant: Grant::everywhere(&operator, &Verb::ALL),
        operator: (
            token_hash(&token),
            Token::lasting(TokenId::generate(), operator, now.time),
        ),
    }));
    let first = StampedProposal {
        leader_time: now,
        encoded: encode_proposal(&Proposal::recorded(command, &receipt))?,
    };
    // The log does not hold the history, so a member that joins must be sent a snapshot.
    let last = begin_log(&store, key.node_id(), member, first)
        .and_then(|last| store.log.drop_through(last).map(|()| last))
        .map_err(ControlError::in_folder(data_dir))?;
    let mut merger = Merger::new(&store, last, now);
    for file in files {
        merger
            .merge(file, data_dir, &root)
            .map_err(ControlError::Backup)?;
    }
    let left_out = merger.left_out();
    let merged = store.machine.views().borrow().state.facility()?.head.seq - contents.head.seq - 1;
    authority.save(data_dir)?;
    identity.save(data_dir)?;
    let ca_pem = authority.ca_pem().to_owned();
    Ok(Restored {
        contents,
        ca_pem,
        root_key: given_root.is_none().then(|| root.to_text()).transpose()?,
        token,
        merged,
        left_out,
    })
}
