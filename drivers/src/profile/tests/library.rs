//! Every bundled profile of a real instrument, against its transcript in `transcripts/`.
//!
//! A transcript's comments that begin with `#:` are the steps of its test, in their order:
//!
//! ```text
//! #: read RESOURCE {"field": 1.5, "field with no value": null}
//! #: write RESOURCE {"field": 1.5}
//! #: call CAPABILITY {"input": 1} -> {"output": 2}
//! #: stop
//! ```
//!
//! Any step but a read may end in `-> fails TEXT`. A write must read back.

use std::collections::BTreeSet;
use std::path::Path;

use fabric_envelope::contract::Contract;
use fabric_envelope::site_limits::SiteLimits;
use fabric_schemas::manifest::{Mode, Quality};
use fabric_schemas::{CapabilityId, Object};
use fabric_source::Source;
use serde_json::{Value, json};

use crate::rig::{Outcome, Rig, patiently};
use crate::transcript::{Playback, Transcript};
use crate::{Execution, Profile};

/// These describe Labfabric's own simulators.
const NOT_REAL: [&str; 2] = ["psu", "pump"];

type Verdict = Result<(), String>;

fn real_profiles() -> impl Iterator<Item = &'static str> {
    (Profile::BUNDLED.into_iter()).filter(|name| !NOT_REAL.contains(name))
}

fn source(path: String) -> Result<Source, String> {
    let path = Path::new(&path);
    Source::read(path, std::fs::File::open(path)).map_err(|it| it.to_string())
}

fn load(name: &str) -> Result<Profile, String> {
    Profile::parse(&source(format!("profiles/{name}.toml"))?).map_err(|it| it.to_string())
}

/// Whether `found` has all that `wanted` has. Numbers may differ by what arithmetic does to them.
fn fits(found: &Value, wanted: &Value) -> bool {
    match (found, wanted) {
        (Value::Object(found), Value::Object(wanted)) => {
            (wanted.iter()).all(|(key, value)| found.get(key).is_some_and(|it| fits(it, value)))
        }
        (Value::Array(found), Value::Array(wanted)) => {
            found.len() == wanted.len() && found.iter().zip(wanted).all(|(a, b)| fits(a, b))
        }
        _ => match found.as_f64().zip(wanted.as_f64()) {
            Some((found, wanted)) => (found - wanted).abs() <= 1e-9 * wanted.abs(),
            None => found == wanted,
        },
    }
}

fn object(text: &str) -> Object {
    serde_json::from_str(text).unwrap_or_else(|why| panic!("{text}: {why}"))
}

/// A profile under test, and what its steps have not tried yet.
struct Trial {
    rig: Rig,
    untried: BTreeSet<String>,
}

impl Trial {
    fn new(profile: &Profile, instrument: &Playback) -> Self {
        let mut untried = BTreeSet::from_iter(profile.file.stop.iter().map(|_| "stop".to_owned()));
        for resource in &profile.file.resources {
            for property in &resource.properties {
                let field = format!("{} {}", resource.name, property.name);
                untried.extend(property.is_writable().then(|| format!("write {field}")));
                untried.insert(format!("read {field}"));
            }
            let actions = resource.actions.iter();
            untried.extend(actions.map(|action| format!("call {}", action.capability)));
        }
        let driver = profile.driver(instrument.address.clone(), Mode::Hardware);
        let rig = Rig::new(driver.unwrap());
        Self { rig, untried }
    }

    async fn step(&mut self, step: &str) -> Verdict {
        let (act, expected) = step.split_once(" -> ").unwrap_or((step, "{}"));
        let words: Vec<_> = act.splitn(3, ' ').collect();
        let outcome = match words[..] {
            ["read", resource, state] => return self.read(resource, object(state)).await,
            ["write", resource, patch] => {
                let (capability, patch) = (CapabilityId::CONFIGURE, object(patch));
                self.execute(capability, Some(resource), patch).await
            }
            ["call", capability, input] => self.execute(capability, None, object(input)).await,
            ["stop"] => (self.rig.driver.stop().await).map(|()| json!({}).into()),
            _ => return Err("this is no step".into()),
        };
        match (outcome, expected.strip_prefix("fails "), &words[..]) {
            (Err(error), Some(text), _) if error.to_string().contains(text) => Ok(()),
            (Ok(_), None, ["write", resource, patch]) => {
                for field in object(patch).keys() {
                    self.untried.remove(&format!("write {resource} {field}"));
                }
                self.read(resource, object(patch)).await
            }
            (Ok(output), None, _) if fits(&output.value, &object(expected).into()) => {
                self.untried.remove(&words[..words.len().min(2)].join(" "));
                Ok(())
            }
            (outcome, ..) => Err(format!("{outcome:?}")),
        }
    }

    async fn read(&mut self, resource: &str, wanted: Object) -> Verdict {
        let sample = self.rig.driver.read(&resource.parse().unwrap()).await;
        let sample = sample.map_err(|error| error.to_string())?;
        for (field, value) in &wanted {
            let is_bad = sample.quality.get(field) == Some(&Quality::Bad);
            let is_right = sample.state.get(field).is_some_and(|it| fits(it, value));
            if !is_right || is_bad != value.is_null() {
                return Err(format!("{field} is wrong in {sample:?}"));
            }
            if !is_bad {
                self.untried.remove(&format!("read {resource} {field}"));
            }
        }
        Ok(())
    }

    /// At a site whose limits allow just this input.
    async fn execute(&self, capability: &str, resource: Option<&str>, input: Object) -> Outcome {
        let limited = input.iter().filter(|(_, value)| !value.is_boolean());
        let rules = limited.map(|(field, value)| (field.clone(), json!({"allowed": [value]})));
        let rules = match resource {
            Some(_) => json!(Object::from_iter(rules)),
            None => json!({ capability: Object::from_iter(rules) }),
        };
        let site: SiteLimits = serde_json::from_value(json!({"devices": {"it": rules}})).unwrap();
        let overlay = site.overlay(&"mhs://lab/b1/it".parse().unwrap());
        let contract = Contract::compile(self.rig.driver.description().clone(), &overlay).unwrap();
        let resource = resource.map(|name| name.parse().unwrap());
        let binding = contract.resolve(&capability.parse().unwrap(), resource.as_ref());
        let command = binding.unwrap().check(input.into()).unwrap();
        (self.rig.driver.execute(&command, &Execution::unattended())).await
    }
}

async fn follow_transcript(name: &str) -> Verdict {
    let (profile, script) = (load(name)?, source(format!("transcripts/{name}.txt"))?);
    let transcript = Transcript::parse(&script).map_err(|it| it.to_string())?;
    let instrument = Playback::on_socket(transcript, "127.0.0.1:0", |_| ());
    let instrument = instrument.await.unwrap();
    let mut trial = Trial::new(&profile, &instrument);
    for step in script.text.lines().filter_map(|it| it.strip_prefix("#: ")) {
        let verdict = patiently(trial.step(step)).await;
        if let [unknown, ..] = &instrument.unknown()[..] {
            return Err(format!("{step}: the transcript does not have {unknown}"));
        }
        verdict.map_err(|why| format!("{step}: {why}"))?;
    }
    match (instrument.unused(), trial.untried) {
        (unsent, _) if !unsent.is_empty() => Err(format!("it never sent {unsent:?}")),
        (_, untried) if !untried.is_empty() => Err(format!("no step does {untried:?}")),
        _ => Ok(()),
    }
}

#[tokio::test]
async fn each_profile_reads_writes_acts_and_stops_as_its_transcript_shows() {
    let follow = async |name| (follow_transcript(name).await).map_err(|it| format!("{name}: {it}"));
    let verdicts = futures::future::join_all(real_profiles().map(follow)).await;
    let failures: Vec<_> = verdicts.into_iter().filter_map(Result::err).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[test]
fn each_profile_cites_a_source_and_has_its_stop_confirmed_by_a_safe_value() {
    assert!(real_profiles().count() >= 25);
    for name in real_profiles() {
        let file = load(name).unwrap().file;
        assert!(file.facts.iter().any(|it| it.reference.is_some()), "{name}");
        let has_safe_value = file.safe_readings().next().is_some();
        assert_eq!(file.stop.is_some(), has_safe_value, "{name}");
    }
}
