//! A simulated member, as the runtime of the real handlers.
//!
//! The handlers expect a member that many threads share. A simulation has one thread, and
//! [`SendWrapper`] checks that nothing leaves it.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use fabric_access::quota::AuditEvent;
use fabric_control_methods::runtime::{BenchLinks, NoticeLog, Runtime};
use fabric_proto::bench::BenchCall;
use fabric_proto::reply::BenchReply;
use fabric_schemas::principal::Principal;
use fabric_schemas::{MhsError, Name};
use send_wrapper::SendWrapper;

use super::member::Member;

pub fn runtime(member: &Rc<Member>) -> Runtime {
    let shared = Arc::new(Shared(SendWrapper::new(member.clone())));
    Runtime {
        cluster: member.cluster.shared(),
        benches: shared.clone(),
        notices: shared,
    }
}

struct Shared(SendWrapper<Rc<Member>>);

#[async_trait]
impl BenchLinks for Shared {
    fn ready(&self) -> BTreeSet<Name> {
        self.0.ready_benches()
    }

    async fn call(
        &self,
        bench: &Name,
        call: BenchCall,
        within: Duration,
    ) -> Result<BenchReply, MhsError> {
        let now = self.0.cluster.world.now();
        SendWrapper::new(async { self.0.call_bench(bench, call, now, now + within).await }).await
    }
}

/// No rule reads the receipts of refusals and alerts.
#[async_trait]
impl NoticeLog for Shared {
    fn note(&self, _: &Principal, _: AuditEvent) {}

    async fn stored(&self) {}
}
