//! The journals that earlier holders of the bench's name have left in its data folder.
//!
//! One may hold receipts and locks that the facility lacks, because it was replaced while out of
//! touch, or because the cluster was restored. The bench hands those over before it inherits from
//! the record, and so takes over their command ids and budgets too.
//! One that is damaged gives what still continues the record. It raises an alarm, as does one that
//! the facility refuses.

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
use tokio_util::sync::CancellationToken;

use crate::NodeError;
use crate::context::Context;
use crate::joining::FORMER;
use crate::journal::{Continuity, DATABASE, Journal, Recovered};
use crate::sealing::seal_unbroken;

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

    /// Offers each journal to the facility at every start, and again after a restore, which begins
    /// a new era. `offered` is cancelled once the facility has first taken or refused them all.
    pub async fn keep_handed_over(
        &self,
        bench: &Context,
        uplink: &Uplink,
        offered: &CancellationToken,
    ) {
        let (journals, unopened) = self.open_all().await;
        *bench.former_journals.lock() = journals.iter().map(|it| it.journal.clone()).collect();
        let mut members = uplink.members();
        loop {
            let era = bench.clock.read().era;
            let mut losses = unopened.clone();
            for former in &journals {
                let refusal = former.hand_over(uplink).await.err();
                let damage = former.journal.incident().map(|it| it.message);
                let causes = Vec::from_iter(
                    damage
                        .into_iter()
                        .chain(refusal.map(|it| it.message.clone())),
                );
                if !causes.is_empty() {
                    losses.push(report(&former.folder, &causes.join("; ")));
                }
            }
            *bench.former_losses.lock() = losses;
            offered.cancel();
            bench.handed_over.notify_one();
            while bench.clock.read().era == era {
                if members.changed().await.is_err() {
                    return;
                }
            }
        }
    }

    /// With a message for each that cannot be opened.
    async fn open_all(&self) -> (Vec<FormerJournal>, Vec<(PathBuf, String)>) {
        let (mut journals, mut unopened) = (Vec::new(), Vec::new());
        for folder in &self.folders {
            let (path, open_journal) = (folder.clone(), self.open_journal);
            let opened = spawn_blocking(move || FormerJournal::open(path, open_journal)).await;
            match opened.unwrap_or_else(|error| Err(unreadable(error))) {
                Ok(journal) => journals.push(journal),
                Err(error) => unopened.push(report(folder, &error.message)),
            }
        }
        (journals, unopened)
    }
}

struct FormerJournal {
    folder: PathBuf,
    identity: Identity,
    journal: Arc<Journal>,
    offer: Question,
}

impl FormerJournal {
    fn open(folder: PathBuf, open_journal: OpenJournal) -> Result<Self, MhsError> {
        let identity = Identity::load(&folder).map_err(unreadable)?;
        let identity = identity.ok_or_else(|| unreadable("its identity is missing"))?;
        let (journal, recovered) = open_journal(&folder, &identity).map_err(unreadable)?;
        let mut ledgers = recovered.bench.ledgers;
        if let Some(incident) = journal.incident() {
            // Nothing may be left that names its chain.
            if recovered.continuity == Continuity::Forked {
                return Err(unreadable(incident.message));
            }
            // Its ledgers may be old ones. An old lock does no harm, but an old arming could.
            for ledger in ledgers.values_mut() {
                ledger.standing.custody.arming.take_if(|it| it.armed);
            }
        }
        let ledgers = ledgers.into_iter();
        let offer = Question::HandOver(Box::new(FormerChain {
            certificate_pem: identity.certificate_pem(),
            genesis: journal.genesis().clone(),
            controls: ledgers.map(|(id, it)| (id, it.standing.custody)).collect(),
        }));
        Ok(Self {
            folder,
            identity,
            journal: Arc::new(journal),
            offer,
        })
    }

    /// Returns once the facility has taken or refused it.
    async fn hand_over(&self, uplink: &Uplink) -> Result<(), MhsError> {
        let mut backoff = Backoff::random(FIRST_RETRY, SLOWEST_RETRY);
        loop {
            match ship(&self.offer, &self.identity, &self.journal, uplink).await {
                Err(error) if error.retryable => sleep(backoff.next_delay()).await,
                ended => return ended,
            }
        }
    }
}

/// Logs the alarm's message, and returns it.
fn report(folder: &Path, cause: &str) -> (PathBuf, String) {
    let file = folder.join(DATABASE);
    let message = format!("the record may lack some of {}: {cause}", file.display());
    tracing::error!("ALARM: {message}");
    (folder.to_owned(), message)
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
    while let Some(batch) = seal_unbroken(journal, recorded.seq, identity.signing_key()).await? {
        let continues = batch.after == recorded;
        recorded = match uplink.append(batch).await? {
            Appended::Recorded(head) if continues => head,
            _ => {
                return Err(MhsError::new(
                    Code::ChainBroken,
                    format!(
                        "it does not continue the record after receipt {}",
                        recorded.seq
                    ),
                ));
            }
        };
    }
    Ok(())
}
