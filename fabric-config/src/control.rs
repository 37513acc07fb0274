//! A control member's file.

use std::fmt;
use std::fs::File;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};

use schemars::{JsonSchema, Schema, schema_for};
use serde::Deserialize;

use crate::file::{ConfigFile, HOST_AND_PORT, IP_AND_PORT, PATH};
use crate::history::{HistoryLimits, MemberHistoryTable};
use crate::{Discovery, Mistake, SignInConfig, SignInTable, Source, VERSION, check_host_port};

#[derive(Clone, Debug)]
pub struct ControlConfig {
    pub data_dir: PathBuf,
    pub api: ApiConfig,
    /// Where benches and other members reach this one.
    pub link_listen: SocketAddr,
    /// The `host:port` that others dial. Always given if `link_listen` is every interface.
    pub advertise: Option<String>,
    pub discovery: Discovery,
    pub history: HistoryLimits,
    pub sign_in: Option<SignInConfig>,
}

#[derive(Clone, Debug)]
pub struct ApiConfig {
    /// On loopback, unless there is `tls`.
    pub listen: SocketAddr,
    pub tls: Option<TlsConfig>,
    pub allowed_hosts: Vec<String>,
    pub allowed_origins: Vec<String>,
}

#[derive(Clone)]
pub struct TlsConfig {
    pub certificate_pem: String,
    pub key_pem: String,
    certificate_file: PathBuf,
    key_file: PathBuf,
}

impl TlsConfig {
    /// What its two files hold now.
    pub fn read_again(&self) -> Result<Self, Mistake> {
        let read = |path: &Path| Source::read(path, File::open(path)).map(|it| it.text);
        Ok(Self {
            certificate_pem: read(&self.certificate_file)?,
            key_pem: read(&self.key_file)?,
            ..self.clone()
        })
    }
}

impl fmt::Debug for TlsConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TlsConfig").finish_non_exhaustive()
    }
}

/// The TOML file that `labfabric control` reads.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Control member configuration")]
struct ControlFile {
    /// Absolute, or from the folder of this file.
    #[schemars(pattern(PATH))]
    data_dir: String,
    #[serde(default)]
    api: ApiTable,
    #[serde(default)]
    link: LinkTable,
    #[serde(default)]
    discovery: Discovery,
    #[serde(default)]
    history: MemberHistoryTable,
    sign_in: Option<SignInTable>,
}

/// Where clients connect.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, `[api]`")]
struct ApiTable {
    /// An IP address and a port. On loopback, unless there is `tls`.
    #[schemars(pattern(IP_AND_PORT), extend("default" = ControlConfig::DEFAULT_API))]
    listen: Option<String>,
    tls: Option<TlsTable>,
    #[schemars(inner(pattern(r"^[A-Za-z0-9._:\[\]-]+$")))]
    allowed_hosts: Vec<String>,
    #[schemars(inner(pattern(r"^https?://[A-Za-z0-9._:\[\]-]+$")))]
    allowed_origins: Vec<String>,
}

/// Two PEM files. Each path is absolute, or from the folder of this file.
#[derive(Deserialize, JsonSchema)]
#[serde(
    deny_unknown_fields,
    expecting = "a table with `certificate` and `key`"
)]
struct TlsTable {
    #[schemars(pattern(PATH))]
    certificate: String,
    #[schemars(pattern(PATH))]
    key: String,
}

/// Where benches and other members connect.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, `[link]`")]
struct LinkTable {
    /// An IP address and a port.
    #[schemars(pattern(IP_AND_PORT), extend("default" = ControlConfig::DEFAULT_LINK))]
    listen: Option<String>,
    /// What they dial. Needed when `listen` is every interface.
    #[schemars(pattern(HOST_AND_PORT))]
    advertise: Option<String>,
}

impl ControlConfig {
    pub const DEFAULT_API: &str = "127.0.0.1:7400";
    pub const DEFAULT_LINK: &str = "127.0.0.1:7401";

    /// The origins at which a browser can reach the API, which has bound `port`. The best is first.
    pub fn api_urls(&self, port: u16) -> Vec<String> {
        const MOST: usize = 8;
        let scheme = if self.api.tls.is_some() {
            "https"
        } else {
            "http"
        };
        // Without TLS, a name belongs to a proxy in front of this member.
        let names = self
            .api
            .allowed_hosts
            .iter()
            .filter(|_| self.api.tls.is_some());
        let has_port = |name: &str| name.contains(':') && !name.ends_with(']');
        let with_port = names.map(|name| match has_port(name) {
            true => name.clone(),
            false => format!("{name}:{port}"),
        });
        let mut hosts: Vec<_> = with_port.collect();
        let advertised = self
            .advertise
            .as_ref()
            .and_then(|it| it.parse::<SocketAddr>().ok());
        let ip = match self.api.listen.ip() {
            ip if ip.is_unspecified() => advertised.unwrap_or(self.link_listen).ip(),
            ip => ip,
        };
        if !ip.is_unspecified() {
            hosts.push(SocketAddr::new(ip, port).to_string());
        }
        if ip == Ipv4Addr::LOCALHOST || ip == Ipv6Addr::LOCALHOST {
            hosts.push(format!("localhost:{port}"));
        }
        // A browser leaves the usual port out of an origin.
        let usual = if self.api.tls.is_some() {
            ":443"
        } else {
            ":80"
        };
        let url =
            |host: &String| format!("{scheme}://{}", host.trim_end_matches(usual)).to_lowercase();
        hosts.iter().take(MOST).map(url).collect()
    }

    /// The JSON Schema of its file, without the `version` key.
    pub fn schema() -> Schema {
        schema_for!(ControlFile)
    }

    pub fn load(path: &Path) -> Result<Self, Mistake> {
        let file = ConfigFile::open(path)?;
        let written: ControlFile = file.source.parse_versioned(VERSION)?;
        let data_dir = file.path(&["data_dir"], &written.data_dir)?;
        let api = written.api.check(&file)?;

        let LinkTable { listen, advertise } = written.link;
        let at_link = |key, message: &str| file.source.mistake_at(&["link", key], message);
        let link_listen =
            file.listen(&["link", "listen"], listen.as_deref(), Self::DEFAULT_LINK)?;
        if link_listen == api.listen {
            let message = format!("the API already listens on {link_listen}; choose another port");
            return Err(at_link("listen", &message));
        }
        match &advertise {
            Some(address) => check_host_port(address).map_err(|why| at_link("advertise", &why))?,
            None if link_listen.ip().is_unspecified() => {
                let message = format!(
                    "nobody can dial {link_listen}; add `advertise = \"THIS-HOST:{}\"`",
                    link_listen.port()
                );
                return Err(at_link("listen", &message));
            }
            None => {}
        }
        file.check_discovery(&written.discovery)?;
        Ok(Self {
            data_dir,
            api,
            link_listen,
            advertise,
            discovery: written.discovery,
            history: written.history.check(&file)?,
            sign_in: written.sign_in.map(|it| it.check(&file)).transpose()?,
        })
    }
}

impl ApiTable {
    fn check(self, file: &ConfigFile) -> Result<ApiConfig, Mistake> {
        let at = |key, message: String| file.source.mistake_at(&["api", key], message);
        let default = ControlConfig::DEFAULT_API;
        let listen = file.listen(&["api", "listen"], self.listen.as_deref(), default)?;
        if self.tls.is_none() && !listen.ip().is_loopback() {
            let message = format!(
                "{listen} is off loopback, where tokens would travel in the clear; add `[api.tls]` \
                 with `certificate` and `key`, or listen on {default:?}"
            );
            return Err(at("listen", message));
        }
        let is_host = |text: &str| {
            let allowed = |c: char| c.is_ascii_alphanumeric() || "-._:[]".contains(c);
            !text.is_empty() && text.chars().all(allowed)
        };
        if let Some(host) = self.allowed_hosts.iter().find(|host| !is_host(host)) {
            let message = format!("{host:?} is no host name; write one such as \"c1.lab.example\"");
            return Err(at("allowed_hosts", message));
        }
        let is_origin = |text: &str| {
            let host = text.strip_prefix("https://");
            host.or(text.strip_prefix("http://")).is_some_and(is_host)
        };
        if let Some(origin) = self.allowed_origins.iter().find(|text| !is_origin(text)) {
            let message = format!(
                "{origin:?} is no origin; write a scheme and a host with no path, such as \
                 \"https://console.lab.example\""
            );
            return Err(at("allowed_origins", message));
        }
        Ok(ApiConfig {
            listen,
            tls: self.tls.map(|tls| tls.load(file)).transpose()?,
            allowed_hosts: self.allowed_hosts,
            allowed_origins: self.allowed_origins,
        })
    }
}

impl TlsTable {
    fn load(&self, file: &ConfigFile) -> Result<TlsConfig, Mistake> {
        let pem = |key, written: &str, label: &str| {
            let keys = ["api", "tls", key];
            let Source { name, text } = file.named_file(&keys, written)?;
            if text.contains(&format!("{label}-----")) {
                return Ok(text);
            }
            let message = format!("{name} holds no `{label}` block; name the {key} in PEM form");
            Err(file.source.mistake_at(&keys, message))
        };
        Ok(TlsConfig {
            certificate_pem: pem("certificate", &self.certificate, "CERTIFICATE")?,
            key_pem: pem("key", &self.key, "PRIVATE KEY")?,
            certificate_file: file.path(&["api", "tls", "certificate"], &self.certificate)?,
            key_file: file.path(&["api", "tls", "key"], &self.key)?,
        })
    }
}
