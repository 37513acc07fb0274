//! What every device of a bench shares.

use std::collections::BTreeMap;
use std::time::Duration;

use fabric_facade::shares::{Shares, Sharing};
use fabric_link::FacilityClock;
use fabric_proto::bench::MAX_OPEN_COMMANDS;
use fabric_schemas::chain::Head;
use fabric_schemas::manifest::Mode;
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::receipt::{Act, Receipt, Status};
use fabric_schemas::{
    CapabilityId, CommandId, DeviceId, Digest, EndpointId, InstanceId, ReceiptId,
};
use fabric_schemas::{Code, Labels, MhsError, Name, SessionId, Timestamp};
use parking_lot::RwLock;
use serde_json::Value;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::events::Events;
use crate::journal::{Continuity, Journal, write_failed};
use crate::sessions::Sessions;
use crate::workload::Workload;

/// How long past its deadline a call may take to be answered. A member waits a little longer.
pub const GRACE: Duration = Duration::from_millis(700);

const COMMAND_SHARING: Sharing = Sharing {
    places: MAX_OPEN_COMMANDS,
    reserved: 64,
    few: 4,
};

/// Which way a call came.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Cluster,
    Local,
}

/// A call's times, on this bench's clock.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub route: Route,
    /// When the facility first had the request. A stop since then has overtaken it.
    pub at_facility: Instant,
    /// When it was passed on to this bench. The remaining times in it count from here.
    pub sent: Instant,
    pub deadline: Instant,
}

impl Arrival {
    pub fn is_overdue(&self) -> bool {
        Instant::now() >= self.deadline
    }
}

pub struct Context {
    pub name: Name,
    pub endpoint_id: EndpointId,
    pub clock: FacilityClock,
    pub journal: Journal,
    pub sessions: Sessions,
    pub events: Events,
    pub workload: Workload,
    /// One place for each open command. Stops and retries need none.
    pub capacity: Shares,
    /// One for each retry that waits, or those would fill the link.
    pub retries: Shares,
    /// Since when no control member has been linked.
    pub alone_since: watch::Sender<Option<Instant>>,
    pub continuity: watch::Sender<Continuity>,
    /// The digest of each device's configuration, which its receipts name.
    pub configurations: RwLock<BTreeMap<DeviceId, Digest>>,
    /// A reload has changed the devices, and the cluster has yet to say that it knows.
    pub untold: watch::Sender<bool>,
    /// Tells this start of the process from every other.
    pub run: InstanceId,
    /// The end of this bench's chain in the facility's record, as last heard.
    pub recorded: watch::Sender<Head>,
    /// Somebody waits for the newest receipts to reach the record.
    pub ship_now: Notify,
    pub shutdown: CancellationToken,
    /// Cancelled late in a shutdown, once the last receipts have had their time to leave.
    pub parting: CancellationToken,
    /// Work that a clean shutdown waits for.
    pub tasks: TaskTracker,
}

impl Context {
    pub fn new(
        name: Name,
        clock: FacilityClock,
        journal: Journal,
        shutdown: CancellationToken,
    ) -> Self {
        Self {
            name,
            endpoint_id: journal.genesis().endpoint_id.clone(),
            recorded: watch::Sender::new(journal.genesis().head()),
            clock,
            journal,
            sessions: Sessions::default(),
            events: Events::default(),
            workload: Workload::default(),
            capacity: Shares::new(COMMAND_SHARING),
            retries: Shares::new(COMMAND_SHARING),
            alone_since: watch::Sender::new(Some(Instant::now())),
            continuity: watch::Sender::new(Continuity::Whole),
            configurations: RwLock::default(),
            untold: watch::Sender::new(false),
            run: InstanceId::generate(),
            ship_now: Notify::new(),
            shutdown,
            parting: CancellationToken::new(),
            tasks: TaskTracker::new(),
        }
    }

    /// For the record, and for calibration dates. No window or expiry runs on it.
    pub fn now(&self) -> Timestamp {
        Timestamp::now().max(self.clock.now())
    }

    /// Whether it can take commands, and if not, why.
    pub fn readiness(&self) -> Result<(), MhsError> {
        if self.shutdown.is_cancelled() {
            let error = MhsError::new(Code::Unavailable, "the bench is shutting down");
            return Err(error.reason("shutting_down"));
        }
        self.continuity.borrow().check()?;
        let healthy = self.journal.is_healthy();
        healthy.then_some(()).ok_or_else(write_failed)
    }

    /// Who acts when nobody asked.
    pub fn principal(&self) -> Principal {
        Principal::new(
            format!("service:bench/{}", self.name),
            PrincipalKind::Service,
        )
    }

    /// A receipt of this bench's chain, for its writer to fill in.
    pub fn begin(&self, act: Act) -> Receipt {
        let mut receipt = Receipt::begin(ReceiptId::generate(), act, self.now());
        let origin = &mut receipt.vendor.fabric;
        origin.bench = Some(self.name.clone());
        origin.chain = Some(self.journal.chain());
        origin.configuration = self.configurations.read().get(&receipt.device_id).copied();
        origin.clock_unsynchronised = !self.clock.is_synchronised();
        receipt
    }

    /// A `completed` receipt for something that the bench does unasked.
    pub fn own_receipt(
        &self,
        device: &DeviceId,
        mode: Mode,
        class: &'static str,
        input: Value,
    ) -> Receipt {
        let mut receipt = self.begin(Act {
            endpoint_id: self.endpoint_id.clone(),
            device_id: device.clone(),
            mode,
            principal: self.principal(),
            session_id: SessionId::transient(),
            labels: Labels::default(),
            command_id: CommandId::generate(),
            capability_id: CapabilityId::literal(class),
            resource: None,
            input,
        });
        receipt.status = Status::Completed;
        receipt.ended_at = Some(receipt.accepted_at);
        receipt
    }
}
