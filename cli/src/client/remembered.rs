//! The facility that `labfabric login` remembers. The Python SDK reads the same file.

use std::env;
use std::fs::{self, DirBuilder, File};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, Path, PathBuf};

use fabric_facade::client::base_url;
use fabric_schemas::principal::Principal;
use fabric_source::Source;
use serde::{Deserialize, Serialize};

use super::Failure;
use super::staged::Staged;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Remembered {
    version: u32,
    pub endpoints: Vec<String>,
    pub ca_file: Option<PathBuf>,
    pub token: String,
    /// Whose the token was at the login.
    pub principal: Principal,
}

fn location() -> Option<PathBuf> {
    let set = |name| {
        env::var_os(name)
            .filter(|it| !it.is_empty())
            .map(PathBuf::from)
    };
    let config = set("XDG_CONFIG_HOME").or_else(|| Some(set("HOME")?.join(".config")));
    let path = set("LABFABRIC_LOGIN").or_else(|| Some(config?.join("labfabric/login.json")))?;
    path::absolute(path).ok()
}

fn write(path: &Path, bytes: &[u8]) -> Result<(), Failure> {
    // If this fails, so does what follows, with the better message.
    if let Some(folder) = path.parent() {
        let _ = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    }
    let mut staged = Staged::create_secret(path)?;
    staged.write(bytes)?;
    staged.commit()
}

impl Remembered {
    pub fn new(endpoints: Vec<String>, token: String, principal: Principal) -> Self {
        Self {
            version: VERSION,
            endpoints,
            ca_file: None,
            token,
            principal,
        }
    }

    /// Whether the token comes from the identity provider, and not from an operator.
    pub fn is_sign_in(&self) -> bool {
        self.principal.person.is_some()
    }

    pub fn load() -> Result<Option<Self>, Failure> {
        let Some(path) = location() else {
            return Ok(None);
        };
        let source = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            opened => Source::read(&path, opened)?,
        };
        // A parser's message could quote the token.
        let read = serde_json::from_str(&source.text).ok();
        let sound = read.filter(|it: &Self| it.version == VERSION && !it.endpoints.is_empty());
        sound.map(Some).ok_or_else(|| {
            let message = format!("{} is not as `labfabric login` wrote it", path.display());
            Failure::usage(
                message,
                "Run `labfabric login -e URL` again, or delete the file.",
            )
        })
    }

    /// Its token and its CA go to no other address.
    pub fn covers(&self, addresses: &[String]) -> bool {
        let own: Vec<_> = self.endpoints.iter().flat_map(|it| base_url(it)).collect();
        (addresses.iter()).all(|address| base_url(address).is_ok_and(|it| own.contains(&it)))
    }

    /// It keeps a copy of the CA, because the file that was named may be a download that will go.
    pub fn save(mut self, ca_pem: Option<&str>) -> Result<PathBuf, Failure> {
        let path = location().ok_or_else(|| {
            let message = "there is no home folder to remember the facility in";
            Failure::usage(message, "Set HOME, or name a file in LABFABRIC_LOGIN.")
        })?;
        if let Some(pem) = ca_pem {
            write(
                self.ca_file.insert(path.with_extension("ca.pem")),
                pem.as_bytes(),
            )?;
        }
        let text = serde_json::to_string_pretty(&self)
            .map_err(|error| Failure::usage(error.to_string(), "Use a path in UTF-8."))?;
        write(&path, text.as_bytes())?;
        Ok(path)
    }

    pub fn forget() -> Result<(), Failure> {
        let files = location().map(|path| [path.with_extension("ca.pem"), path]);
        for file in files.into_iter().flatten().filter(|it| it.exists()) {
            fs::remove_file(&file).map_err(|error| {
                Failure::usage(
                    format!("cannot delete {}: {error}", file.display()),
                    "Delete it.",
                )
            })?;
        }
        Ok(())
    }
}
