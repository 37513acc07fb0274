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
use std::sync::Arc;

use fabric_envelope::contract::Contract;
use fabric_envelope::site_limits::{Overlay, SiteLimits};
use fabric_schemas::manifest::{Mode, Quality};
use fabric_schemas::{CapabilityId, Object};
use fabric_source::Source;
use serde_json::{Value, json};

use crate::rig::patiently;
use crate::transcript::{Playback, Transcript};
use crate::{Driver, Execution, Profile};

/// These describe Labfabric's own simulators.
const NOT_REAL: [&str; 2] = ["psu", "pump"];

type Verdict = Result<(), String>;
type Outcome = Result<Value, String>;

fn text(error: impl ToString) -> String {
    error.to_string()
}

fn real_profiles() -> impl Iterator<Item = &'static str> {
    (Profile::BUNDLED.into_iter()).filter(|name| !NOT_REAL.contains(name))
}

fn source(path: String) -> Result<Source, String> {
    let path = Path::new(&path);
    Source::read(path, std::fs::File::open(path)).map_err(text)
}

fn load(name: &str) -> Result<Profile, String> {
    Profile::parse(&source(format!("profiles/{name}.toml"))?).map_err(text)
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

fn object(json: &str) -> Object {
    serde_json::from_str(json).unwrap_or_else(|why| panic!("{json}: {why}"))
}

/// A profile under test, and what its steps have not tried yet.
struct Trial {
    driver: Arc<dyn Driver>,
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
        let driver = driver.unwrap();
        Self { driver, untried }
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
            ["stop"] => self.driver.stop().await.map(|()| json!({})).map_err(text),
            _ => return Err("this is no step".into()),
        };
        match (outcome, expected.strip_prefix("fails "), &words[..]) {
            (Err(error), Some(part), _) if error.contains(part) => Ok(()),
            (Ok(_), None, ["write", resource, patch]) => {
                for field in object(patch).keys() {
                    self.untried.remove(&format!("write {resource} {field}"));
                }
                self.read(resource, object(patch)).await
            }
            (Ok(output), None, _)
                if expected == "{}" || fits(&output, &object(expected).into()) =>
            {
                self.untried.remove(&words[..words.len().min(2)].join(" "));
                Ok(())
            }
            (outcome, ..) => Err(format!("{outcome:?}")),
        }
    }

    async fn read(&mut self, resource: &str, wanted: Object) -> Verdict {
        let sample = self.driver.read(&resource.parse().unwrap()).await;
        let sample = sample.map_err(text)?;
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

    async fn execute(&self, capability: &str, resource: Option<&str>, input: Object) -> Outcome {
        let description = self.driver.description().clone();
        let contract = Contract::compile(description, &allowing(capability, &input)?);
        let contract = contract.map_err(text)?;
        let resource = resource.map(|name| name.parse().unwrap());
        let binding = contract.resolve(&capability.parse().unwrap(), resource.as_ref());
        let command = binding.map_err(text)?.check(input.into()).map_err(text)?;
        let execution = Execution::unattended();
        let output = self.driver.execute(&command, &execution).await;
        Ok(output.map_err(text)?.value)
    }
}

/// The limits of a site that allows just this input.
fn allowing(capability: &str, input: &Object) -> Result<Overlay, String> {
    let limited = input.iter().filter(|(_, value)| !value.is_boolean());
    let rules = limited.map(|(field, value)| (field.clone(), json!({"allowed": [value]})));
    let rules = match Object::from_iter(rules) {
        none if none.is_empty() => return Ok(Overlay::default()),
        rules if capability == CapabilityId::CONFIGURE => json!(rules),
        rules => json!({ capability: rules }),
    };
    let site = serde_json::from_value::<SiteLimits>(json!({"devices": {"it": rules}}));
    let device = "mhs://lab/b1/it".parse().unwrap();
    Ok(site.map_err(text)?.overlay(&device))
}

async fn follow_transcript(name: &str) -> Verdict {
    let (profile, script) = (load(name)?, source(format!("transcripts/{name}.txt"))?);
    let transcript = Transcript::parse(&script).map_err(text)?;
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
