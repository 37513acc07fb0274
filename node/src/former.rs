//! The journals that earlier holders of the bench's name have left in its data folder.
//!
//! One may hold receipts and locks that the facility lacks, because it was replaced while out of
//! touch, or because the cluster was restored. The bench hands those over before it inherits from
//! the record, and so takes over their command ids and budgets too.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use fabric_link::Uplink;
use fabric_proto::{Appended, FormerChain, Question};
use fabric_schemas::backoff::Backoff;
use fabric_schemas::chain::Head;
use fabric_schemas::{Code, MhsError};
use fabric_trust::Identity;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::NodeError;
use crate::context::Context;
use crate::joining::FORMER;
use crate::journal::{Journal, Recovered};
use crate::sealing::seal;

/// In a former folder: the era of the facility's time in which it was last handed over. A restore
/// begins a new era.
const HANDED_OVER: &str = "handed-over";
const FIRST_RETRY: Duration = Duration::from_millis(50);
const SLOWEST_RETRY: Duration = Duration::from_secs(1);

type OpenJournal = fn(&Path, &Identity) -> Result<(Journal, Recovered), NodeError>;

pub struct FormerJournals {
    /// Oldest first.
    folders: Vec<PathBuf>,
    open_journal: OpenJournal,
}

impl FormerJournals {
    pub fn in_folder(data: &Path, open_journal: OpenJournal) -> Self {
        let entries = fs::read_dir(data).into_iter().flatten().flatten();
        let former = entries.filter(|it| it.file_name().to_string_lossy().starts_with(FORMER));
        let mut folders: Vec<_> = former.map(|entry| entry.path()).collect();
        folders.sort();
        Self {
            folders,
            open_journal,
        }
    }

    /// Returns once the facility has taken or refused each journal, and gives the era of that.
    pub async fn hand_over(&self, bench: &Context, uplink: &Uplink) -> u64 {
        let era = bench.clock.read().era;
        let open = std::mem::take(&mut *bench.former_journals.lock());
        for journal in open {
            journal.close().await;
        }
        for folder in &self.folders {
            let (mark, text) = (folder.join(HANDED_OVER), era.to_string());
            if fs::read_to_string(&mark).is_ok_and(|done| done == text) {
                continue;
            }
            match hand_over(folder, self.open_journal, uplink).await {
                Ok(journal) => {
                    bench.former_journals.lock().push(Arc::new(journal));
                    // Without the mark it is offered again, which does no harm.
                    drop(fs::write(mark, text));
                }
                Err(error) => {
                    let folder = folder.display();
                    tracing::error!(%folder, "the record may lack some of this journal: {}", error.message);
                }
            }
        }
        era
    }

    /// Hands them over again to a cluster that was restored since `era`.
    pub async fn keep_handed_over(&self, bench: &Context, uplink: &Uplink, mut era: u64) {
        let mut members = uplink.members();
        members.mark_changed();
        while members.changed().await.is_ok() {
            if bench.clock.read().era != era {
                era = self.hand_over(bench, uplink).await;
            }
        }
    }
}

async fn hand_over(
    folder: &Path,
    open_journal: OpenJournal,
    uplink: &Uplink,
) -> Result<Journal, MhsError> {
    let folder = folder.to_owned();
    let opened = spawn_blocking(move || open(&folder, open_journal)).await;
    let (identity, journal, recovered) = opened.map_err(unreadable)??;
    let ledgers = recovered.bench.ledgers.into_iter();
    let former = Question::HandOver(Box::new(FormerChain {
        certificate_pem: identity.certificate_pem(),
        genesis: journal.genesis().clone(),
        controls: ledgers.map(|(id, it)| (id, it.standing.custody)).collect(),
    }));
    let mut backoff = Backoff::random(FIRST_RETRY, SLOWEST_RETRY);
    while let Err(error) = ship(&former, &identity, &journal, uplink).await {
        if !error.retryable {
            return Err(error);
        }
        sleep(backoff.next_delay()).await;
    }
    Ok(journal)
}

fn open(
    folder: &Path,
    open_journal: OpenJournal,
) -> Result<(Identity, Journal, Recovered), MhsError> {
    let identity = Identity::load(folder).map_err(unreadable)?;
    let identity = identity.ok_or_else(|| unreadable("its identity is missing"))?;
    let (journal, recovered) = open_journal(folder, &identity).map_err(unreadable)?;
    // Its ledgers may be wrong, and nothing may be sealed from it.
    if !journal.is_sound() {
        return Err(unreadable("it is damaged"));
    }
    Ok((identity, journal, recovered))
}

fn unreadable(cause: impl std::fmt::Display) -> MhsError {
    MhsError::new(Code::Internal, format!("it cannot be read: {cause}"))
}

async fn ship(
    former: &Question,
    identity: &Identity,
    journal: &Journal,
    uplink: &Uplink,
) -> Result<(), MhsError> {
    let mut recorded: Head = uplink.consult(former).await?;
    while let Some(batch) = seal(journal, recorded.seq, identity.signing_key()).await? {
        let continues = batch.after == recorded;
        recorded = match uplink.append(batch).await? {
            Appended::Recorded(head) if continues => head,
            _ => {
                return Err(MhsError::new(
                    Code::ChainBroken,
                    "it does not continue the record",
                ));
            }
        };
    }
    Ok(())
}
