//! Where a profile's text came from.

use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(Clone, Debug)]
pub struct Origin {
    /// With plain line ends and no byte-order mark, however it was saved.
    pub text: Arc<str>,
    pub(crate) path: Option<PathBuf>,
}

impl Origin {
    pub fn file(&self) -> Result<&Path, String> {
        self.path
            .as_deref()
            .ok_or("an adapter's manifest must be a file".into())
    }

    pub fn folder(&self) -> Result<&Path, String> {
        self.file().map(|file| file.parent().unwrap_or(file))
    }
}
