//! How an adapter's process is started: its program, its environment and its sandbox.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::{env, io};

use fabric_confine::installation::Installations;
use fabric_confine::{Error, Files, Sandbox, resolve};
use tempfile::TempDir;
use tokio::process::Command;

use super::permissions::Grants;
use super::{Settings, secrets, signature};
use crate::Site;
use crate::child::{self, Child};
use crate::origin::Origin;

/// What any program needs of the bench's environment.
const ALWAYS_PASSED: [&str; 3] = ["PATH", "LANG", "TZ"];
/// If one of these is passed on, the folders in it can be read.
const SEARCH_PATHS: [&str; 2] = ["PYTHONPATH", "LD_LIBRARY_PATH"];
const PYTHON_VARIABLE: &str = "LABFABRIC_PYTHON";
/// The system replaces these while an adapter runs.
const RESOLVER_FILES: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];

type Environment = BTreeMap<String, OsString>;

/// A process that is ready to start.
pub struct Launch {
    command: Command,
    /// With its home and temporary folder. None if the bench's file waives confinement.
    sandbox: Option<(Sandbox, TempDir)>,
    replaceable: Replaceable,
}

pub struct Started {
    pub child: Child,
    pub not_enforced: Vec<&'static str>,
    pub replaceable: Replaceable,
}

/// Which files had the names of an adapter's devices at its start. A permission holds for the file
/// and not for its name, so a port that was plugged in again is closed to the running process.
#[derive(Default, PartialEq)]
pub struct Replaceable(Vec<Option<(u64, i64)>>);

impl Replaceable {
    pub fn now(settings: &Settings, origin: &Origin, site: &Site) -> Self {
        match origin.folder() {
            Ok(folder) if !site.is_unconfined => {
                Self::of(&settings.permissions.grants(folder, site.address.as_ref()))
            }
            _ => Self::default(),
        }
    }

    fn of(grants: &Grants) -> Self {
        let resolver = RESOLVER_FILES.map(PathBuf::from);
        let resolver = resolver.iter().filter(|_| grants.network.udp);
        let identity = |path: &PathBuf| {
            let file = path.metadata().ok().filter(|it| !it.is_dir())?;
            Some((file.ino(), file.ctime()))
        };
        Self(
            grants
                .devices
                .iter()
                .chain(resolver)
                .map(identity)
                .collect(),
        )
    }
}

impl Launch {
    /// It blocks.
    pub fn prepare(settings: &Settings, origin: &Origin, site: &Site) -> Result<Self, String> {
        let folder = origin.folder()?;
        let (name, arguments) = settings.command.split_first().ok_or("no command")?;
        let program = find_program(name, folder)?;
        let mut environment = environment(settings, site)?;
        let replaceable = Replaceable::now(settings, origin, site);
        let (mut command, sandbox) = if site.is_unconfined {
            (Command::new(&program), None)
        } else {
            let scratch = scratch_folder()?;
            let (mut grants, interpreter) = grants(settings, origin, site)?;
            hide_secrets(&mut grants.files, settings, folder, site);
            grants.files.read.extend(interpreter);
            grants.files.write.push(scratch.path().into());
            for name in ["HOME", "TMPDIR"] {
                (environment.entry(name.into())).or_insert_with(|| scratch.path().into());
            }
            // Python would look for the user's packages in that empty home.
            if let Some(base) = user_base() {
                environment.insert("PYTHONUSERBASE".into(), base.into());
            }
            let sandbox = Sandbox::new(&grants.files, &grants.network).map_err(not_started)?;
            (Sandbox::command(&program), Some((sandbox, scratch)))
        };
        command.args(arguments).current_dir(folder);
        command.env_clear().envs(environment);
        child::connect_pipes(&mut command);
        Ok(Self {
            command,
            sandbox,
            replaceable,
        })
    }

    /// `name` marks what it logs.
    pub fn start(mut self, name: String, site: &Site) -> Result<Started, String> {
        let (process, not_enforced, scratch) = match self.sandbox {
            Some((sandbox, scratch)) => {
                let confined = sandbox.spawn(&mut self.command).map_err(not_started)?;
                (confined.process, confined.not_enforced, Some(scratch))
            }
            None => (self.command.spawn().map_err(not_run)?, Vec::new(), None),
        };
        Ok(Started {
            child: Child::attend(process, scratch, name, site).map_err(not_run)?,
            not_enforced,
            replaceable: self.replaceable,
        })
    }
}

fn not_run(error: io::Error) -> String {
    format!("its adapter's command cannot be run: {error}")
}

fn not_started(error: Error) -> String {
    match error {
        Error::Io(error) => not_run(error),
        Error::Unsupported(why) => format!(
            "its adapter cannot be confined on this machine: {why}. To let it run with all of \
             the bench's rights, write `confined = false` in its `[[device]]`, or pass \
             `--unconfined`"
        ),
    }
}

fn search_path() -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".into());
    env::split_paths(&path).collect()
}

fn find_program(name: &str, folder: &Path) -> Result<PathBuf, String> {
    let chosen = env::var(PYTHON_VARIABLE).ok();
    let (name, base) = match &chosen {
        Some(python) if name == "python3" && !python.is_empty() => {
            (python.as_str(), env::current_dir().map_err(not_run)?)
        }
        _ => (name, folder.to_owned()),
    };
    let folders = match name.contains('/') {
        true => vec![base],
        false => search_path(),
    };
    let is_program = |path: &PathBuf| {
        (path.metadata()).is_ok_and(|file| file.is_file() && file.mode() & 0o111 != 0)
    };
    let mut candidates = folders.iter().map(|it| folder.join(it).join(name));
    (candidates.find(is_program))
        .ok_or_else(|| format!("its adapter's command cannot be run: there is no program {name:?}"))
}

fn environment(settings: &Settings, site: &Site) -> Result<Environment, String> {
    let permitted = settings.permissions.environment.iter().map(String::as_str);
    let passed = permitted.chain(ALWAYS_PASSED);
    let passed = passed.filter(|name| !site.secrets.variables.iter().any(|it| it == name));
    let mut environment: Environment = passed
        .filter_map(|name| Some((name.to_owned(), env::var_os(name)?)))
        .collect();
    let mut set = |name: &str, value: OsString| environment.insert(name.to_owned(), value);
    if let Some((user, secret)) = site.credentials.login()? {
        set("LABFABRIC_USER", user.into());
        set("LABFABRIC_SECRET", secret.into());
    }
    if let Some(address) = &site.address {
        set("LABFABRIC_ADDRESS", address.to_string().into());
    }
    if let Some(file) = &site.credentials.ca_file {
        set("LABFABRIC_CA_FILE", resolve(file).into());
    }
    Ok(environment)
}

fn user_base() -> Option<PathBuf> {
    let named = env::var_os("PYTHONUSERBASE").map(PathBuf::from);
    named.or_else(|| Some(env::home_dir()?.join(".local")))
}

fn scratch_folder() -> Result<TempDir, String> {
    let mut builder = tempfile::Builder::new();
    builder.prefix("labfabric-adapter-");
    builder.permissions(Permissions::from_mode(0o700));
    (builder.tempdir()).map_err(|error| format!("its adapter gets no temporary folder: {error}"))
}

fn installations(settings: &Settings, folder: &Path) -> Installations {
    let program = settings.command.first();
    let program = program.and_then(|name| find_program(name, folder).ok());
    let mut found = Installations::of(&program.unwrap_or_default(), folder, &search_path());
    if let Some(base) = user_base() {
        found.add_user_site(&base);
    }
    found
}

/// What it may reach, and apart from that its interpreter's files, which are too many to search.
fn grants(
    settings: &Settings,
    origin: &Origin,
    site: &Site,
) -> Result<(Grants, Vec<PathBuf>), String> {
    let (folder, permissions) = (origin.folder()?, &settings.permissions);
    let mut grants = permissions.grants(folder, site.address.as_ref());
    let files = &mut grants.files;
    files.write.extend(grants.devices.iter().cloned());
    files.list.push(folder.to_owned());
    // A later `add` signs whatever it finds in these.
    files.fixed.push(origin.file()?.to_owned());
    (files.fixed).extend(settings.files.iter().map(|name| folder.join(name)));
    files.read.extend(files.fixed.iter().cloned());
    files.fixed.push(signature::path_of(origin)?);
    files.read.extend(site.credentials.ca_file.clone());
    let searched = permissions.environment.iter();
    let searched = searched.filter(|name| SEARCH_PATHS.contains(&name.as_str()));
    for value in searched.filter_map(env::var_os) {
        (files.read).extend(env::split_paths(&value).map(|it| folder.join(it)));
    }
    let installed = installations(settings, folder);
    files.read.extend(installed.projects);
    Ok((grants, installed.code.into_iter().collect()))
}

/// Those of the site's `secrets` that the adapter's permissions would otherwise give it.
pub fn withheld(settings: &Settings, origin: &Origin, site: &Site) -> Vec<String> {
    let Ok((Grants { mut files, .. }, interpreter)) = grants(settings, origin, site) else {
        return Vec::new();
    };
    files.read.extend(interpreter);
    let paths = site.secrets.paths.iter().filter(|it| files.cover(it));
    let variables = site.secrets.variables.iter();
    let variables = variables.filter(|it| settings.permissions.environment.contains(it));
    let paths = paths.map(|it| it.display().to_string());
    paths.chain(variables.cloned()).collect()
}

fn hide_secrets(files: &mut Files, settings: &Settings, folder: &Path, site: &Site) {
    let open = Vec::from_iter(files.read.iter().chain(&files.write).map(|it| resolve(it)));
    let mut hidden = secrets::find(&[&open[..], &site.secrets.paths[..]].concat(), &open);
    // A key that the manifest names is the adapter's own, such as one for TLS. A `*` names none.
    let named = settings.files.iter().map(|name| folder.join(name));
    let named = named.chain(settings.permissions.named_paths(folder));
    let named = Vec::from_iter(named.map(|it| resolve(&it)));
    hidden.extend(secrets::keys_in(folder).filter(|key| !named.contains(&resolve(key))));
    if let Some(own) = site.credentials.secret_file.as_deref().map(resolve) {
        hidden.retain(|it| resolve(it) != own);
    }
    hidden.extend(site.secrets.paths.iter().cloned());
    hidden.sort();
    hidden.dedup();
    files.hidden = hidden;
}
