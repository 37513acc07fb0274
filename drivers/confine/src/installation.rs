//! What a program must read in order to run, if it is installed outside the system's folders.
//!
//! It is found from the files alone. To ask the program, one would have to run it unconfined.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

/// The code of any installation. Its root may be a home folder or a project, with much else in it.
const CODE: [&str; 6] = ["bin", "sbin", "lib", "lib64", "libexec", "pyvenv.cfg"];
/// The data of a virtual environment or of conda's.
const DATA: [&str; 5] = ["conda-meta", "etc", "include", "share", "ssl"];
/// By these, pyenv and asdf choose a version. Unable to read one, they would silently run another.
const VERSION_FILES: [&str; 2] = [".python-version", ".tool-versions"];
const MAX_READ_BYTES: u64 = 256 * 1024;

#[derive(Debug, Default)]
pub struct Installations {
    /// Interpreters and their libraries.
    pub code: BTreeSet<PathBuf>,
    /// The source folders of Python's editable installs.
    pub projects: BTreeSet<PathBuf>,
    roots: BTreeSet<PathBuf>,
}

impl Installations {
    /// Of a program that runs in `folder`, of the interpreter in its `#!` line, and of what it may
    /// start from the `search_path`.
    pub fn of(program: &Path, folder: &Path, search_path: &[PathBuf]) -> Self {
        let mut found = Self::default();
        let head = text_of(program);
        let interpreter = (head.strip_prefix("#!")).and_then(|it| it.split_whitespace().next());
        for file in interpreter.map(Path::new).into_iter().chain([program]) {
            found.add_program(file);
        }
        for programs in search_path.iter().filter(|it| it.is_absolute()) {
            found.add_programs(programs);
            found.add_program(&programs.join("python3"));
        }
        let version_files = |above: &Path| VERSION_FILES.map(|name| above.join(name));
        let version_files = folder.ancestors().flat_map(version_files);
        found.code.extend(version_files.filter(|it| it.is_file()));
        found
    }

    /// What `pip install --user` has put under `base`.
    pub fn add_user_site(&mut self, base: &Path) {
        for version in python_folders(base) {
            self.add_site(&version.join("site-packages"));
            self.code.insert(version);
        }
    }

    /// A virtual environment's `python` is a link, and both of its ends are needed.
    fn add_program(&mut self, file: &Path) {
        let Ok(target) = file.canonicalize() else {
            return;
        };
        for programs in [file.parent(), target.parent()].into_iter().flatten() {
            self.add_programs(programs);
        }
        self.code.insert(target);
    }

    fn add_programs(&mut self, programs: &Path) {
        let Some(root) = programs.parent() else {
            return;
        };
        match programs.file_name().and_then(OsStr::to_str) {
            Some("bin" | "sbin") => self.add_root(root),
            // A version manager, whose shims start one of the versions that it keeps.
            Some("shims") if root.join("versions").is_dir() || root.join("installs").is_dir() => {
                self.code.insert(root.to_owned());
                for version in entries(&root.join("versions")) {
                    self.add_root(&version);
                }
            }
            _ => {}
        }
    }

    fn add_root(&mut self, root: &Path) {
        if !self.roots.insert(root.to_owned()) {
            return;
        }
        self.code.extend(CODE.map(|name| root.join(name)));
        let settings = text_of(&root.join("pyvenv.cfg"));
        if !settings.is_empty() || root.join("conda-meta").is_dir() {
            self.code.extend(DATA.map(|name| root.join(name)));
        }
        for (key, value) in settings.lines().filter_map(|line| line.split_once('=')) {
            if key.trim() == "home" {
                self.add_programs(value.trim().as_ref());
            }
        }
        for version in python_folders(root) {
            self.add_site(&version.join("site-packages"));
            self.add_site(&version.join("dist-packages"));
        }
    }

    /// An editable install is a line in a `.pth` file, or a small module that names its sources.
    fn add_site(&mut self, site: &Path) {
        for file in entries(site) {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            if name.ends_with(".pth") {
                let text = text_of(&file);
                let is_path = |line: &&str| !line.is_empty() && !line.starts_with('#');
                let lines = text.lines().map(str::trim).filter(is_path);
                self.add_projects(lines.map(|line| site.join(line)));
            } else if name.contains("editable") && name.ends_with(".py") {
                let text = text_of(&file);
                let quoted = text.split(['\'', '"']);
                for path in quoted.filter(|it| it.starts_with('/') && it.len() > 1) {
                    self.add_projects([path.into(), format!("{path}.py").into()]);
                }
            }
        }
    }

    fn add_projects(&mut self, paths: impl IntoIterator<Item = PathBuf>) {
        let existing = paths.into_iter().filter_map(|it| it.canonicalize().ok());
        self.projects.extend(existing);
    }
}

/// Such as `lib/python3.12`.
fn python_folders(root: &Path) -> Vec<PathBuf> {
    let is_python = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default();
        name.as_encoded_bytes().starts_with(b"python")
    };
    entries(&root.join("lib")).filter(is_python).collect()
}

/// Nothing, if the folder cannot be read.
pub fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

/// The start of a file. It is empty if that cannot be read.
fn text_of(file: &Path) -> String {
    let mut bytes = Vec::new();
    if file.is_file() {
        let opened = File::open(file);
        let _as_far_as_it_goes =
            opened.and_then(|it| it.take(MAX_READ_BYTES).read_to_end(&mut bytes));
    }
    String::from_utf8_lossy(&bytes).into_owned()
}
