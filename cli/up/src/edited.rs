//! Changing a TOML file that a person edits too. Its comments, order and layout stay.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use fabric_config::Source;
use tempfile::NamedTempFile;
use toml_edit::{DocumentMut, Item, TableLike, Value};

pub struct Edited {
    pub path: PathBuf,
    pub document: DocumentMut,
    has_crlf: bool,
}

impl Edited {
    pub fn new(path: &Path, text: &str) -> anyhow::Result<Self> {
        let source = Source::new(path.display(), text);
        // Its mistakes are worded as a bench words them.
        source.parse::<toml::Table>()?;
        Ok(Self {
            path: path.to_owned(),
            document: source.text.parse()?,
            has_crlf: text.contains("\r\n"),
        })
    }

    pub fn open(path: &Path) -> anyhow::Result<Self> {
        let mut edited = Self::new(path, &Source::read(path, File::open(path))?.text)?;
        edited.has_crlf = fs::read(path)?.windows(2).any(|it| it == b"\r\n");
        Ok(edited)
    }

    /// The top-level table `name`, which is added if there is none.
    pub fn table(&mut self, name: &str) -> anyhow::Result<&mut dyn TableLike> {
        let item = self.document.entry(name).or_insert_with(toml_edit::table);
        let table = item.as_table_like_mut();
        table.ok_or_else(|| anyhow!("{}: `{name}` must be a table", self.path.display()))
    }

    /// For a change that is easier made to the text.
    pub fn rewrite(&mut self, change: impl FnOnce(String) -> String) -> anyhow::Result<()> {
        self.document = change(self.document.to_string()).parse()?;
        Ok(())
    }

    pub fn save(&self) -> anyhow::Result<()> {
        let text = self.document.to_string();
        match self.has_crlf {
            true => replace_file(&self.path, text.replace('\n', "\r\n").as_bytes()),
            false => replace_file(&self.path, text.as_bytes()),
        }
    }
}

/// The comments around a value that it replaces stay.
pub fn set(table: &mut dyn TableLike, key: &str, value: impl Into<Value>) {
    let mut value = value.into();
    match table.get_mut(key) {
        Some(Item::Value(former)) => {
            *value.decor_mut() = former.decor().clone();
            *former = value;
        }
        _ => drop(table.insert(key, Item::Value(value))),
    }
}

/// Replaces a file whole and durably: a crash leaves the old text or the new. A file that exists
/// keeps its owner and its mode, so that a bench can still read what root has changed.
pub fn replace_file(path: &Path, bytes: &[u8]) -> anyhow::Result<()> {
    let write = || -> io::Result<()> {
        let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let folder = target.parent().unwrap_or(&target);
        fs::create_dir_all(folder)?;
        let mut draft = NamedTempFile::new_in(folder)?;
        draft.write_all(bytes)?;
        let (file, mut permissions) = (draft.as_file(), Permissions::from_mode(0o644));
        if let Ok(former) = target.metadata() {
            let _unless_only_root_may = fchown(file, Some(former.uid()), Some(former.gid()));
            permissions = former.permissions();
        }
        file.set_permissions(permissions)?;
        file.sync_all()?;
        draft.persist(&target)?;
        File::open(folder)?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
