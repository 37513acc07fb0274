//! The log and the database together: wherever an entry is, it is found, and it survives.

use fabric_node_core::Entry;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{ReceiptId, Timestamp};

use super::log::MARK_OFFSET;
use super::test_disk::{Health, TestDisk};
use super::*;
use crate::tests::rig::{Rig, eventually};

struct Desk {
    disk: TestDisk,
    journal: Journal,
    recovered: Recovered,
    model: Receipt,
}

impl Desk {
    async fn new() -> Self {
        let rig = Rig::new(|_| {}).await;
        let mut model = rig.send(&rig.write(1.0)).await;
        model.evidence = None;
        let genesis = rig.bench.context.journal.genesis();
        Self::on(TestDisk::default(), genesis, model)
    }

    fn on(disk: TestDisk, genesis: &Genesis, model: Receipt) -> Self {
        let (journal, recovered) = Journal::open(disk.opener(), genesis.clone()).unwrap();
        Self {
            disk,
            journal,
            recovered,
            model,
        }
    }

    fn after_power_cut(&self, damage: impl FnOnce(&TestDisk)) -> Self {
        let disk = self.disk.after_power_cut();
        damage(&disk);
        Self::on(disk, self.journal.genesis(), self.model.clone())
    }

    async fn try_file(&self, id: CommandId, kilobytes: usize) -> Result<(), MhsError> {
        let receipt = Receipt {
            receipt_id: ReceiptId::generate(),
            command_id: id,
            output: Some("x".repeat(kilobytes * 1024).into()),
            ..self.model.clone()
        };
        self.journal.write(Write {
            request: None,
            entry: Entry::Checkpoint,
            ledger: Some((receipt.device_id.clone(), Box::default())),
        });
        let entry = Entry::receipt(receipt, Filing::Outcome);
        self.journal.submit(entry.into()).await
    }

    async fn file(&self, kilobytes: usize) -> CommandId {
        let id = CommandId::generate();
        self.try_file(id, kilobytes).await.unwrap();
        id
    }

    async fn knows(&self, id: CommandId) -> bool {
        let found = self.journal.outcome(&self.model.device_id, id).await;
        found.unwrap().is_some_and(|it| it.receipt.command_id == id)
    }

    fn head(&self) -> Head {
        *self.journal.head().borrow()
    }
}

#[tokio::test]
async fn every_receipt_is_found_and_survives_as_the_files_take_turns() {
    let (desk, mut ids) = (Desk::new().await, Vec::new());
    for kilobytes in [300, 1, 300, 300, 300, 1, 2000, 1, 300, 700, 300, 1] {
        ids.push(desk.file(kilobytes).await);
        let restarted = desk.after_power_cut(|_| {});
        assert_eq!(restarted.head(), desk.head());
        assert!(restarted.knows(ids[ids.len() - 1]).await && desk.knows(ids[ids.len() / 2]).await);
    }
    let mut head = desk.journal.genesis().head();
    while head != desk.head() {
        let page = desk.journal.after(head.seq, 5, usize::MAX).await.unwrap();
        assert!(!page.is_empty());
        (page.iter()).for_each(|it| assert_eq!(head.append(&it.body), it.link));
    }
}

#[tokio::test]
async fn an_id_is_remembered_whatever_time_it_claims() {
    let desk = Desk::new().await;
    let now = i128::from(Timestamp::now().as_ms());
    let ids = [-now, -1000, 0, 30_000, 61_000, 1 << 40]
        .map(|ms| CommandId::from_u128((now + ms).cast_unsigned() << 80));
    for id in ids.into_iter().chain([CommandId::from_u128(u128::MAX)]) {
        assert!(!desk.knows(id).await);
        desk.try_file(id, 0).await.unwrap();
        assert!(desk.knows(id).await);
        desk.journal.read(|_| Ok(())).await.unwrap();
        assert!(desk.knows(id).await);
    }
    let restarted = desk.after_power_cut(|_| {});
    for id in ids {
        assert!(desk.knows(id).await && restarted.knows(id).await);
    }
}

#[tokio::test]
async fn a_frame_that_was_torn_is_dropped_and_the_journal_goes_on() {
    let desk = Desk::new().await;
    let (whole, before, torn) = (desk.file(1).await, desk.head(), desk.file(8).await);
    let restarted = desk.after_power_cut(|disk| {
        disk.edit(LOG_FILES[0], |log| log[12_288..].fill(0));
        // A frame that was torn was never synced, and so never marked.
        disk.edit(LOG_FILES[1], |log| log[MARK_OFFSET as usize..].fill(0));
    });
    assert_eq!(restarted.head(), before);
    assert_eq!(restarted.journal.incident(), None);
    let next = restarted.file(1).await;
    let again = restarted.after_power_cut(|_| {});
    assert!(again.knows(whole).await && again.knows(next).await && !again.knows(torn).await);
}

#[tokio::test]
async fn damage_to_the_last_frame_is_told_from_a_torn_write() {
    let desk = Desk::new().await;
    let (whole, damaged) = (desk.file(1).await, desk.file(8).await);
    // Once the writer is idle, the mark survives a power cut too.
    let log = |disk: &TestDisk| disk.bytes(LOG_FILES[1]);
    eventually(async || log(&desk.disk.after_power_cut()) == log(&desk.disk)).await;
    let restarted = desk.after_power_cut(|disk| disk.edit(LOG_FILES[0], |it| it[12_288..].fill(0)));
    let incident = restarted.journal.incident().unwrap();
    assert!(incident.message.starts_with(LOG_FILES[0]), "{incident:?}");
    assert_eq!(restarted.head(), desk.head());
    assert!(restarted.knows(whole).await && restarted.journal.check_not_lost(damaged).is_err());
}

#[tokio::test]
async fn a_database_that_is_older_than_its_log_reaches_back_is_damage() {
    let desk = Desk::new().await;
    let old = desk.disk.after_power_cut().bytes(DATABASE);
    for _ in 0..3 {
        desk.file(1100).await;
        desk.journal.read(|_| Ok(())).await.unwrap();
    }
    let restored = desk.after_power_cut(|disk| disk.edit(DATABASE, |file| *file = old.to_vec()));
    assert!(restored.recovered.bench.is_damaged);
}

#[tokio::test]
async fn the_log_of_another_chain_is_not_replayed() {
    let desk = Desk::new().await;
    desk.file(1).await;
    let mut genesis = desk.journal.genesis().clone();
    genesis.instance_salt.push('0');
    let other = Desk::on(TestDisk::default(), &genesis, desk.model.clone());
    let foreign = desk.disk.bytes(LOG_FILES[0]).to_vec();
    let mixed = other.after_power_cut(|disk| disk.edit(LOG_FILES[0], |file| *file = foreign));
    assert!(mixed.recovered.bench.is_damaged);
    assert_eq!(mixed.head(), genesis.head());
}

#[tokio::test]
async fn a_frame_of_a_newer_version_is_refused_and_left_alone() {
    let desk = Desk::new().await;
    let disk = desk.disk.after_power_cut();
    let frame = [b"\xFFJ\xFE", &fabric_storage::frame::encode(2, b"G")[..]].concat();
    disk.edit(LOG_FILES[0], |log| {
        log[4096..][..frame.len()].copy_from_slice(&frame)
    });
    let opened = Journal::open(disk.opener(), desk.journal.genesis().clone());
    assert!(matches!(opened, Err(JournalError::NewerFrame(2))));
    assert_eq!(disk.names(), desk.disk.names());
}

#[tokio::test]
async fn a_power_cut_at_any_step_of_a_salvage_loses_nothing_more() {
    let desk = Desk::new().await;
    let ids = [desk.file(1).await, desk.file(1).await];
    desk.journal.read(|_| Ok(())).await.unwrap();
    let logged = desk.file(1).await;
    let disk = desk.disk.after_power_cut();
    disk.edit(DATABASE, |file| file[..4096].fill(0));
    let damaged = disk.bytes(DATABASE);
    let open = |disk| Desk::on(disk, desk.journal.genesis(), desk.model.clone());
    for cut in disk.power_cuts_during(|| drop(open(disk.clone()))) {
        let restarted = open(cut.clone());
        assert!(restarted.recovered.bench.is_damaged);
        assert_eq!(restarted.head(), desk.head());
        for id in ids.into_iter().chain([logged]) {
            assert!(restarted.knows(id).await);
        }
        let is_kept = |name: &String| name.starts_with("damaged-") && cut.bytes(name) == damaged;
        assert!(cut.names().iter().any(is_kept));
    }
}

#[tokio::test]
async fn a_database_that_fails_loses_nothing_and_ends_up_refusing_entries() {
    for health in [Health::Failing, Health::Lying] {
        let desk = Desk::new().await;
        desk.disk.set_database(health);
        let first = desk.file(1100).await;
        eventually(async || !desk.journal.is_healthy()).await;
        assert!(desk.knows(first).await);
        if health == Health::Failing {
            desk.file(16 * 1024).await;
            assert!(desk.try_file(CommandId::generate(), 0).await.is_err());
        }
        assert_eq!(desk.after_power_cut(|_| {}).head(), desk.head());

        desk.disk.set(Health::Sound);
        eventually(async || desk.journal.is_healthy()).await;
        desk.file(0).await;
        assert_eq!(
            desk.journal.read(View::position).await.unwrap().head,
            desk.head()
        );
    }
}

#[tokio::test]
async fn a_file_that_could_not_grow_is_left_with_no_hole() {
    let desk = Desk::new().await;
    let length = || desk.disk.bytes(LOG_FILES[0]).len();
    let allocated = length();
    desk.disk.set(Health::Full);
    assert!(desk.try_file(CommandId::generate(), 4096).await.is_err());
    desk.journal.close().await;
    assert_eq!(length(), allocated);
}

#[tokio::test]
async fn no_receipt_can_be_read_before_the_head_has_reached_it() {
    let desk = Desk::new().await;
    let (index, head) = (desk.journal.index.clone(), desk.journal.head());
    // While this is held, the writer cannot move the head.
    let held = head.borrow();
    let filing = desk.try_file(CommandId::generate(), 1);
    let _it_is_queued = futures::FutureExt::now_or_never(filing);
    let (tell, read) = std::sync::mpsc::channel();
    std::thread::spawn(move || {
        for _ in 0..60_000 {
            if index.backlog(|it| it.after(0).is_some()) {
                return tell.send(()).unwrap();
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    });
    let is_read_early = read.recv_timeout(Duration::from_millis(300)).is_ok();
    drop(held);
    assert!(!is_read_early);
    read.recv().unwrap();
    assert_eq!(desk.head().seq, 1);
}
