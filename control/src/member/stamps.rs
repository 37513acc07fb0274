//! The runtime of the [`Stamper`], which exists only while this member leads. Nothing waits for it.

use std::convert::Infallible;
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use fabric_config::settings::TimeStamps;
use fabric_control_core::stamps::Stamper;
use fabric_control_core::state::{Change, Maintenance, Proposal};
use fabric_evidence::{TIME_STAMPED, TimeStamped};
use fabric_schemas::alarm::Alarm;
use fabric_schemas::ids::random_bytes;
use fabric_schemas::{Code, Digest, MhsError};
use fabric_timestamp::{MAX_ANSWER_BYTES, Request, Roots};
use parking_lot::Mutex;
use reqwest::Url;
use reqwest::header::CONTENT_TYPE;
use tokio::time::{Instant, sleep};

use super::recorder::{Recorder, with_context};
use crate::cluster::Cluster;

const LOOK_EVERY: Duration = Duration::from_millis(500);
const ANSWER_WITHIN: Duration = Duration::from_secs(10);

type Failure = Box<dyn Error + Send + Sync>;

/// An RFC 3161 authority, reached over HTTP.
pub struct Authority {
    url: Url,
    roots: Option<Roots>,
}

impl Authority {
    /// Refuses settings that could never work, or that should not stand in the record.
    pub fn of(settings: &TimeStamps) -> Result<Self, MhsError> {
        let refuse = |why: &str| MhsError::new(Code::InvalidParams, format!("time_stamps.{why}"));
        let url = Url::parse(&settings.url).ok();
        let url = url.filter(|it| ["http", "https"].contains(&it.scheme()));
        let url = url.ok_or_else(|| refuse("url must begin with https:// or http://"))?;
        if !url.username().is_empty() || url.password().is_some() || url.query().is_some() {
            return Err(refuse(
                "url may hold no password and no query, because it stands in the record",
            ));
        }
        let roots = settings.root_pem.as_deref().map(Roots::from_pem);
        let roots = roots.transpose();
        let roots = roots.map_err(|error| refuse(&format!("root_pem: {error}")))?;
        Ok(Self { url, roots })
    }

    async fn stamp(&self, digest: Digest) -> Result<Vec<u8>, Failure> {
        let request = Request::new(digest, random_bytes());
        let client = fabric_notify::http_client(&self.url, None)?;
        let posted = (client.post(self.url.clone()).timeout(ANSWER_WITHIN))
            .header(CONTENT_TYPE, "application/timestamp-query")
            .body(request.to_der()?);
        let mut response = posted.send().await?;
        if !response.status().is_success() {
            return Err(format!("the authority answered {}", response.status()).into());
        }
        let mut answer = Vec::new();
        while let Some(chunk) = response.chunk().await? {
            answer.extend_from_slice(&chunk);
            if answer.len() > MAX_ANSWER_BYTES {
                return Err(format!("the answer is over {MAX_ANSWER_BYTES} bytes").into());
            }
        }
        Ok(request.accept(&answer, self.roots.as_ref())?)
    }
}

/// `outage` has the alarm about the authority, while there is one.
pub async fn keep_stamping(cluster: &Arc<Cluster>, outage: &Mutex<Option<Alarm>>) -> Infallible {
    let settings = || cluster.state().facility?.settings.time_stamps.clone();
    loop {
        let current = settings();
        let changed = async {
            while settings() == current {
                sleep(LOOK_EVERY).await;
            }
        };
        match &current {
            None => changed.await,
            Some(current) => tokio::select! {
                () = changed => {}
                never = follow(cluster, current, outage) => match never {},
            },
        }
        *outage.lock() = None;
    }
}

async fn follow(
    cluster: &Arc<Cluster>,
    settings: &TimeStamps,
    outage: &Mutex<Option<Alarm>>,
) -> Infallible {
    let (recorder, seed) = (Recorder::new(cluster.clone()), random_bytes());
    let (period, seed) = (settings.every_s.length(), u64::from_le_bytes(seed));
    let mut stamper = with_context(cluster, |cx| Stamper::new(period, seed, cx));
    loop {
        *outage.lock() = stamper.alarm(Instant::now().into_std());
        sleep(LOOK_EVERY).await;
        let Some(head) = with_context(cluster, |cx| stamper.due(cx)) else {
            continue;
        };
        let stamped = async {
            let token = Authority::of(settings)?.stamp(head.digest).await?;
            let input = TimeStamped::new(head, &token);
            let receipt = recorder.receipt(&recorder.own_principal(), TIME_STAMPED, input);
            let change = Change::Maintenance(Maintenance::Stamp(head.seq));
            cluster.write(&Proposal::recorded(change, &receipt)).await?;
            Ok::<(), Failure>(())
        };
        let stamped = stamped.await.map_err(|error| with_root_cause(&*error));
        if let Err(cause) = &stamped {
            tracing::warn!(cause, "the record was not time-stamped");
        }
        stamper.answered(stamped, Instant::now().into_std());
    }
}

/// An HTTP client's own message says only that the request failed.
fn with_root_cause(error: &(dyn Error + 'static)) -> String {
    let root = std::iter::successors(error.source(), |&it| it.source()).last();
    match root.filter(|_| error.is::<reqwest::Error>()) {
        Some(root) => format!("{error}: {root}"),
        None => error.to_string(),
    }
}
