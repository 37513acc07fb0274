//! The alarms of a facility that is starting. One may keep it from ever being ready.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use fabric_facade::client::Client;
use fabric_facade::methods::GetStatus;
use fabric_schemas::alarm::{AlarmKind, AlarmStatus};
use fabric_schemas::{MhsError, Name};
use tokio::time::{sleep, timeout};

const LOOK_EVERY: Duration = Duration::from_secs(1);
const ANSWER_WITHIN: Duration = Duration::from_secs(5);

/// Is given an alarm, and the URL of the member that showed it.
pub type Tell<'a> = &'a (dyn Fn(&AlarmStatus, &str) + Sync);

pub struct AlarmWatch<'a> {
    /// Each member's URL, and a client of that member alone.
    members: Vec<(String, Client)>,
    tell: Tell<'a>,
    told: BTreeSet<(Name, AlarmKind)>,
    is_raised: bool,
}

impl<'a> AlarmWatch<'a> {
    pub fn new(
        urls: impl Iterator<Item = String>,
        operator_token: &str,
        tell: Tell<'a>,
    ) -> Result<Self, MhsError> {
        let mut members = Vec::new();
        for url in urls {
            let client = Client::new([&url], Some(operator_token), None)?;
            members.push((url, client));
        }
        Ok(Self {
            members,
            tell,
            told: BTreeSet::new(),
            is_raised: false,
        })
    }

    /// Whether the latest look found an alarm that can keep a process from being ready.
    pub fn is_raised(&self) -> bool {
        self.is_raised
    }

    /// Asks every member, and tells of each process's first alarm of each kind.
    pub async fn look(&mut self) {
        let mut is_raised = false;
        for (url, client) in &self.members {
            let Ok(Ok(status)) = timeout(ANSWER_WITHIN, client.send(GetStatus {})).await else {
                continue;
            };
            // A bench is offline until it has been started.
            for alarm in (status.alarms.iter()).filter(|it| it.kind != AlarmKind::Offline) {
                is_raised |= alarm.kind.is_about_integrity() || alarm.kind == AlarmKind::Clock;
                if self.told.insert((alarm.process.clone(), alarm.kind)) {
                    (self.tell)(alarm, url);
                }
            }
        }
        self.is_raised = is_raised;
    }

    pub async fn keep_looking(&mut self) -> Infallible {
        loop {
            sleep(LOOK_EVERY).await;
            self.look().await;
        }
    }
}
