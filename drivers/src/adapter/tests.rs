use std::fs::{self, OpenOptions};
use std::sync::mpsc;
use std::time::Duration;

use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

use crate::rig::{Rig, patiently};
use crate::{AdapterTrust, Profile, Site};

/// The runtime has one thread, and the adapter's file ends only when that has run a task.
#[tokio::test]
async fn other_work_goes_on_while_its_files_are_checked() {
    let folder = tempfile::tempdir().unwrap();
    let (manifest, code) = (
        folder.path().join("oven.toml"),
        folder.path().join("oven.py"),
    );
    fs::write(manifest, include_str!("../../starters/adapter.toml")).unwrap();
    fs::write(&code, "pass").unwrap();
    let profile = Profile::load("oven.toml", folder.path()).unwrap();
    let site = Site {
        adapter_trust: AdapterTrust::Signer(profile.sign(&[7; 32].into()).unwrap()),
        ..Site::default()
    };
    let rig = Rig::new(profile.driver(site, profile.physical_mode()).unwrap());

    fs::remove_file(&code).unwrap();
    mkfifo(&code, Mode::S_IRWXU).unwrap();
    let runtime = tokio::runtime::Handle::current();
    let writer = std::thread::spawn(move || {
        let _being_read = OpenOptions::new().write(true).open(code).unwrap();
        let (tell, has_run) = mpsc::channel();
        runtime.spawn(async move { tell.send(()) });
        has_run.recv_timeout(Duration::from_secs(30))
    });
    let refusal = patiently(rig.read()).await.unwrap_err().to_string();
    assert!(
        refusal.contains("has changed since it was signed"),
        "{refusal}"
    );
    assert_eq!(writer.join().unwrap(), Ok(()));
}
