//! Holds a folder of history against the receipts of an export.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fs, io};

use fabric_evidence::Bundle;
use fabric_schemas::history::HistoryFile;
use fabric_schemas::{Code, Digest, MhsError};

/// The digests of the files of history that an export's receipts close.
#[derive(Default)]
pub struct ClosedFiles(BTreeSet<Digest>);

impl ClosedFiles {
    pub fn note(&mut self, page: &Bundle) {
        let texts = page.receipts.iter().map(|it| it.get());
        for text in texts.filter(|it| it.contains(HistoryFile::CLOSED)) {
            let receipt = serde_json::from_str(text).ok();
            self.0.extend(
                receipt
                    .as_ref()
                    .and_then(HistoryFile::closed_by)
                    .map(|it| it.digest),
            );
        }
    }

    /// Every Parquet file under the folder must be one of them. Returns how many are there, and how
    /// many are not.
    pub fn check(&self, folder: &Path) -> Result<(usize, usize), MhsError> {
        let (mut folders, mut found) = (vec![folder.to_owned()], BTreeSet::new());
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(&folder).map_err(unreadable(&folder))? {
                let entry = entry.map_err(unreadable(&folder))?;
                let path = entry.path();
                if entry.file_type().is_ok_and(|it| it.is_dir()) {
                    folders.push(path);
                } else if path.extension().is_some_and(|it| it == "parquet") {
                    let digest = Digest::of_bytes(&fs::read(&path).map_err(unreadable(&path))?);
                    if !self.0.contains(&digest) {
                        let message = format!("no receipt has the digest of {}", path.display());
                        return Err(MhsError::new(Code::ChainBroken, message).remedy(
                            "The file was altered, or it is from outside the export's time.",
                        ));
                    }
                    found.insert(digest);
                }
            }
        }
        Ok((found.len(), self.0.len() - found.len()))
    }
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> MhsError {
    move |error| {
        MhsError::new(
            Code::InvalidParams,
            format!("cannot read {}: {error}", path.display()),
        )
    }
}
