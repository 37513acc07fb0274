//! `labfabric restore`: a new generation of a facility, from a backup.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::PathBuf;

use anyhow::Context;
use fabric_trust::{RootKey, TrustError};
use fabric_up::Readers;
use fabric_up::founding::{self, CA_FILE, CONTROL_FILE, DATA, DRAFT, OPERATOR_TOKEN, ROOT_KEY};

use crate::init::FirstMember;
use crate::shell;

#[derive(clap::Args)]
pub struct Options {
    /// A file from `labfabric backup`. Of several, the newest is restored, and the others add their receipts and lockouts
    #[arg(long, value_name = "FILE", required = true)]
    from: Vec<PathBuf>,
    /// The facility's root.key. Only a backup from before the members gave that key up needs none
    #[arg(long, value_name = "FILE")]
    root_key: Option<PathBuf>,
    #[command(flatten)]
    first: FirstMember,
}

/// A mistake on the command line, as it is for every command that takes the key.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct UnusableRootKey(TrustError);

pub fn run(options: Options) -> anyhow::Result<()> {
    let Options {
        from,
        root_key,
        first,
    } = options;
    let root = root_key.as_deref().map(RootKey::read).transpose();
    let root = root.map_err(UnusableRootKey)?;
    let mut backups = Vec::new();
    for path in &from {
        let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
        backups.push(BufReader::new(file));
    }
    let folder = first.prepare(if root.is_none() { &[ROOT_KEY] } else { &[] })?;
    let restored = fabric_control::restore(
        folder.at(DRAFT).as_ref(),
        backups,
        root.as_ref(),
        &first.name,
        founding::operator(),
    );
    // Beside the files of an interrupted attempt, the draft must stay to mark them as unfinished.
    if restored.is_err() && !folder.has(CA_FILE) {
        let _removed_or_not = fs::remove_file(folder.at(CONTROL_FILE))
            .and_then(|()| fs::remove_dir_all(folder.at(DRAFT)));
    }
    let names: Vec<_> = from.iter().map(|path| path.to_string_lossy()).collect();
    let restored =
        restored.with_context(|| format!("nothing was restored from {}", names.join(" and ")))?;
    folder.write(CA_FILE, &restored.ca_pem, Readers::Anyone)?;
    folder.write(
        OPERATOR_TOKEN,
        &format!("{}\n", restored.token),
        Readers::Owner,
    )?;
    if let Some(text) = &restored.root_key {
        folder.write(ROOT_KEY, text, Readers::Owner)?;
        shell::say(format_args!(
            "The backup held the root key, which is now in {}. Move it off this machine: it alone opens later backups.\n",
            folder.at(ROOT_KEY)
        ));
    }
    folder.rename(DRAFT, DATA)?;

    if let Some(gaps) = restored.contents.gaps() {
        shell::remark(format_args!("warning: {gaps}"));
    }
    if from.len() > 1 {
        let merged = restored.merged;
        shell::say(format_args!(
            "The other backups added {merged} receipts to the newest.\n"
        ));
    }
    if restored.left_out > 0 {
        shell::remark(format_args!(
            "warning: {} of their receipts do not continue its record; keep those backups",
            restored.left_out
        ));
    }
    let (contents, start) = (
        restored.contents,
        shell::command(&["control", "--config", &folder.at(CONTROL_FILE)]),
    );
    shell::say(format_args!(
        "Restored {facility} in {dir}, as it was at {as_of}, after receipt {seq}.

Every token, session, approval, permit and lease is void. {OPERATOR_TOKEN} holds a new operator's token.

{CONTROL_FILE} is new. Copy [api] and [sign_in] into it from an old member's: without [sign_in], nobody can sign in.

Starting this member shuts out the old members for good, at every bench and member that it meets.
For a drill, start it only where it cannot reach them.

  {start}

Benches return by themselves and send the receipts that the backup lacked. Then:

  - Add the second person again, with `labfabric people add`. Until then there is one operator.
  - Do again what operators did after the backup. Grants made since are gone, and those removed since are back.
  - Send whoever verifies your evidence a new checkpoint. One from after the backup no longer matches.",
        facility = contents.endpoint_id,
        dir = folder.path(),
        as_of = contents.as_of,
        seq = contents.head.seq,
    ));
    Ok(())
}
