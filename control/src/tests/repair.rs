//! Whole members with damage: what they still serve, and how they get a sound copy.

use std::fs;
use std::time::Duration;

use fabric_control_core::fixtures::{name, stop_order};
use fabric_facade::Endpoint;
use fabric_proto::bench::{Actor, BenchCall, Command};
use fabric_schemas::alarm::{Alarm, AlarmKind};
use fabric_schemas::{CapabilityId, CommandId, Digest, SessionId};
use serde_json::json;

use super::damage::fill;
use super::facility::{Bench, Facility, deadline, eventually, origin};
use super::harm::flip_in;
use crate::member::Departure;
use crate::peer::{self, Request};
use crate::store::{Store, recovery};

impl Facility {
    async fn stop_and_release(&mut self, member: &str) {
        self.stop(member).await;
        drop(eventually(async || Store::reopen(&self.folder(member)).ok()).await);
    }

    async fn alarm_at(&self, member: &str) -> Alarm {
        eventually(async || self.members[member].cluster.damage_alarms().pop()).await
    }

    /// Does what `run` does, and waits until the member votes again.
    pub async fn repair(&mut self, member: &'static str) {
        let former = self.members[member].cluster.id;
        let departure = self.members[member].departure(Duration::ZERO);
        let departure = tokio::time::timeout_at(deadline(), departure).await;
        assert_eq!(departure, Ok(Departure::Readmitted));
        self.stop(member).await;
        self.start(member, None).await.unwrap();
        let cluster = &self.members[member].cluster;
        let votes = cluster.until(deadline(), |view| {
            let voters = &view.state.roster.noted_voters;
            voters.contains(&cluster.id) && !voters.contains(&former)
        });
        assert!(votes.await);
        assert!(self.folder(member).join("damaged/state.redb").exists());
    }
}

fn command(bench: &Bench, makes_safe: bool) -> BenchCall {
    let mut command = Command {
        by: Actor {
            principal: stop_order().principal,
            session_id: SessionId::transient(),
            session_remaining_ms: 1000,
            labels: Default::default(),
            client: None,
            step: None,
            turn: None,
        },
        device_id: bench.journal.lock().manifest.device_id.clone(),
        command_id: CommandId::generate(),
        capability_id: CapabilityId::literal(CapabilityId::CONFIGURE),
        resource: None,
        input: json!({}),
        ramp: None,
        expected_revision: None,
        permit_id: None,
        lease: None,
        trace_id: None,
        traceparent: None,
        extensions: Vec::new(),
        clearance: Default::default(),
    };
    command.clearance.makes_safe = makes_safe;
    BenchCall::Command(Box::new(command))
}

/// The bench's link is new, so the member has had no chance to clear it.
pub async fn assert_passes_only_what_makes_safe(
    lab: &Facility,
    member: &str,
    bench: &Bench,
    reason: &str,
) {
    let (api, b1) = (&lab.members[member].api, name("b1"));
    let send = |makes_safe| api.ask(&b1, command(bench, makes_safe), origin(), deadline());
    assert!(send(false).await.unwrap_err().has_reason(reason));
    assert_eq!(*bench.commands.lock(), 0);
    eventually(async || send(true).await.ok()).await;
    assert_eq!(*bench.commands.lock(), 1);

    let client = lab.client(member);
    let refusal = client.call("x-fabric.grants.list", json!({})).await;
    assert!(refusal.unwrap_err().has_reason(reason));
    let listed = client.call("mhs.devices.list", json!({})).await;
    assert_eq!(listed.unwrap()["devices"].as_array().unwrap().len(), 1);
    let stop = client
        .call("mhs.safety.estop", json!({"reason": "smoke"}))
        .await;
    assert_eq!(stop.unwrap()["status"], "completed");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lone_member_without_its_state_passes_stops_and_keeps_them_until_the_file_is_back() {
    let mut lab = Facility::of(&["c1"]).await;
    let (bench, folder) = (lab.add_bench("b1").await, lab.folder("c1"));
    let linked = lab.link(&bench).await;
    let spare_has_device = || {
        crate::store::spare::saved_state(&folder)
            .ok()?
            .directory
            .values()
            .next()
            .map(drop)
    };
    eventually(async || spare_has_device()).await;
    drop(linked);
    lab.stop_and_release("c1").await;
    let (state, aside) = (folder.join("state.redb"), lab.folder("aside"));
    fs::rename(&state, &aside).unwrap();

    lab.start("c1", None).await.unwrap();
    let alarm = lab.alarm_at("c1").await;
    assert!(alarm.kind == AlarmKind::Damage && alarm.message.contains("state.redb"));
    let linked = lab.link(&bench).await;
    assert_passes_only_what_makes_safe(&lab, "c1", &bench, "damaged").await;
    let stop = bench.stops.lock()[0].id;
    drop(linked);
    lab.stop("c1").await;

    fs::rename(aside, state).unwrap();
    lab.start("c1", None).await.unwrap();
    let record = &lab.any().cluster.record;
    eventually(async || record.seq_of_stop(stop).unwrap()).await;
    assert!(lab.any().cluster.damage_alarms().is_empty());
    assert!(!recovery::repair_folder(&folder).exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_member_that_lost_its_log_casts_no_vote_and_returns_under_a_new_id() {
    let mut lab = Facility::of(&["c1", "c2", "c3"]).await;
    fill(&lab).await;
    lab.stop_and_release("c3").await;
    fs::remove_file(lab.folder("c3").join("raft-log.redb")).unwrap();
    lab.start("c3", None).await.unwrap();
    let alarm = lab.alarm_at("c1").await;
    assert!(alarm.process == "c3" && alarm.message.contains("raft-log.redb"));

    let vote = openraft::raft::VoteRequest::new(crate::raft::vote(99, 1, false), None);
    let request = Request::Raft {
        to: lab.members["c3"].cluster.id,
        call: crate::raft::RaftCall::Vote(vote),
    };
    let (peers, c3) = (&lab.any().cluster.peers, name("c3"));
    let answer = peer::ask::<()>(peers, &c3, &request, Duration::from_secs(60)).await;
    assert!(answer.unwrap_err().has_reason("damaged"));

    // It dies once it has been readmitted, before it has heard so.
    lab.members["c3"].departure(Duration::ZERO).await;
    lab.stop("c3").await;
    fs::remove_file(recovery::repair_folder(&lab.folder("c3")).join("identity.json")).unwrap();
    lab.start("c3", None).await.unwrap();
    lab.repair("c3").await;

    // Once it has archived the same receipts, both exports begin at the same one.
    let floor_at = |member| lab.members[member].cluster.record.floor().unwrap();
    eventually(async || (floor_at("c3") == floor_at("c1")).then_some(())).await;
    let history = lab.history("c3").await;
    assert!(history == lab.history("c1").await);
    let repairs = history
        .iter()
        .filter(|it| it.capability_id.as_str().contains("member_repaired"));
    assert_eq!(repairs.count(), 1);
    eventually(async || lab.any().cluster.damage_alarms().is_empty().then_some(())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_leader_whose_scrub_finds_damage_takes_a_sound_copy_from_the_others() {
    let mut lab = Facility::of(&["c1", "c2", "c3"]).await;
    let leader = lab.leader().await;
    let sound = lab.history(leader).await;
    flip_in(&lab.folder(leader).join("state.redb"), "operator:o");
    assert!(lab.alarm_at(leader).await.message.contains("state.redb"));
    let refusal = lab.members[leader].cluster.authority().unwrap_err();
    assert!(refusal.has_reason("damaged"));
    lab.repair(leader).await;
    assert_eq!(lab.history(leader).await[..sound.len()], sound);
}

#[tokio::test(flavor = "multi_thread")]
async fn damaged_files_are_replaced_from_another_member_and_never_served() {
    let mut lab = Facility::of(&["c1", "c2"]).await;
    let names = fill(&lab).await;
    let [artifact, archive] = names.clone().map(|name| lab.folder("c2").join(name));
    let at_c1 = names.map(|name| fs::read(lab.folder("c1").join(name)).unwrap());
    let [sound_artifact, sound_archive] = at_c1;
    let digest = Digest::of_bytes(&sound_artifact);
    let state = lab.any().cluster.state();
    let device = state.directory.keys().next().unwrap();

    // The bench is gone. The first download leaves the member sure of its copy.
    let client = lab.client("c2");
    assert!(client.artifact(device, digest).await.unwrap() == sound_artifact);
    let mut flipped = sound_artifact.clone();
    flipped[100_000] ^= 1;
    fs::write(&artifact, &flipped).unwrap();
    assert!(client.artifact(device, digest).await.unwrap() == sound_artifact);
    assert!(fs::read(&artifact).unwrap() == sound_artifact);
    assert!(fs::read(artifact.with_extension("damaged")).unwrap() == flipped);

    lab.stop("c2").await;
    flip_in(&archive, "completed");
    fs::remove_file(&artifact).unwrap();
    lab.start("c2", None).await.unwrap();
    let is_whole = |path, sound: &Vec<u8>| fs::read(path).is_ok_and(|now| now == *sound);
    let are_whole = || is_whole(&archive, &sound_archive) && is_whole(&artifact, &sound_artifact);
    eventually(async || are_whole().then_some(())).await;
    eventually(async || lab.any().cluster.damage_alarms().is_empty().then_some(())).await;
}
