//! What the parts of a bench's runtime share.

use std::path::PathBuf;
use std::sync::Arc;

use fabric_drivers::OpcUaCertificate;
use fabric_link::FacilityClock;
use fabric_node_core::{Now, write_failed};
use fabric_schemas::chain::Head;
use fabric_schemas::{Code, EndpointId, InstanceId, MhsError, Name, Timestamp};
use fabric_trust::Identity;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use crate::events::Events;
use crate::history::History;
use crate::journal::{Continuity, Journal};
use crate::stranded::Stranded;

pub struct Context {
    pub name: Name,
    pub endpoint_id: EndpointId,
    pub clock: FacilityClock,
    pub journal: Journal,
    /// Its data folder. None if its journal is on a disk that a test simulates.
    pub folder: Option<PathBuf>,
    /// Absent from a bench that was not started from a file.
    pub identity: Option<Identity>,
    /// Those of earlier holders of its name. They stay open so that members can copy their artifacts.
    pub former_journals: Mutex<Vec<Arc<Journal>>>,
    /// What the record may lack of those journals: each one's folder, and a message.
    pub former_losses: Mutex<Vec<(PathBuf, String)>>,
    /// Inherited receipts that a restored record lacks.
    pub stranded: Mutex<Option<Stranded>>,
    /// Former journals have been offered to the facility, as at every start and after every restore.
    pub handed_over: Notify,
    pub events: Events,
    /// Absent from a bench that was not started from a file.
    pub history: Option<History>,
    /// Whether any control member is linked.
    pub is_linked: watch::Sender<bool>,
    pub continuity: watch::Sender<Continuity>,
    /// A reload has changed the devices, and the cluster has yet to say that it knows.
    pub untold: watch::Sender<bool>,
    /// Tells this start of the process from every other.
    pub run: InstanceId,
    /// The end of this bench's chain in the facility's record, as last heard.
    pub recorded: watch::Sender<Head>,
    /// As last read, if a device has needed one.
    pub opc_ua_certificate: watch::Sender<Option<OpcUaCertificate>>,
    /// Somebody waits for the newest receipts to reach the record.
    pub ship_now: Notify,
    pub shutdown: CancellationToken,
    /// Cancelled late in a shutdown, once the last receipts have had their time to leave.
    pub parting: CancellationToken,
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
            folder: None,
            identity: None,
            endpoint_id: journal.genesis().endpoint_id.clone(),
            recorded: watch::Sender::new(journal.genesis().head()),
            clock,
            journal,
            former_journals: Mutex::default(),
            former_losses: Mutex::default(),
            stranded: Mutex::default(),
            handed_over: Notify::new(),
            events: Events::default(),
            history: None,
            is_linked: watch::Sender::new(false),
            continuity: watch::Sender::new(Continuity::Whole),
            untold: watch::Sender::new(false),
            run: InstanceId::generate(),
            opc_ua_certificate: watch::Sender::new(None),
            ship_now: Notify::new(),
            shutdown,
            parting: CancellationToken::new(),
        }
    }

    /// For the record, and for calibration dates. No window or expiry runs on it.
    pub fn now(&self) -> Timestamp {
        self.clock.wall().0
    }

    pub fn read_clocks(&self) -> Now {
        let (wall, is_synchronised) = self.clock.wall();
        Now {
            instant: std::time::Instant::now(),
            running_ms: self.journal.running_ms(),
            wall,
            is_synchronised,
            record_seq: self.clock.record_seq(),
        }
    }

    pub fn history(&self) -> Result<&History, MhsError> {
        let absent = || MhsError::new(Code::UnsupportedFeature, "this bench keeps no history");
        self.history.as_ref().ok_or_else(absent)
    }

    /// Whether it can take commands, and if not, why.
    pub fn readiness(&self) -> Result<(), MhsError> {
        if self.shutdown.is_cancelled() {
            let error = MhsError::new(Code::Unavailable, "the bench is shutting down");
            return Err(error.reason("shutting_down"));
        }
        self.continuity.borrow().for_core().check()?;
        if (self.journal.incident()).is_some_and(|it| it.awaits_operator()) {
            return Err(fabric_node_core::damaged());
        }
        let healthy = self.journal.is_healthy();
        healthy.then_some(()).ok_or_else(write_failed)
    }
}
