//! Which files a confined process may open.

use std::fs;
use std::path::{Path, PathBuf};

use landlock::{Access, AccessFs, BitFlags, RulesetCreated, RulesetCreatedAttr, RulesetError};

use crate::LANDLOCK;

/// What any program reads. Landlock itself closes what is private in another process's `/proc`.
const SYSTEM: [&str; 13] = [
    "/bin",
    "/etc",
    "/lib",
    "/lib32",
    "/lib64",
    "/nix/store",
    "/proc",
    "/run/systemd/resolve",
    "/run/udev/data",
    "/sbin",
    "/sys",
    "/usr",
    // Often a link to somewhere else.
    "/etc/resolv.conf",
];
/// These are no part of the system, though they are inside it.
const SYSTEM_SECRETS: [&str; 7] = [
    "/etc/gshadow",
    "/etc/gshadow-",
    "/etc/labfabric",
    "/etc/shadow",
    "/etc/shadow-",
    "/etc/ssh",
    "/etc/ssl/private",
];
const HARMLESS_DEVICES: [&str; 5] = [
    "/dev/full",
    "/dev/null",
    "/dev/random",
    "/dev/urandom",
    "/dev/zero",
];

/// What it may open besides the system's own files. A folder stands for all that is in it.
#[derive(Clone, Debug, Default)]
pub struct Files {
    /// It may see the names in these.
    pub list: Vec<PathBuf>,
    /// It may read and run these.
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    /// It may open none of these, whatever the other lists say.
    pub hidden: Vec<PathBuf>,
    /// It may neither change nor replace these, whatever `write` says.
    pub fixed: Vec<PathBuf>,
}

impl Files {
    pub(crate) fn allow(
        &self,
        mut ruleset: RulesetCreated,
    ) -> Result<RulesetCreated, RulesetError> {
        let read = AccessFs::from_read(LANDLOCK);
        let write = AccessFs::from_all(LANDLOCK) & !(AccessFs::MakeChar | AccessFs::MakeBlock);
        let hidden = Vec::from_iter(self.hidden.iter().map(|path| resolve(path)));
        let mut not_system = hidden.clone();
        not_system.extend(SYSTEM_SECRETS.map(|path| resolve(path.as_ref())));
        let mut not_written = hidden.clone();
        for path in &self.fixed {
            // If it is a link, both the link and its target must stay.
            let name = path.file_name().unwrap_or_default();
            not_written.extend([resolve(path), resolve(&path.with_file_name(".")).join(name)]);
        }

        let (system, devices) = (
            SYSTEM.map(PathBuf::from),
            HARMLESS_DEVICES.map(PathBuf::from),
        );
        let mut listed = self.list.clone();
        listed.push("/dev".into());
        for (roots, access, hidden) in [
            (&system[..], read, &not_system),
            (&devices[..], write, &hidden),
            (&self.read[..], read, &hidden),
            (&self.write[..], read, &hidden),
            (&self.write[..], write, &not_written),
        ] {
            let mut whole = Vec::new();
            for root in roots.iter().filter_map(|root| root.canonicalize().ok()) {
                divide(root, hidden, &mut whole, &mut listed);
            }
            ruleset = add(ruleset, &whole, access)?;
        }
        listed.retain(|path| path.is_dir());
        add(ruleset, &listed, AccessFs::ReadDir.into())
    }

    /// Whether `path` would be open to it, if that were not hidden.
    pub fn cover(&self, path: &Path) -> bool {
        let path = resolve(path);
        let mut system = SYSTEM.iter().map(Path::new);
        let is_system = system.any(|root| path.starts_with(root))
            && !SYSTEM_SECRETS.iter().any(|it| path.starts_with(it));
        let mut roots = self.read.iter().chain(&self.write);
        is_system || roots.any(|root| path.starts_with(resolve(root)))
    }
}

fn add(
    ruleset: RulesetCreated,
    paths: &[PathBuf],
    access: BitFlags<AccessFs>,
) -> Result<RulesetCreated, RulesetError> {
    ruleset.add_rules(landlock::path_beneath_rules(paths, access))
}

/// Landlock can only allow, and a rule holds for everything beneath its folder. So a folder with
/// something hidden in it may only be listed, and each of its other entries gets a rule of its own.
fn divide(path: PathBuf, hidden: &[PathBuf], whole: &mut Vec<PathBuf>, listed: &mut Vec<PathBuf>) {
    if hidden.iter().any(|secret| path.starts_with(secret)) {
        return;
    }
    if !hidden.iter().any(|secret| secret.starts_with(&path)) {
        return whole.push(path);
    }
    for entry in fs::read_dir(&path).into_iter().flatten().flatten() {
        // A rule on a link would open whatever the link leads to.
        if entry.file_type().is_ok_and(|kind| !kind.is_symlink()) {
            divide(entry.path(), hidden, whole, listed);
        }
    }
    listed.push(path);
}

/// The path without links, as far as it exists.
pub fn resolve(path: &Path) -> PathBuf {
    path.canonicalize()
        .unwrap_or_else(|_| match (path.parent(), path.file_name()) {
            (Some(parent), Some(name)) => resolve(parent).join(name),
            _ => path.to_owned(),
        })
}
