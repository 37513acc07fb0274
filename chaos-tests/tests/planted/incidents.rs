//! Lost disks, damaged files and wrong clocks: at a sound facility, and at one that is let down.

use std::fs;

use chaos_tests::check::{Observed, Promise, judge};
use chaos_tests::facility::{Change, Kind};
use chaos_tests::faults::Step;
use chaos_tests::history::Event;
use chaos_tests::incidents::{Incident, Operator};
use chaos_tests::persist;
use chaos_tests::request::{Command, Request};
use fabric_fault_points::{DiskState, Order};
use fabric_schemas::Code;
use fastrand::Rng;

use crate::lab::{BENCH, Lab, MEMBER, device};

const JOURNAL: [&str; 3] = ["journal.redb", "journal.wal0", "journal.wal1"];
const FIVE_YEARS_MS: i64 = 5 * 365 * 86_400_000;

/// The member gives a receipt that only its memory has, and loses that just after the bench's disk.
async fn lose_the_bench_and_the_members_memory() -> Observed {
    let lab = Lab::start(1).await;
    lab.complete(MEMBER, &Command::new(device(Kind::Psu), 1.5))
        .await;
    let lie = Order::Disk(DiskState::Lying);
    lab.trial.apply(Step::Tell(MEMBER, lie));
    let member = lab.trial.facility.process(MEMBER);
    lab.until("the lie", || member.struck().contains(&lie))
        .await;
    lab.complete(MEMBER, &Command::new(device(Kind::Pump), 21.5))
        .await;

    let mut operator = Operator::new(&lab.trial, Incident::LostDisk, BENCH, Rng::with_seed(1));
    operator.cause().await.unwrap();
    lab.trial.apply(Step::CutPower(MEMBER));
    lab.until("the power cut", || member.pid().is_none()).await;
    lab.trial.apply(Step::Start(MEMBER));
    operator.mend().await.unwrap();
    lab.trial.conclude().await
}

#[tokio::test]
async fn p4_catches_a_member_that_forgets_what_it_gave_unless_it_was_lost_too() {
    let mut observed = lose_the_bench_and_the_members_memory().await;
    let verdict = judge(&observed);
    assert_eq!(verdict.breaches, []);
    assert!(verdict.lost > 0);

    // As if the member had run all along.
    observed.events.retain(|(_, event)| {
        !matches!(
            event,
            Event::Step(Step::Tell(MEMBER, _) | Step::CutPower(MEMBER))
                | Event::Process(MEMBER, Change::Started | Change::Ended(_))
        )
    });
    let verdict = judge(&observed).to_string();
    assert!(
        verdict.contains("P4: ") && verdict.contains("given by c1"),
        "{verdict}"
    );
}

#[tokio::test]
async fn p13_catches_damage_that_passes_every_check() {
    let lab = Lab::start(1).await;
    let data = lab.trial.facility.folder_of(BENCH).join("data");
    lab.trial.apply(Step::Kill(MEMBER));
    lab.trial.apply(Step::Kill(BENCH));
    let stale = JOURNAL.map(|name| (data.join(name), fs::read(data.join(name)).unwrap()));
    lab.start_the_bench().await;
    lab.complete(BENCH, &Command::new(device(Kind::Pump), 21.5))
        .await;

    // The disk gives back older blocks, each with a checksum that is right.
    let incident = Incident::FlippedBits { is_running: false };
    let operator = Operator::new(&lab.trial, incident, BENCH, Rng::with_seed(1));
    lab.trial.apply(Step::Kill(BENCH));
    for (path, bytes) in stale {
        fs::write(path, bytes).unwrap();
    }
    lab.trial.apply(Step::Start(BENCH));
    operator.mend().await.unwrap();
    lab.expect_breach(Promise::P13, "took the retry of 21.5")
        .await;
}

#[tokio::test]
async fn the_time_rule_catches_a_facility_whose_every_clock_is_years_ahead() {
    let lab = Lab::start(1).await;
    for host in [MEMBER, BENCH] {
        lab.trial
            .apply(Step::Tell(host, Order::Clock(FIVE_YEARS_MS)));
    }
    let has_expired = || async {
        let opened = lab
            .trial
            .callers
            .call(MEMBER, Request::Open(device(Kind::Oven), 3600))
            .await;
        anyhow::ensure!(
            opened.failed_with(Code::TokenExpired),
            "{}",
            opened.outcome()
        );
        Ok(())
    };
    persist(has_expired).await.unwrap();
    // No caller could work in it again, so the facility is judged as it stands.
    let observed = lab
        .trial
        .observe(Err(anyhow::anyhow!("it was left unhealed")))
        .await;
    let verdict = judge(&observed).to_string();
    assert!(verdict.contains("Time: the call at"), "{verdict}");
}
