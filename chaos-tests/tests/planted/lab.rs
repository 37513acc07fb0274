//! A small facility, and ways to break it.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::ensure;
use chaos_tests::check::{Promise, Verdict, judge};
use chaos_tests::drill::Drill;
use chaos_tests::facility::{Device, Host, Kind, Size};
use chaos_tests::faults::Step;
use chaos_tests::recovery::await_whole;
use chaos_tests::request::Command;
use chaos_tests::trial::Trial;
use chaos_tests::{binary, persist};
use fabric_fault_points::{DiskState, Order};
use fabric_schemas::receipt::Status;
use fastrand::Rng;
use tempfile::TempDir;

pub const BENCH: Host = Host::Bench(1);
pub const MEMBER: Host = Host::Member(1);

pub fn device(kind: Kind) -> Device {
    Device { bench: 1, kind }
}

pub struct Lab {
    pub trial: Arc<Trial>,
    pub folder: TempDir,
}

impl Lab {
    pub async fn start(members: u8) -> Self {
        // `cargo test --workspace` builds it, for the tests of its own package.
        let binary = Path::new(env!("CARGO_BIN_EXE_chaos-tests")).with_file_name("labfabric");
        binary::expect_fault_points(&binary).unwrap();
        let (folder, size) = (
            TempDir::new().unwrap(),
            Size {
                members,
                benches: 1,
            },
        );
        let trial = Trial::start(&binary, folder.path(), size).await.unwrap();
        Self { trial, folder }
    }

    pub fn drill(&self) -> Drill<'_> {
        Drill::new(&self.trial, Rng::with_seed(1))
    }

    pub async fn complete(&self, via: Host, command: &Command) {
        let call = self.trial.callers.command(via, command).await;
        assert_eq!(call.status(), Some(Status::Completed), "{}", call.outcome());
    }

    pub async fn until(&self, what: &str, holds: impl Fn() -> bool) {
        let attempt = || async {
            ensure!(holds(), "still waiting for {what}");
            Ok(())
        };
        persist(attempt).await.unwrap();
    }

    /// Restarts the bench with a mistake in one of its profiles.
    pub async fn misdescribe(&self, profile: &str, old: &str, new: &str) {
        self.trial.apply(Step::Kill(BENCH));
        let path = self.trial.facility.folder_of(BENCH).join(profile);
        let text = fs::read_to_string(&path).unwrap();
        assert!(text.contains(old), "{profile} has no {old:?}");
        fs::write(path, text.replace(old, new)).unwrap();
        self.trial.apply(Step::Start(BENCH));
        await_whole(&self.trial).await.unwrap();
    }

    /// From here on the bench's disk only pretends to sync.
    pub async fn make_the_disk_lie(&self) {
        let lie = Order::Disk(DiskState::Lying);
        self.trial.apply(Step::Tell(BENCH, lie));
        let bench = self.trial.facility.process(BENCH);
        self.until("the lie", || bench.struck().contains(&lie))
            .await;
    }

    /// Returns once the bench is back, with nothing that it wrote since its disk began to lie.
    pub async fn cut_the_power(&self) {
        self.trial.apply(Step::CutPower(BENCH));
        let bench = self.trial.facility.process(BENCH);
        self.until("the power cut", || bench.pid().is_none()).await;
        self.trial.apply(Step::CutLinks(BENCH, MEMBER));
        self.start_the_bench().await;
    }

    pub async fn start_the_bench(&self) {
        self.trial.apply(Step::Start(BENCH));
        let client = self.trial.facility.client(BENCH, "operator").unwrap();
        let ready = || async {
            ensure!(client.is_ready().await, "the bench is not ready");
            Ok(())
        };
        persist(ready).await.unwrap();
    }

    /// With no member to take its receipts, the bench alone knows what it does next.
    pub async fn start_forgetful() -> Self {
        let lab = Self::start(1).await;
        lab.trial.apply(Step::Kill(MEMBER));
        lab.make_the_disk_lie().await;
        lab
    }

    pub async fn verdict(&self) -> Verdict {
        judge(&self.trial.conclude().await)
    }

    pub async fn expect_breach(&self, promise: Promise, saying: &str) {
        let verdict = self.verdict().await;
        let mut breaches = verdict.breaches.iter();
        let is_caught = breaches.any(|(of, what)| *of == promise && what.contains(saying));
        assert!(
            is_caught,
            "no {promise:?} that says {saying:?} in:\n{verdict}"
        );
    }
}
