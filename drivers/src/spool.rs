//! Takes a block of data as it arrives, and keeps most of it on the disk.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fabric_envelope::instrument::{Blob, BlobSource};
use fabric_schemas::Digester;
use tokio::task::spawn_blocking;

/// This much gathers in memory before it is written.
const BUFFER_BYTES: usize = 1024 * 1024;

pub struct Spool {
    /// Where its file goes. Without one, all stays in memory.
    folder: Option<PathBuf>,
    spooled: Spooled,
    digester: Digester,
}

/// The bytes of a file that has no name, and then those of `buffer`.
#[derive(Debug, Default)]
struct Spooled {
    file: Option<Arc<File>>,
    file_bytes: usize,
    buffer: Vec<u8>,
}

impl Spool {
    pub fn new(folder: Option<&Path>) -> Self {
        Self {
            folder: folder.map(Path::to_owned),
            spooled: Spooled::default(),
            digester: Digester::default(),
        }
    }

    pub fn size(&self) -> usize {
        self.spooled.file_bytes + self.spooled.buffer.len()
    }

    /// It cannot fail. If the disk takes no more, the rest stays in memory, so no measurement is lost.
    pub async fn add(&mut self, bytes: &[u8]) {
        self.digester.add(bytes);
        let spooled = &mut self.spooled;
        spooled.buffer.extend_from_slice(bytes);
        let is_due = spooled.buffer.len() >= BUFFER_BYTES;
        let Some(folder) = self.folder.clone().filter(|_| is_due) else {
            return;
        };
        let (file, buffer, end) = (
            spooled.file.clone(),
            spooled.buffer.clone(),
            spooled.file_bytes,
        );
        let written = spawn_blocking(move || {
            let file = match file {
                Some(file) => file,
                None => Arc::new(tempfile::tempfile_in(folder)?),
            };
            file.write_all_at(&buffer, end as u64).map(|()| file)
        });
        match written.await {
            Ok(Ok(file)) => {
                spooled.file = Some(file);
                spooled.file_bytes += spooled.buffer.len();
                spooled.buffer.clear();
            }
            _ => self.folder = None,
        }
    }

    pub fn finish(self) -> Blob {
        let size = self.size();
        Blob::new(self.digester.finish(), size, self.spooled)
    }
}

impl BlobSource for Spooled {
    fn read_at(&self, offset: usize, out: &mut [u8]) -> io::Result<()> {
        let in_file = self.file_bytes.saturating_sub(offset).min(out.len());
        let (from_file, from_buffer) = out.split_at_mut(in_file);
        if let Some(file) = &self.file {
            file.read_exact_at(from_file, offset as u64)?;
        }
        (self.buffer).read_at(offset.saturating_sub(self.file_bytes), from_buffer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_large_block_goes_to_the_disk_or_else_stays_in_memory() {
        let bytes = Vec::from_iter((0..3_500_000).map(|it| (it % 251) as u8));
        let folder = tempfile::tempdir().unwrap();
        for (name, has_disk) in [(".", true), ("missing", false)] {
            let mut spool = Spool::new(Some(&folder.path().join(name)));
            for piece in bytes.chunks(100_000) {
                spool.add(piece).await;
            }
            assert_eq!(spool.spooled.buffer.len() < BUFFER_BYTES, has_disk);
            let blob = spool.finish();
            assert_eq!(blob, bytes.clone().into());
            let parts = (0..bytes.len()).step_by(700_000);
            let parts = parts.map(|offset| blob.read(offset, 700_000).unwrap());
            assert!(parts.collect::<Vec<_>>().concat() == bytes);
        }
    }
}
