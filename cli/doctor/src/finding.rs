//! What a check found. Whatever is not in order comes with what to do about it.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    Config,
    Ports,
    Certificates,
    Clocks,
    Disks,
    Links,
    Multicast,
    Serial,
    Quorum,
    Alarms,
    Outputs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// Doctor lacked the means to tell.
    Unchecked,
    /// It works today.
    Warning,
    /// It does not work, or breaks a promise.
    Problem,
}

impl Level {
    /// The worst level among `findings`. What could not be checked counts as in order.
    pub fn overall(findings: &[Finding]) -> Self {
        let levels = findings.iter().map(|finding| finding.level);
        let faults = levels.filter(|level| *level > Self::Unchecked);
        faults.max().unwrap_or(Self::Ok)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub check: Check,
    pub level: Level,
    pub message: String,
    pub remedy: Option<String>,
}

impl Check {
    pub fn ok(self, message: impl ToString) -> Finding {
        Finding {
            check: self,
            level: Level::Ok,
            message: message.to_string(),
            remedy: None,
        }
    }

    pub fn unchecked(self, message: impl ToString, remedy: impl ToString) -> Finding {
        self.found(Level::Unchecked, message, remedy)
    }

    pub fn warning(self, message: impl ToString, remedy: impl ToString) -> Finding {
        self.found(Level::Warning, message, remedy)
    }

    pub fn problem(self, message: impl ToString, remedy: impl ToString) -> Finding {
        self.found(Level::Problem, message, remedy)
    }

    pub fn found(self, level: Level, message: impl ToString, remedy: impl ToString) -> Finding {
        Finding {
            level,
            remedy: Some(remedy.to_string()),
            ..self.ok(message)
        }
    }
}
