//! What both kinds of configuration file have in common.

use std::fs::File;
use std::net::{Ipv6Addr, SocketAddr};
use std::num::NonZeroU16;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use crate::{Discovery, Mistake, Source};

pub(crate) const MAX_SEEDS: usize = 64;

/// The shapes that the schemas state. The checks below are stricter.
pub(crate) const PATH: &str = r"^[^~\s](.*\S)?$";
pub(crate) const IP_AND_PORT: &str = r"^([0-9.]+|\[.+\]):[0-9]{1,5}$";
pub(crate) const HOST_AND_PORT: &str = r"^([A-Za-z0-9._-]+|\[.+\]):[0-9]{1,5}$";

pub(crate) struct ConfigFile {
    pub source: Arc<Source>,
    /// Relative paths start here, wherever the process was started.
    pub folder: PathBuf,
}

impl ConfigFile {
    pub fn open(path: &Path) -> Result<Self, Mistake> {
        Self::new(path, Source::read(path, File::open(path))?)
    }

    pub fn new(path: &Path, source: Source) -> Result<Self, Mistake> {
        let source = Arc::new(source);
        let mut folder = path::absolute(path).map_err(|error| source.mistake(error))?;
        folder.pop();
        Ok(Self { source, folder })
    }

    /// The path that is `written` at `keys`.
    pub fn path(&self, keys: &[&str], written: &str) -> Result<PathBuf, Mistake> {
        let problem = if written.is_empty() {
            "the path is empty"
        } else if written.starts_with('~') {
            "`~` means nothing in this file"
        } else if written.trim() != written {
            "the path begins or ends with a space"
        } else {
            return Ok(self.folder.join(written));
        };
        let message = format!("{problem}; write an absolute path, or one relative to this file");
        Err(self.source.mistake_at(keys, message))
    }

    /// The file that is named at `keys`. If it is missing, the mistake is in this one.
    pub fn named_file(&self, keys: &[&str], written: &str) -> Result<Source, Mistake> {
        let path = self.path(keys, written)?;
        let opened = File::open(&path).map_err(|error| {
            let message = format!("cannot open {}: {error}", path.display());
            self.source.mistake_at(keys, message)
        })?;
        Source::read(&path, Ok(opened))
    }

    /// The address to listen on that is `written` at `keys`, or else `default`.
    pub fn listen(
        &self,
        keys: &[&str],
        written: Option<&str>,
        default: &str,
    ) -> Result<SocketAddr, Mistake> {
        let written = written.unwrap_or(default);
        let address = written.parse().ok();
        address
            .filter(|a: &SocketAddr| a.port() != 0)
            .ok_or_else(|| {
                let message = format!(
                    "{written:?} is no address to listen on; write an IP address and a port \
                 from 1 to 65535, such as {default:?}"
                );
                self.source.mistake_at(keys, message)
            })
    }

    pub fn check_discovery(&self, discovery: &Discovery) -> Result<(), Mistake> {
        if discovery.seeds.len() > MAX_SEEDS {
            let message = format!("there are more than {MAX_SEEDS} seeds; list only the members");
            return Err(self.source.mistake_at(&["discovery", "seeds"], message));
        }
        for (index, seed) in discovery.seeds.iter().enumerate() {
            let keys = ["discovery", "seeds", &index.to_string()];
            check_host_port(seed).map_err(|message| self.source.mistake_at(&keys, message))?;
        }
        Ok(())
    }
}

/// Whether `text` is a `host:port` that another machine could dial. No name is looked up.
pub fn check_host_port(text: &str) -> Result<(), String> {
    let is_host = |host: &str| match host.strip_prefix('[').and_then(|h| h.strip_suffix(']')) {
        Some(ip) => ip.parse::<Ipv6Addr>().is_ok_and(|ip| !ip.is_unspecified()),
        None => {
            let allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
            (1..=253).contains(&host.len()) && host.chars().all(allowed) && host != "0.0.0.0"
        }
    };
    match text.rsplit_once(':') {
        Some((host, port)) if is_host(host) && port.parse::<NonZeroU16>().is_ok() => Ok(()),
        _ => Err(format!(
            "{text:?} is no address to dial; write a host and a port, such as \"c1.lab.example:7401\""
        )),
    }
}
