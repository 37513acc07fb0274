//! Keeps the index in step with the record, on a thread that raft never waits for.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use fabric_schemas::backoff::Backoff;
use nix::sys::statvfs::statvfs;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::block::{Block, locate, seq_before};
use super::index::{Index, IndexError, contained};
use super::{Runs, Search};

const FOLDER: &str = "search-index";
const TICK: Duration = Duration::from_millis(100);
/// Finding the oldest receipt reads a whole run, so it is not done at every tick.
const PRUNE_EVERY: Duration = Duration::from_secs(10);
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(600);
/// How long shutdown waits for sled to close.
const CLOSE_WITHIN: Duration = Duration::from_secs(2);
/// The last of a disk's space is raft's.
const SPARE_BYTES: u128 = 64 * 1024 * 1024;

pub struct Keeper<R> {
    search: Search,
    runs: R,
    folder: PathBuf,
    /// When nothing was last found to drop.
    pub(super) pruned_at: Option<Instant>,
}

impl<R: Runs + Send + 'static> Keeper<R> {
    pub fn new(search: Search, runs: R, data_dir: &Path) -> Self {
        Self {
            search,
            runs,
            folder: data_dir.join(FOLDER),
            pruned_at: None,
        }
    }

    /// The thread is its own, so that a sled that hangs on a bad disk holds up no shutdown.
    pub async fn run(mut self, shutdown: CancellationToken) {
        let ((alive, ended), stop) = (oneshot::channel::<()>(), shutdown.clone());
        let thread = thread::Builder::new().name(FOLDER.to_owned());
        let started = thread.spawn(move || {
            self.keep(&stop);
            self.close();
            drop((self, alive));
        });
        if let Err(error) = started {
            tracing::warn!(%error, "there will be no search index");
        }
        shutdown.cancelled().await;
        let _closed_or_not = tokio::time::timeout(CLOSE_WITHIN, ended).await;
    }

    fn keep(&mut self, shutdown: &CancellationToken) {
        let mut backoff = Backoff::random(SHORTEST_PAUSE, LONGEST_PAUSE);
        let mut resume_at = Instant::now();
        while !shutdown.is_cancelled() {
            let now = Instant::now();
            if now > resume_at + LONGEST_PAUSE {
                backoff.reset();
            }
            match (now >= resume_at).then(|| self.step()) {
                Some(Ok(true)) => continue,
                Some(Ok(false)) | None => {}
                Some(Err(cause)) => {
                    let pause = backoff.next_delay();
                    let folder = self.folder.display();
                    let after_s = pause.as_secs();
                    tracing::warn!(%folder, %cause, after_s, "the search index will be rebuilt");
                    resume_at = Instant::now() + pause;
                }
            }
            thread::sleep(TICK);
        }
    }

    /// One bounded piece of work. False if there was none. After an error there is no index.
    pub(super) fn step(&mut self) -> Result<bool, IndexError> {
        let stepped = contained(|| self.advance());
        if stepped.is_err() {
            self.close();
            // If it cannot be emptied, the next attempt fails too, and says why.
            let _ = empty(&self.folder);
        }
        stepped
    }

    fn advance(&mut self) -> Result<bool, IndexError> {
        let search = self.search.clone();
        if let Some(index) = &*search.0.read() {
            if let Some(fault) = index.fault.get() {
                return Err(io::Error::other(fault.clone()).into());
            }
            return Ok(self.prune(index)? || self.extend(index)?);
        }
        let index = self.open()?;
        *search.0.write() = Some(index);
        Ok(true)
    }

    fn open(&self) -> Result<Index, IndexError> {
        fs::create_dir_all(&self.folder)?;
        self.check_space()?;
        let first_seq = self.first_seq()?;
        let index = Index::open(&self.folder, first_seq)?;
        let mark = index.mark();
        if let Some(witness) = mark.witness {
            let run = self.runs.after(witness.seq.saturating_sub(1))?;
            if run.is_none_or(|run| run.end != witness) {
                return Err(IndexError::Unfit("is ahead of this record, or of another"));
            }
        }
        if mark.first_seq > first_seq {
            return Err(IndexError::Unfit("starts later than the record"));
        }
        Ok(index)
    }

    fn extend(&mut self, index: &Index) -> Result<bool, IndexError> {
        let number = index.mark().next_block;
        if self.runs.synced_seq()? < seq_before(number + 1) {
            return Ok(false);
        }
        self.check_space()?;
        let block = Block::read(&self.runs, number)?;
        index.add(&block.ok_or(IndexError::Unfit("ends before the record starts"))?)?;
        Ok(true)
    }

    fn prune(&mut self, index: &Index) -> Result<bool, IndexError> {
        if self.pruned_at.is_some_and(|at| at.elapsed() < PRUNE_EVERY) {
            return Ok(false);
        }
        let mark = index.mark();
        let kept_from = locate(self.first_seq()?).0.min(mark.next_block);
        if locate(mark.first_seq).0 >= kept_from {
            self.pruned_at = Some(Instant::now());
            return Ok(false);
        }
        index.drop_oldest_block().map(|()| true)
    }

    /// That of the oldest receipt, or of the one that will come first.
    fn first_seq(&self) -> Result<u64, IndexError> {
        let next = self.runs.last_seq()? + 1;
        Ok(self.runs.first_seq()?.unwrap_or(next))
    }

    fn check_space(&self) -> Result<(), IndexError> {
        let disk = statvfs(&self.folder).map_err(io::Error::from)?;
        let free = u128::from(disk.blocks_available()) * u128::from(disk.fragment_size());
        match free < SPARE_BYTES {
            true => Err(IndexError::Unfit("needs 64 MiB free on its disk")),
            false => Ok(()),
        }
    }

    /// Closing may take long, so it happens after searches have been let in again.
    pub(super) fn close(&self) {
        let index = self.search.0.write().take();
        let _closed_or_not = contained(|| {
            drop(index);
            Ok(())
        });
    }
}

/// The folder itself stays, because it may be a link or a mount point.
fn empty(folder: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        match entry.file_type()?.is_dir() {
            true => fs::remove_dir_all(entry.path())?,
            false => fs::remove_file(entry.path())?,
        }
    }
    Ok(())
}
