//! The checksum that each page of a database should have.
//!
//! They are kept in memory only, at 2 MiB for each GiB of the file. Opening reads and verifies
//! every page that is in use, which is how their checksums become known.

pub const PAGE_BYTES: usize = 4096;

/// The checksums of consecutive pages. A page that has been neither read nor written has none.
pub type Checksums = Vec<Option<u32>>;

/// redb reads and writes whole pages, except in the first, which holds its header.
pub fn checksums_of(bytes: &[u8]) -> Checksums {
    let pages = bytes.chunks(PAGE_BYTES);
    pages.map(|page| Some(crc32fast::hash(page))).collect()
}

fn page_at(offset: u64) -> usize {
    (offset / PAGE_BYTES as u64) as usize
}

#[derive(Default)]
pub struct Pages(Checksums);

impl Pages {
    fn at(&mut self, offset: u64, count: usize) -> &mut [Option<u32>] {
        let first = page_at(offset);
        if self.0.len() < first + count {
            self.0.resize(first + count, None);
        }
        &mut self.0[first..first + count]
    }

    pub fn set(&mut self, offset: u64, checksums: &Checksums) {
        self.at(offset, checksums.len()).copy_from_slice(checksums);
    }

    /// Takes these as the checksums of the pages that have none yet.
    pub fn learn(&mut self, offset: u64, read: &Checksums) {
        for (known, read) in self.at(offset, read.len()).iter_mut().zip(read) {
            *known = known.or(*read);
        }
    }

    /// The offset of the first page that should have another checksum.
    pub fn first_difference(&self, offset: u64, read: &Checksums) -> Option<u64> {
        let mut pairs = self.0.get(page_at(offset)..)?.iter().zip(read);
        let page = pairs.position(|(known, read)| known.is_some() && known != read)?;
        Some(offset + (page * PAGE_BYTES) as u64)
    }

    pub fn truncate(&mut self, file_bytes: u64) {
        self.0.truncate(page_at(file_bytes));
    }

    /// Where the last page ends that has been read or written.
    pub fn end(&self) -> u64 {
        (self.0.len() * PAGE_BYTES) as u64
    }
}
