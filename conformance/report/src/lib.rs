//! A conformance report (chapter 01): what was tested, what came of it, and the level that follows.

mod cases;

use std::fmt;

use fabric_schemas::{Digest, MHS_VERSION, Timestamp, json, published};
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::cases::{Case, cases};

pub const REPORT_VERSION: &str = "1.0.0";
/// A changed or added test raises it.
pub const SUITE_VERSION: &str = "1.0.0";
/// Stands beside every claim.
pub const DISCLAIMER: &str = "A conformance level is the result of behavioural tests, and is no safety certification. MHS.SAFETY.NOT_CERTIFIED: keep an independent hardware emergency stop.";
const SUITE: &str = "labfabric";
const MAX_REPORT_BYTES: usize = 256 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Level {
    CL0,
    CL1,
    CL2,
    CL3,
    CL4,
    CL5,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Profile {
    #[serde(rename = "MHS-Device")]
    Device,
    #[serde(rename = "MHS-Sim")]
    Sim,
    #[serde(rename = "MHS-Bridge")]
    Bridge,
    #[serde(rename = "MHS-Host")]
    Host,
    #[serde(rename = "MHS-Registry")]
    Registry,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Pass,
    Fail,
    Warn,
    Skip,
}

macro_rules! display_as_on_the_wire {
    ($($name:ident),*) => {$(
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}
display_as_on_the_wire!(Level, Profile, Verdict);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Test {
    pub id: String,
    #[serde(default)]
    pub name: String,
    pub status: Verdict,
    /// False if the subject has nothing to test it on, or if it only measures.
    #[serde(default = "Test::is_required_unless_stated")]
    pub required: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub level: Option<Level>,
    #[serde(default)]
    pub duration_ms: f64,
    #[serde(default)]
    pub detail: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub evidence: Option<Value>,
}

impl Test {
    fn is_required_unless_stated() -> bool {
        true
    }

    pub fn applies(&self) -> bool {
        self.required || self.status != Verdict::Skip
    }

    /// A failure counts even where the test was optional (CON-007).
    pub fn blocks(&self) -> bool {
        self.status == Verdict::Fail || self.required && self.status != Verdict::Pass
    }
}

/// The highest level, up to `claimed`, below every test that blocks. None: not even CL0.
pub fn level_reached(claimed: Level, tests: &[Test]) -> Option<Level> {
    let blocked = tests.iter().filter(|test| test.blocks());
    let lowest = blocked.map(|test| test.level.unwrap_or(Level::CL0)).min();
    let levels = [
        Level::CL5,
        Level::CL4,
        Level::CL3,
        Level::CL2,
        Level::CL1,
        Level::CL0,
    ];
    (levels.into_iter()).find(|level| *level <= claimed && lowest.is_none_or(|it| *level < it))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subject {
    pub kind: String,
    pub id: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub manifest_digest: Option<Digest>,
}

/// A run of the suite, before it is sealed into a [`Report`].
pub struct Run {
    pub profile: Profile,
    pub subject: Subject,
    pub claimed: Level,
    pub tests: Vec<Test>,
    pub endpoint_id: String,
    pub date: Timestamp,
    /// What stood in for the instruments, if they were simulated.
    pub simulator: Option<String>,
    pub limitations: Vec<String>,
}

impl Run {
    /// What an endpoint says of itself before any report is recorded.
    pub fn not_run(endpoint_id: String, profile: Profile, date: Timestamp) -> Self {
        let skipped = |Case { id, level, name }| Test {
            id: id.to_owned(),
            name: name.to_owned(),
            status: Verdict::Skip,
            required: true,
            level: Some(level),
            duration_ms: 0.0,
            detail: "not_run".to_owned(),
            evidence: None,
        };
        Self {
            profile,
            subject: Subject {
                kind: "endpoint".to_owned(),
                id: endpoint_id.clone(),
                manifest_digest: None,
            },
            claimed: Level::CL0,
            tests: cases(profile, Level::CL4).map(skipped).collect(),
            endpoint_id,
            date,
            simulator: None,
            limitations: vec!["No test has been run.".to_owned()],
        }
    }

    pub fn seal(mut self) -> Value {
        let reached = level_reached(self.claimed, &self.tests);
        if reached.is_none() {
            let note = "Not even CL0 was reached. The format has no lower level to state.";
            self.limitations.push(note.to_owned());
        }
        let count = |status| self.tests.iter().filter(|it| it.status == status).count();
        let mut disclaimers = vec![
            ("not_certified", DISCLAIMER),
            (
                "self_issued",
                "Whoever ran the suite issued this report. No third party has checked it.",
            ),
            (
                "not_affiliated",
                "Labfabric is independent. Neither Anthropic nor the authors of OpenMHS endorse it.",
            ),
        ];
        disclaimers.extend(self.simulator.as_ref().map(|_| {
            ("simulation_only", "Only simulations were tested. That does not show that a physical device behaves alike; see each manifest's fidelity gaps.")
        }));
        let disclaimers = disclaimers
            .into_iter()
            .map(|(id, text)| serde_json::json!({"id": id, "text": text}));
        let mut report = serde_json::json!({
            "report_version": REPORT_VERSION,
            "suite_version": SUITE_VERSION,
            "profile": self.profile,
            "subject": self.subject,
            "level_claimed": self.claimed,
            "level_achieved": reached.unwrap_or(Level::CL0),
            "coverage": {
                "required": self.tests.iter().filter(|test| test.required).count(),
                "passed": count(Verdict::Pass),
                "failed": count(Verdict::Fail),
                "skipped": count(Verdict::Skip),
            },
            "tests": self.tests,
            "environment": {
                "os": format!("{} {}", std::env::consts::OS, std::env::consts::ARCH),
                "date": self.date,
                "suite": format!("{SUITE} {}", env!("CARGO_PKG_VERSION")),
                "endpoint_ids": [self.endpoint_id],
            },
            "issuer": {"kind": "self"},
            "limitations": self.limitations,
            "disclaimers": Vec::from_iter(disclaimers),
        });
        report["subject"]["mhs_version"] = MHS_VERSION.into();
        if let Some(simulator) = self.simulator {
            report["environment"]["notes"] = simulator.into();
        }
        report["report_digest"] = digest_of(&report).to_string().into();
        report
    }
}

/// The digest of a report without its `report_digest` and its issuer's signature (CON-035).
pub fn digest_of(report: &Value) -> Digest {
    let mut body = report.clone();
    if let Some(members) = body.as_object_mut() {
        members.remove("report_digest");
    }
    if let Some(issuer) = body.get_mut("issuer").and_then(Value::as_object_mut) {
        issuer.remove("signature");
    }
    Digest::of_json(&body)
}

/// What a reader needs of a report, from this suite or another.
#[derive(Clone, Debug, Deserialize)]
pub struct Report {
    pub suite_version: String,
    pub profile: Profile,
    pub subject: Subject,
    pub level_claimed: Level,
    pub level_achieved: Level,
    pub tests: Vec<Test>,
    pub environment: Environment,
    pub report_digest: Digest,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Environment {
    pub date: Timestamp,
    pub suite: String,
    pub notes: Option<String>,
}

impl Report {
    /// Reads a report whose digest recomputes, and whose tests bear out its level.
    pub fn check(document: &Value) -> Result<Self, String> {
        if json::canonical(document).len() > MAX_REPORT_BYTES {
            return Err(format!("a report may take {MAX_REPORT_BYTES} bytes"));
        }
        published::validate("conformance-report", document)?;
        let report = Self::deserialize(document).map_err(|error| error.to_string())?;
        if digest_of(document) != report.report_digest {
            return Err("it is not the report that its `report_digest` names".to_owned());
        }
        let (stated, suite) = (report.level_achieved, &report.environment.suite);
        let is_ours =
            suite.split(' ').next() == Some(SUITE) && report.suite_version == SUITE_VERSION;
        let has = |case: &Case| report.tests.iter().any(|test| test.id == case.id);
        if let Some(case) = cases(report.profile, stated).find(|case| is_ours && !has(case)) {
            return Err(format!("it states {stated}, and leaves out {}", case.id));
        }
        if stated == Level::CL5 && document["issuer"]["kind"] == "self" {
            return Err("it states CL5, which only a third party can issue".to_owned());
        }
        let is_shown = |test: &Test| {
            test.status == Verdict::Pass && test.level >= Some(stated.min(Level::CL4))
        };
        match stated == Level::CL0
            || Some(stated) <= report.level() && report.tests.iter().any(is_shown)
        {
            true => Ok(report),
            false => Err(format!("its tests do not bear out {stated}")),
        }
    }

    pub fn level(&self) -> Option<Level> {
        level_reached(self.level_claimed, &self.tests)
    }

    /// In the words of CON-043.
    pub fn badge(&self) -> String {
        let date = self.environment.date.to_string();
        match self.level().map(|level| level.min(self.level_achieved)) {
            None => "no level".to_owned(),
            Some(Level::CL0) => "MHS CL0 · declared".to_owned(),
            Some(level) => format!(
                "MHS {level} · {} · self-tested · {}",
                self.profile,
                &date[..10]
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passed() -> Run {
        let mut run = Run::not_run("mhs://lab".to_owned(), Profile::Sim, Timestamp::from_ms(0));
        (run.tests.iter_mut()).for_each(|test| test.status = Verdict::Pass);
        Run {
            claimed: Level::CL4,
            ..run
        }
    }

    #[test]
    fn a_test_that_did_not_pass_blocks_its_level_unless_it_had_no_subject() {
        for (id, status, required, reached) in [
            ("FID-025", Verdict::Skip, true, Some(Level::CL3)),
            ("OP-003", Verdict::Warn, true, Some(Level::CL1)),
            ("MODE-005", Verdict::Skip, false, Some(Level::CL4)),
            ("MODE-005", Verdict::Fail, false, Some(Level::CL2)),
            ("TCAP-001", Verdict::Fail, true, None),
        ] {
            let mut run = passed();
            let test = run.tests.iter_mut().find(|test| test.id == id).unwrap();
            (test.status, test.required) = (status, required);
            assert_eq!(Report::check(&run.seal()).unwrap().level(), reached, "{id}");
        }
    }

    #[test]
    fn a_report_that_says_more_than_its_tests_is_refused_even_with_a_fresh_digest() {
        let refusal = |alter: fn(&mut Value), reseal: bool| {
            let mut report = passed().seal();
            alter(&mut report);
            if reseal {
                report["report_digest"] = digest_of(&report).to_string().into();
            }
            Report::check(&report).unwrap_err()
        };
        let fail: fn(&mut Value) = |it| it["tests"][5]["status"] = "fail".into();
        assert!(refusal(fail, false).contains("report_digest"));
        assert!(refusal(fail, true).contains("do not bear out CL4"));
        let omit: fn(&mut Value) = |it| drop(it["tests"].as_array_mut().unwrap().remove(5));
        assert!(refusal(omit, true).contains("leaves out"));
        let hollow: fn(&mut Value) = |it| {
            it["suite_version"] = "1.0.1".into();
            it["tests"].as_array_mut().unwrap().truncate(1);
        };
        assert!(refusal(hollow, true).contains("do not bear out CL4"));
        let boast: fn(&mut Value) = |it| it["level_achieved"] = "CL5".into();
        assert!(refusal(boast, true).contains("third party"));
    }
}
