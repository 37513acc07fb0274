//! Where an index is: a folder, or any static web host.

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use fabric_schemas::json;
use fabric_source::Mistake;
use serde_json::Value;

const MAX_FILE_BYTES: usize = 64 * 1024 * 1024;
const PATIENCE: Duration = Duration::from_secs(20);

pub enum Location {
    Folder(PathBuf),
    Web(String, reqwest::Client),
}

impl Location {
    pub fn new(named: &str) -> Result<Self, Mistake> {
        if !named.starts_with("http://") && !named.starts_with("https://") {
            return Ok(Self::Folder(named.into()));
        }
        #[allow(deprecated, reason = "ring is the one provider of the whole tree")]
        let _already_installed = rustls::crypto::ring::default_provider().install_default();
        let client = reqwest::Client::builder().timeout(PATIENCE).build();
        let client = client.map_err(|error| Mistake::new(named, error))?;
        Ok(Self::Web(named.trim_end_matches('/').to_owned(), client))
    }

    pub fn mistake(&self, path: &str, why: impl std::fmt::Display) -> Mistake {
        let path = json::abridge(path, 200);
        match self {
            Self::Folder(folder) => Mistake::new(folder.join(path).display(), why),
            Self::Web(base, _) => Mistake::new(format!("{base}/{path}"), why),
        }
    }

    /// `path` may come from the index itself, so one that leads out of the index is refused.
    pub async fn read(&self, path: &str) -> Result<Vec<u8>, Mistake> {
        let is_plain = |part: &str| {
            !part.is_empty()
                && !part.starts_with('.')
                && part
                    .bytes()
                    .all(|it| it.is_ascii_alphanumeric() || b"._-".contains(&it))
        };
        if !path.split('/').all(is_plain) {
            return Err(self.mistake("index.json", "it names a file outside the index"));
        }
        let bytes = self
            .fetch(path)
            .await
            .map_err(|why| self.mistake(path, why))?;
        match bytes.len() > MAX_FILE_BYTES {
            true => Err(self.mistake(path, format!("it is over {} MiB", MAX_FILE_BYTES >> 20))),
            false => Ok(bytes),
        }
    }

    pub async fn read_json(&self, path: &str) -> Result<Value, Mistake> {
        json::parse(&self.read(path).await?).map_err(|why| self.mistake(path, why))
    }

    async fn fetch(&self, path: &str) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
        let mut bytes = Vec::new();
        match self {
            Self::Folder(folder) => {
                let file = std::fs::File::open(folder.join(path))?;
                file.take(MAX_FILE_BYTES as u64 + 1)
                    .read_to_end(&mut bytes)?;
            }
            Self::Web(base, client) => {
                let mut response = client
                    .get(format!("{base}/{path}"))
                    .send()
                    .await?
                    .error_for_status()?;
                while bytes.len() <= MAX_FILE_BYTES
                    && let Some(chunk) = response.chunk().await?
                {
                    bytes.extend_from_slice(&chunk);
                }
            }
        }
        Ok(bytes)
    }
}
