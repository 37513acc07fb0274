//! A model of a bench's own endpoint, whose one caller is that bench's operator.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use fabric_access::rights::Directory;
use fabric_access::session::{SessionChange, Sessions};
use fabric_access::{Caller, Grant};
use fabric_facade::clearance::live_session;
use fabric_node_core::{Arrival, Route};
use fabric_schemas::manifest::Verb;
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::{Object, SessionId};
use serde_json::json;

use super::bench::Bench;
use super::received::{Knowledge, Received, Served, device_id, patience};
use crate::request::Request;

pub struct Local {
    pub bench: Rc<Bench>,
    caller: Caller,
    directory: Arc<Directory>,
    sessions: RefCell<Sessions>,
}

impl Local {
    pub fn new(bench: Rc<Bench>) -> Self {
        let manifests = bench.hello().manifests.into_iter();
        let directory: Directory = manifests
            .map(|it| (it.device_id.clone(), Arc::new(it)))
            .collect();
        let directory = Arc::new(directory);
        let name = format!("operator:bench/{}", bench.hardware.host);
        let operator = Principal::new(name, PrincipalKind::Operator);
        let grants = [Grant::everywhere(&operator, &Verb::ALL)];
        Self {
            caller: Caller::new(operator, &grants, directory.clone()),
            bench,
            directory,
            sessions: RefCell::default(),
        }
    }

    pub async fn serve(
        &self,
        session: Option<SessionId>,
        request: Request,
        params: Object,
    ) -> Served {
        let (bench, world) = (&self.bench, &self.bench.world);
        // Sessions here run on the bench's monotonic clock, which no fault moves.
        let now = world.true_time();
        let find = |id| live_session(&self.caller, self.sessions.borrow().get(&id).cloned(), now);
        let received = Received {
            caller: self.caller.clone(),
            session: session.map(find).transpose()?,
            request,
            params,
            arrived: world.now(),
        };
        let Some(device) = received.request.named_device() else {
            let session = Box::new(received.new_session(world, &self.directory)?);
            let opened = self
                .sessions
                .borrow_mut()
                .apply(SessionChange::Open(session), now)?;
            return Ok(json!({"session_id": opened.session.id}));
        };
        let known = Knowledge {
            device: &self.directory[&device_id(device)],
            permits: &[],
            authority: Ok(()),
            now,
        };
        let arrival = Arrival {
            route: Route::Local,
            at_facility: received.arrived,
            sent: received.arrived,
            deadline: received.arrived + patience(&received.request),
        };
        let call = received.bench_call(world, known)?;
        Ok(received.result(bench.clone().call(call, arrival).await?))
    }
}
