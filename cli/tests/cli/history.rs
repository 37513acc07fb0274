//! The history of readings, from a bench's sampler to a restored member.

use std::fs;
use std::path::{Path, PathBuf};

use fabric_schemas::Code;
use serde_json::{Value, json};

use crate::harness::{Finished, Lab, eventually, labfabric, rpc, run};

fn types(lab: &Lab, role: &str, line: &str) -> Finished {
    let mut command = lab.command(role, &Vec::from_iter(line.split(' ')));
    run(command.current_dir(lab.scratch.path()))
}

fn succeeds(lab: &Lab, line: &str) -> String {
    eventually(|| match types(lab, "operator", line) {
        finished if finished.code == Some(0) => Ok(finished.stdout),
        finished => Err(finished),
    })
}

fn printed(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

/// The register's values through time, each run of equal ones once.
fn course(history: &str) -> Value {
    let samples = printed(history)["samples"].take();
    let mut values = Vec::from_iter(
        samples
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["value"].clone()),
    );
    values.dedup();
    values.into()
}

fn until_course_is(lab: &Lab, expected: &Value) {
    eventually(|| {
        let course = course(&succeeds(lab, "history b1/register value --json"));
        (course == *expected).then_some(()).ok_or(course)
    });
}

fn config_of(lab: &Lab, process: &str) -> PathBuf {
    let mut words = lab.process(process)["argv"].as_array().unwrap().iter();
    words.find(|it| *it == "--config");
    words.next().unwrap().as_str().unwrap().into()
}

fn parquet_files(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .map(|it| it.unwrap().path());
    let is_parquet = |path: &PathBuf| path.extension().is_some_and(|it| it == "parquet");
    paths
        .flat_map(|it| {
            if is_parquet(&it) {
                vec![it]
            } else {
                parquet_files(&it)
            }
        })
        .collect()
}

fn files_of(lab: &Lab, process: &str) -> Vec<PathBuf> {
    parquet_files(&lab.dir.join(process))
}

fn damage(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    let in_footer = bytes.len() - 20;
    bytes[in_footer] ^= 1;
    fs::write(file, bytes).unwrap();
}

#[test]
fn history_outlasts_a_crash_a_lost_bench_damage_and_a_restore() {
    let mut lab = Lab::start(&["--controls", "2", "--benches", "1"]);
    let bench_file = config_of(&lab, "b1");
    let text = fs::read_to_string(&bench_file).unwrap();
    let often = text.replace(
        "virtual = \"register\"",
        "virtual = \"register\"\nsample_ms = 100",
    );
    assert_ne!(often, text);
    fs::write(&bench_file, often).unwrap();
    lab.kill("b1");
    let mut b1 = lab.restart("b1");

    // The newest samples are seen at once, and survive a crash, which is a gap.
    succeeds(&lab, "write b1/register value=7");
    let ends_with = |tail: &[Value]| {
        eventually(|| {
            let course = course(&succeeds(&lab, "history b1/register value --json"));
            let is_so = course.as_array().unwrap().ends_with(tail);
            if is_so { Ok(course) } else { Err(course) }
        })
    };
    ends_with(&[json!(7)]);
    b1.cut_power();
    b1 = lab.restart("b1");
    let whole = ends_with(&[json!(7), Value::Null, json!(0)]);
    let reduced = printed(&succeeds(
        &lab,
        "history b1/register value --points 1 --json",
    ));
    assert_eq!(
        (&reduced["buckets"][0]["min"], &reduced["buckets"][0]["max"]),
        (&json!(0.0), &json!(7.0))
    );
    types(&lab, "viewer", "history b1/register valeu").assert_failed(1, "its fields are");
    types(&lab, "viewer", "history close").assert_failed(4, "operator");
    refuses_a_stranger(&lab);

    // A closed file reaches every member, and is counted once before and after it does.
    succeeds(&lab, "history close");
    eventually(|| {
        (files_of(&lab, "c2").len() == 1)
            .then_some(())
            .ok_or("c2 lacks it")
    });
    until_course_is(&lab, &whole);
    let samples = printed(&succeeds(&lab, "history b1/register value --json"))["samples"].take();
    let times = Vec::from_iter(
        samples
            .as_array()
            .unwrap()
            .iter()
            .map(|it| it["at"].as_str()),
    );
    assert!(times.is_sorted_by(|a, b| a < b), "{times:?}");
    succeeds(&lab, "backup --out facility.backup");
    eventually(|| {
        (files_of(&lab, "c2").len() == files_of(&lab, "c1").len())
            .then_some(())
            .ok_or("c2 lacks one")
    });

    // With the bench gone, a damaged copy is repaired from the other member as it is read.
    b1.cut_power();
    let files = files_of(&lab, "c1");
    let sound = Vec::from_iter(files.iter().map(|it| fs::read(it).unwrap()));
    files.iter().for_each(|it| damage(it));
    let offline = types(&lab, "viewer", "history b1/register value --json");
    offline.assert_failed(5, "the newest samples are only at b1");
    assert_eq!(course(&offline.stdout), whole);
    let verified = printed(&succeeds(&lab, "history verify --json"));
    assert_eq!(verified["files"], files.len());
    assert!(
        files
            .iter()
            .zip(&sound)
            .all(|(file, sound)| fs::read(file).unwrap() == *sound)
    );
    verifies_offline(&lab, &files[0]);

    // With no sound copy in reach, nothing of it is served, and that is an alarm.
    for file in [files, files_of(&lab, "c2")].concat() {
        if file.exists() {
            damage(&file);
        }
    }
    assert_eq!(types(&lab, "operator", "history verify").code, Some(1));
    let lost = types(&lab, "viewer", "history b1/register value --json");
    assert_eq!((lost.code, course(&lost.stdout)), (Some(5), json!([])));
    eventually(|| {
        let status = types(&lab, "viewer", "status").stdout;
        status.contains("no sound copy").then_some(()).ok_or(status)
    });

    let mut restore = labfabric(&["restore", "--from", "facility.backup", "--dir", "new"]);
    restore.args(["--advertise", "c1.lab.example:7401", "--root-key"]);
    restore.arg(lab.dir.join("root.key"));
    run(restore.current_dir(lab.scratch.path())).success();
    let restored = parquet_files(&lab.scratch.path().join("new"));
    assert_eq!(restored.len(), sound.len());
    assert!(
        restored
            .iter()
            .all(|it| sound.contains(&fs::read(it).unwrap()))
    );
}

fn refuses_a_stranger(lab: &Lab) {
    let operator = lab.client("operator", "c1");
    let created = rpc(
        &operator,
        "x-fabric.tokens.create",
        json!({"principal": {"id": "agent:stranger", "kind": "agent"}}),
    )
    .unwrap();
    let stranger =
        fabric_facade::client::Client::new([lab.url("c1")], created["token"].as_str(), None)
            .unwrap();
    let query = json!({"device_id": "mhs://demo/b1/register", "field": "value", "since": "2020-01-01T00:00:00Z"});
    assert!(rpc(&operator, "x-fabric.history.query", query.clone()).is_ok());
    let refusal = rpc(&stranger, "x-fabric.history.query", query).unwrap_err();
    assert_eq!(refusal.code, Code::DeviceUnknown);
}

fn verifies_offline(lab: &Lab, file: &Path) {
    succeeds(lab, "evidence export --out record.jsonl --partial");
    let copies = lab.scratch.path().join("copies");
    fs::create_dir(&copies).unwrap();
    fs::copy(file, copies.join("night.parquet")).unwrap();
    let ca = lab.dir.join("ca.pem");
    let verify = format!(
        "evidence verify record.jsonl --trust {} --history copies --partial",
        ca.display()
    );
    assert!(
        types(lab, "viewer", &verify)
            .success()
            .contains("1 file of history")
    );
    damage(&copies.join("night.parquet"));
    types(lab, "viewer", &verify).assert_failed(1, "no receipt has the digest");
}
