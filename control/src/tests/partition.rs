//! A member that hears its benches and callers, and none of the other members.

use fabric_control_core::fixtures::name;
use fabric_facade::Endpoint;
use fabric_facade::client::Client;
use fabric_proto::bench::{BenchCall, HistoryPart};
use fabric_schemas::history::Selection;
use fabric_schemas::{CommandId, MhsError, Timestamp};
use serde_json::{Value, json};

use super::facility::{Facility, deadline, eventually, origin, patiently};

const MEMBERS: [&str; 3] = ["c1", "c2", "c3"];

/// Drops every message between `alone` and the others, or with None, no message.
fn cut_off(lab: &Facility, alone: Option<&str>) {
    for (own, member) in &lab.members {
        let is_cut = |other: &&str| alone == Some(*own) || alone == Some(*other);
        *member.service.deaf_to.write() = MEMBERS.into_iter().filter(is_cut).map(name).collect();
    }
}

async fn write(client: &Client, session: &Value) -> Result<Value, MhsError> {
    let params = json!({
        "session_id": session["session_id"], "command_id": CommandId::generate(),
        "device_id": "mhs://lab/b1/psu", "resource_id": "main", "patch": {"level": 1},
        "deadline_ms": 60_000,
    });
    client.call("mhs.resource.write", params).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_follower_or_leader_that_is_cut_off_loses_its_authority_and_still_stops() {
    let lab = Facility::of(&MEMBERS).await;
    let bench = lab.add_bench("b1").await;
    let _linked = lab.link(&bench).await;
    let open = json!({"device_ids": ["mhs://lab/b1/psu"], "ttl_s": 3600});
    let session = eventually(async || {
        lab.client("c1")
            .call("mhs.session.open", open.clone())
            .await
            .ok()
    })
    .await;

    for is_leader in [false, true] {
        for member in MEMBERS {
            patiently(async || write(&lab.client(member), &session).await)
                .await
                .unwrap();
        }
        let leader = lab.leader().await;
        let mut members = MEMBERS.into_iter();
        let alone = members.find(|it| (*it == leader) == is_leader).unwrap();
        let (client, other) = (
            lab.client(alone),
            MEMBERS.into_iter().find(|it| *it != alone),
        );
        cut_off(&lab, Some(alone));
        eventually(async || lab.members[alone].cluster.authority().err()).await;

        let (calls, stops) = (*bench.commands.lock(), bench.stops.lock().len());
        let refusal = write(&client, &session).await.unwrap_err();
        assert!(refusal.has_reason("no_quorum"), "{refusal}");
        assert!(!client.is_ready().await && *bench.commands.lock() == calls);
        let stop = client
            .call("mhs.safety.estop", json!({"reason": "smoke"}))
            .await;
        assert_eq!(stop.unwrap()["status"], "completed");
        assert!(bench.stops.lock().len() > stops);

        let majority = lab.client(other.unwrap());
        patiently(async || write(&majority, &session).await)
            .await
            .unwrap();
        cut_off(&lab, None);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_follower_that_cannot_catch_up_says_that_its_history_may_lack_a_file() {
    let lab = Facility::of(&MEMBERS).await;
    let bench = lab.add_bench("b1").await;
    let _linked = lab.link(&bench).await;
    let leader = lab.leader().await;
    let follower = MEMBERS.into_iter().find(|it| *it != leader).unwrap();
    let is_said_to_lag = async || {
        let call = BenchCall::QueryHistory(Selection {
            device_id: "mhs://lab/b1/psu".parse().unwrap(),
            field: "level".to_owned(),
            resource: None,
            since: Timestamp::from_ms(0),
            until: Timestamp::now(),
            count: 1,
            is_reduced: false,
        });
        let (api, b1) = (&lab.members[follower].api, name("b1"));
        let answer = api.ask(&b1, call, origin(), deadline()).await.unwrap();
        let reasons = HistoryPart::try_from(answer).unwrap().history.incomplete;
        reasons.iter().any(|it| it.contains("behind"))
    };
    eventually(async || (!is_said_to_lag().await).then_some(())).await;
    // Its authority lasts some seconds more.
    cut_off(&lab, Some(follower));
    assert!(is_said_to_lag().await);
}
