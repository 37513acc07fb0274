//! The machines of a simulated facility, and what they all share.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use ed25519_dalek::SigningKey;
use fabric_control_core::state::PublicKey;
use fabric_fault_points::DiskState;
use fabric_schemas::ids::{Generated, IdSource};
use fabric_schemas::{Digest, EndpointId, Name, Timestamp};
use fastrand::Rng;

use super::executor::{Executor, Process};
use super::network::{Connection, Network};
use crate::facility::{Host, NAME, Size};
use crate::history::{Event, History};

/// The start of 2026.
const EPOCH_MS: u64 = 1_767_225_600_000;

pub struct Machine {
    key: RefCell<SigningKey>,
    /// The latest, which may be dead.
    process: RefCell<Process>,
    /// Whether its service manager starts it again.
    pub is_wanted: Cell<bool>,
    /// Its disk is empty, and nothing starts it until it has been admitted.
    pub awaits_token: Cell<bool>,
    /// A member whose copy is damaged. It takes no part in raft until it has been readmitted.
    pub is_damaged: Cell<bool>,
    pub clock_offset_ms: Cell<i64>,
    pub disk: Cell<DiskState>,
    /// Since its process started.
    pub has_had_bad_disk: Cell<bool>,
}

impl Machine {
    pub fn key(&self) -> SigningKey {
        self.key.borrow().clone()
    }

    /// The key that follows its present one.
    pub fn next_key(&self) -> SigningKey {
        SigningKey::from_bytes(&Digest::of_bytes(self.key.borrow().as_bytes()).0)
    }

    pub fn renew_key(&self) {
        self.key.replace(self.next_key());
    }

    pub fn public_key(&self) -> PublicKey {
        PublicKey::from(&self.key.borrow().verifying_key())
    }

    pub fn process(&self) -> Process {
        self.process.borrow().clone()
    }
}

pub struct World {
    pub executor: Rc<Executor>,
    pub size: Size,
    pub endpoint: EndpointId,
    pub network: Rc<Network>,
    pub history: Arc<History>,
    machines: BTreeMap<Host, Machine>,
    ids: RefCell<IdSource>,
}

impl Deref for World {
    type Target = Executor;

    fn deref(&self) -> &Executor {
        &self.executor
    }
}

impl World {
    pub fn new(size: Size, mut rng: Rng) -> Rc<Self> {
        let mut ids = IdSource::seeded(rng.u64(..));
        let executor = Executor::new(rng);
        let machine = |host: Host| {
            let process = Process::new(&executor, host);
            process.kill();
            let machine = Machine {
                key: RefCell::new(SigningKey::from_bytes(&ids.bytes())),
                awaits_token: Cell::new(false),
                is_damaged: Cell::new(false),
                process: RefCell::new(process),
                is_wanted: Cell::new(true),
                clock_offset_ms: Cell::new(0),
                disk: Cell::new(DiskState::Sound),
                has_had_bad_disk: Cell::new(false),
            };
            (host, machine)
        };
        Rc::new(Self {
            machines: size.hosts().into_iter().map(machine).collect(),
            endpoint: EndpointId::of(&Name::literal(NAME)),
            network: Network::new(&executor),
            history: Arc::default(),
            ids: RefCell::new(ids),
            executor,
            size,
        })
    }

    pub fn machine(&self, host: Host) -> &Machine {
        &self.machines[&host]
    }

    /// Gives the machine a new process, and a disk that works again.
    pub fn boot(&self, host: Host) -> Process {
        let machine = self.machine(host);
        machine.disk.set(DiskState::Sound);
        machine.has_had_bad_disk.set(false);
        machine.process.replace(Process::new(&self.executor, host));
        machine.process()
    }

    pub fn connect(&self, one: Host, other: Host) -> Option<Connection> {
        let end = |host| (host, self.machine(host).process());
        self.network.connect([end(one), end(other)])
    }

    pub fn true_time(&self) -> Timestamp {
        Timestamp::from_ms(EPOCH_MS).plus(self.elapsed())
    }

    pub fn time_at(&self, host: Host) -> Timestamp {
        let offset_ms = self.machine(host).clock_offset_ms.get();
        Timestamp::from_ms(self.true_time().as_ms().saturating_add_signed(offset_ms))
    }

    pub fn new_id<T: Generated>(&self) -> T {
        self.ids.borrow_mut().next(self.true_time())
    }

    pub fn id_source(&self) -> IdSource {
        self.ids.borrow_mut().fork()
    }

    pub fn note(&self, event: Event) {
        self.history.note(self.now(), event);
    }
}
