use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Lab, Running, Turn, eventually, free_ports, labfabric, rpc, run, up};

fn field(lab: &Lab, device: &str, name: &str) -> Result<Value, String> {
    let read = run(&mut lab.command("viewer", &["read", device, "--json"]));
    let answer: Value = serde_json::from_str(&read.stdout).map_err(|_| format!("{read:?}"))?;
    answer["state"].get(name).cloned().ok_or(read.stdout)
}

#[test]
fn ready_means_that_every_member_reaches_every_bench() {
    let mut lab = Lab::start(&[]);
    for member in ["c1", "c2", "c3"] {
        let status = rpc(&lab.client("viewer", member), "x-fabric.status", json!({})).unwrap();
        assert!(status["leader"].is_string(), "{status}");
        for index in 0..3 {
            assert_eq!(status["controls"][index]["voter"], true, "{status}");
            assert_eq!(status["benches"][index]["linked"], true, "{status}");
        }
    }
    for secret in [
        lab.token_file("agent"),
        lab.process("b2")["token_file"].as_str().unwrap(),
    ] {
        assert_eq!(
            fs::metadata(secret).unwrap().permissions().mode() & 0o077,
            0,
            "{secret}"
        );
    }
    let said: Value = serde_json::from_str(&lab.up.terminate().success()).unwrap();
    assert_eq!(said, json!({"mhs_ready": true, "url": lab.url("c1")}));
}

#[test]
fn the_next_command_works_as_pasted() {
    let (_turn, scratch) = (Turn::take(), TempDir::new().unwrap());
    let mut command = up("Ann's \"new\" lab $HOME".as_ref(), Lab::SMALL);
    let mut up = Running::start(command.current_dir(&scratch));
    let said = up.until_it_says("Ctrl-C");
    assert!(said.contains("MHS.SAFETY.NOT_CERTIFIED"), "{said}");

    let next = said
        .lines()
        .find(|line| line.contains("--token-file"))
        .unwrap();
    let listed = run(Command::new("/bin/sh")
        .args(["-c", next])
        .env_clear()
        .current_dir("/"))
    .success();
    for device in [
        "register", "psu", "pump", "laser", "stage", "thermo", "world",
    ] {
        assert!(listed.contains(&format!("b1/{device}")), "{listed}");
    }
    up.signal(Signal::SIGINT);
    up.finish().success();
}

#[test]
fn a_folder_reopens_after_a_power_cut_and_may_grow_but_not_shrink() {
    let mut lab = Lab::start(Lab::SMALL);
    let authority = fs::read(lab.dir.join("ca.pem")).unwrap();
    let write = ["write", "b1/register", "value=7", "--json"];
    let receipt = run(&mut lab.command("agent", &write)).success();
    let receipt: Value = serde_json::from_str(&receipt).unwrap();
    lab.up.cut_power();

    lab.reopen(&["--benches", "2"]);
    assert_eq!(fs::read(lab.dir.join("ca.pem")).unwrap(), authority);
    assert_eq!(lab.layout["controls"].as_array().unwrap().len(), 1);
    assert!(field(&lab, "b2/register", "value").is_ok());
    let evidence = rpc(
        &lab.client("operator", "c1"),
        "mhs.evidence.export",
        json!({}),
    )
    .unwrap();
    assert!(
        evidence
            .to_string()
            .contains(receipt["receipt_id"].as_str().unwrap())
    );
    lab.up.terminate().success();

    run(&mut up(&lab.dir, Lab::SMALL)).assert_failed(1, "has 2 benches and cannot shrink");
}

#[test]
fn a_first_start_that_was_cut_short_is_taken_up_again() {
    let (_turn, scratch) = (Turn::take(), TempDir::new().unwrap());
    let start = || Running::start(&mut up(scratch.path(), &["--benches", "1", "--json"]));
    for reached in [
        "up.toml",
        "ca.pem",
        "c2/log",
        "c3/data/identity.key",
        "b1/data/identity.json",
    ] {
        let mut up = start();
        up.until(|_| File::open(scratch.path().join(reached)));
        up.cut_power();
    }
    start().until_it_says("mhs_ready");
}

#[test]
fn the_children_of_a_killed_up_end_and_the_next_one_reopens_the_folder() {
    let (_turn, scratch) = (Turn::take(), TempDir::new().unwrap());
    let start = || Running::start(up(scratch.path(), Lab::SMALL).arg("--json"));
    // They are kept, because dropping one would kill its children.
    let mut killed = Vec::new();
    for reached in ["c1/log", "b1/log", "facility.json"] {
        let mut up = start();
        up.until(|_| File::open(scratch.path().join(reached)));
        up.signal(Signal::SIGKILL);
        eventually(|| File::open(scratch.path()).unwrap().try_lock());
        killed.push(up);
    }
    // It could not start while a child of theirs had a data folder.
    let mut last = start();
    last.until_it_says("mhs_ready");
    last.terminate().success();
}

#[test]
fn a_killed_bench_stays_down_until_its_argv_is_run_and_its_instruments_live_on() {
    let mut lab = Lab::start(Lab::SMALL);
    let dose = [
        "call",
        "b1/pump",
        "pump",
        "volume=1",
        "flow_rate=1000",
        "direction=forward",
    ];
    let receipt = run(&mut lab.command("agent", &dose)).success();
    assert!(receipt.contains("as the device reports it"), "{receipt}");
    lab.kill("b1");
    assert!(field(&lab, "b1/pump", "doses").is_err());

    let mut bench = lab.restart("b1");
    assert_eq!(
        bench.until(|_| field(&lab, "b1/pump", "doses")).as_f64(),
        Some(1.0)
    );
    bench.terminate().success();
    lab.up.terminate().assert_failed(0, "b1 ended");
}

#[test]
fn a_folder_serves_one_up_and_a_data_folder_one_process() {
    let lab = Lab::start(Lab::SMALL);
    run(&mut up(&lab.dir, &[])).assert_failed(1, "in use by another `labfabric up`");
    let port = free_ports(2);
    let (api, link) = (
        format!("'127.0.0.1:{port}'"),
        format!("'127.0.0.1:{}'", port + 1),
    );
    for (name, command, listen) in [
        (
            "c1",
            "control",
            format!("api.listen = {api}\nlink.listen = {link}"),
        ),
        ("b1", "node", format!("listen = {api}")),
    ] {
        let second = lab.dir.join(name).join("second.toml");
        let config = format!("version = 1\ndata_dir = 'data'\ndiscovery.mdns = 'off'\n{listen}");
        fs::write(&second, config).unwrap();
        run(labfabric(&[command, "--config"]).arg(&second)).assert_failed(1, "another");
    }
    eventually(|| field(&lab, "b1/register", "value"));
}

#[test]
fn a_taken_port_is_named_and_has_its_own_exit_code() {
    let (scratch, port) = (TempDir::new().unwrap(), free_ports(60));
    let _taken = TcpListener::bind(("127.0.0.1", port + 10)).unwrap();
    let mut command = labfabric(&["up", "--port", &port.to_string(), "--dir"]);
    run(command.arg(scratch.path()))
        .assert_failed(6, &format!("127.0.0.1:{} is in use", port + 10));
}

#[test]
fn bad_options_are_refused_before_anything_is_written() {
    let scratch = TempDir::new().unwrap();
    let dir = scratch.path().join("lab");
    let bath = "julabo=serial:///no/such/port";
    for (options, code, advice) in [
        (&["--benches", "0"][..], 2, "1..=32"),
        (&["--attach", "julabo"], 2, "PROFILE=ADDRESS"),
        (&["--attach", "julabo=127.0.0.1:1"], 2, "tcp://host:port"),
        (&["--attach", "julaba=serial:///no/such/port"], 2, "julabo"),
        (
            &["--attach", "psu=serial:///no/such/port"],
            2,
            "already has a simulated `psu`",
        ),
        (
            &["--attach", "julabo=tpc://127.0.0.1:9"],
            2,
            "cannot use \"tpc://127.0.0.1:9\", and needs an address like tcp://",
        ),
        (&["--attach", bath, "--attach", bath], 1, "attached twice"),
        (&["--attach", &format!("b4/{bath}")], 1, "no bench b4"),
    ] {
        run(&mut up(&dir, options)).assert_failed(code, advice);
        assert!(!dir.exists());
    }
}

#[test]
fn files_that_are_not_its_own_are_never_overwritten() {
    let scratch = TempDir::new().unwrap();
    let theirs = scratch.path().join("operator.token");
    fs::write(&theirs, "theirs").unwrap();
    for _ in 0..2 {
        run(&mut up(scratch.path(), &[])).assert_failed(1, "operator.token exists already");
    }
    assert_eq!(fs::read_to_string(theirs).unwrap(), "theirs");
}

#[test]
fn every_class_that_is_served_holds_to_the_published_schema() {
    let lab = Lab::start(Lab::SMALL);
    let ask = |method, params| rpc(&lab.client("viewer", "c1"), method, params).unwrap();
    let hello = ask("mhs.hello", json!({}));
    let features = hello["features"].as_array().unwrap();
    assert!(features.contains(&json!("MHS.CAPABILITY.EXPERIMENTAL_PRESENT")));
    assert!(hello["devices"][0]["fidelity"]["gap_count"].is_u64());

    let devices = ask("mhs.devices.list", json!({"detail": "full"}));
    let mut extensions = 0;
    for device in devices["devices"].as_array().unwrap() {
        assert_eq!(device["x-mhs-shared-state"], true);
        for binding in device["capabilities"].as_array().unwrap() {
            let (id, resource) = (&binding["capability_id"], &binding["resource"]);
            let params = json!({"ref": id, "device_id": device["device_id"], "resource": resource});
            let class = ask("mhs.schema.get", params);
            fabric_schemas::published::validate("capability", &class["schema"]).unwrap();
            extensions += usize::from(id.as_str().unwrap().starts_with("x-cap."));
        }
    }
    assert!(extensions > 0);
}

#[test]
fn a_damaged_lone_member_is_told_with_a_url_that_answers() {
    let mut lab = Lab::start(Lab::SMALL);
    lab.up.terminate().success();
    let file = lab.dir.join("c1/data/state.redb");
    let mut bytes = fs::read(&file).unwrap();
    bytes.iter_mut().skip(4096).for_each(|byte| *byte ^= 1);
    fs::write(&file, bytes).unwrap();

    let mut up = Running::start(&mut up(&lab.dir, &[]));
    let said = up.until(|up| match up.stderr() {
        said if said.contains("--token-file") && said.ends_with('\n') => Ok(said),
        said => Err(said),
    });
    let alarm = "state.redb is damaged: its contents are not as they were written";
    assert!(said.contains(alarm), "{said}");
    assert!(said.contains("needs a restore"), "{said}");
    assert!(!said.contains("repairs itself"), "{said}");
    let pasted = said.lines().find(|line| line.contains("--token-file"));
    let mut shell = Command::new("/bin/sh");
    let status = run(shell.args(["-c", pasted.unwrap()]).env_clear());
    assert!(status.stdout.contains(alarm), "{status:?}");

    let log = eventually(
        || match fs::read_to_string(lab.dir.join("c1/log")).unwrap() {
            log if log.contains("has stopped voting") => Ok(log),
            log => Err(log),
        },
    );
    assert!(!log.contains("until it restarts"), "{log}");
    up.terminate().success();
}
