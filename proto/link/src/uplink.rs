//! A bench's links to the control members, and what it asks of them.

mod answering;
mod renewal;
mod replies;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fabric_evidence::SealedBatch;
use fabric_proto::pb::{self, Nothing};
use fabric_proto::reply::MemberReply;
use fabric_proto::wire::Wire;
use fabric_proto::{Appended, Question};
use fabric_schemas::chain::Head;
use fabric_schemas::owner::SessionState;
use fabric_schemas::{Code, MhsError, Name, SessionId};
use fabric_trust::Identity;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tonic::transport::Channel;
use tonic::{Response, Status};

use crate::find::Finder;
use crate::linked::Linked;
use crate::wire::benches_client::BenchesClient;
use crate::{BenchService, Discovery, FacilityClock, LinkError, tls, wire};

/// How many calls a bench runs at once, from all members. Urgent ones are not counted.
pub const MAX_OPEN_CALLS: usize = 4096;
/// Long enough for a member to wait out an election.
const ASK_TIMEOUT: Duration = Duration::from_secs(10);

type Client = BenchesClient<Channel>;

#[derive(Clone)]
pub struct Uplink(Arc<Bench>);

struct Bench {
    identity: Identity,
    service: Arc<dyn BenchService>,
    clock: FacilityClock,
    finder: Arc<Finder>,
    linked: Linked<Client>,
    open_calls: Semaphore,
    /// The member that answered last, which is asked first.
    preferred: Mutex<Option<Name>>,
}

impl Uplink {
    /// Links to every member that it can find, until `cancel`.
    pub fn start(
        identity: Identity,
        clock: FacilityClock,
        discovery: Discovery,
        service: Arc<dyn BenchService>,
        cancel: CancellationToken,
    ) -> Result<Self, LinkError> {
        let finder = Arc::new(Finder::for_holder(&identity, clock.clone(), &discovery)?);
        let anonymous = tls::connector(identity.ca().fingerprint(), None, clock.clone())?;
        let bench = Arc::new(Bench {
            identity,
            service,
            clock,
            finder: finder.clone(),
            linked: Linked::default(),
            open_calls: Semaphore::new(MAX_OPEN_CALLS),
            preferred: Mutex::default(),
        });
        let uplink = Self(bench.clone());
        let renewing = renewal::keep_certified(bench.clone(), anonymous);
        tokio::spawn(cancel.clone().run_until_cancelled_owned(renewing));
        let link = move |found| answering::link(bench.clone(), found);
        tokio::spawn(
            cancel.run_until_cancelled_owned(async move { finder.keep_linked(link).await }),
        );
        Ok(uplink)
    }

    /// The members whose welcome this bench has acted on, and that are linked still.
    pub fn members(&self) -> watch::Receiver<BTreeSet<Name>> {
        self.0.linked.names()
    }

    /// The end of this bench's chain in the facility's record.
    pub async fn recorded(&self) -> Result<Head, MhsError> {
        self.ask(|mut member| async move { member.recorded(Nothing {}).await })
            .await
    }

    /// A batch may arrive twice: a member that fails to answer may have passed it on.
    pub async fn append(&self, batch: SealedBatch) -> Result<Appended, MhsError> {
        let batch: &pb::SealedBatch = &wire::check_size(batch.to_wire())?;
        self.ask(|mut member| async move { member.append(batch.clone()).await })
            .await
    }

    /// How long each session has left, or how it ended.
    pub async fn sessions(
        &self,
        ids: Vec<SessionId>,
    ) -> Result<BTreeMap<SessionId, SessionState>, MhsError> {
        let ids: &pb::SessionIds = &wire::check_size(ids.to_wire())?;
        self.ask(|mut member| async move { member.sessions(ids.clone()).await })
            .await
    }

    pub async fn consult<T>(&self, question: &Question) -> Result<T, MhsError>
    where
        T: TryFrom<MemberReply, Error = MhsError>,
    {
        let message: &pb::Question = &wire::check_size(question.to_wire())?;
        let asked = self.ask(|mut member| async move { member.consult(message.clone()).await });
        let reply: MemberReply = asked
            .await
            .map_err(|error| wire::name_if_unknown(error, "the member", question.wire_name()))?;
        reply.try_into()
    }

    /// Asks each linked member in turn, until one answers or refuses for good.
    async fn ask<T, W, F>(&self, send: impl Fn(Client) -> F) -> Result<T, MhsError>
    where
        T: Wire<W>,
        F: Future<Output = Result<Response<W>, Status>>,
    {
        let mut names: Vec<Name> = self.members().borrow().iter().cloned().collect();
        let preferred = self.0.preferred.lock().clone();
        names.sort_by_key(|name| Some(name) != preferred.as_ref());
        let mut failure = closed("no control member is linked".to_owned());
        for name in names {
            let Some(member) = self.0.linked.get(&name) else {
                continue;
            };
            failure = match timeout(ASK_TIMEOUT, send(member)).await {
                Ok(Ok(answer)) => {
                    *self.0.preferred.lock() = Some(name);
                    return Ok(T::from_wire(answer.into_inner())?);
                }
                Ok(Err(status)) => wire::refusal(&status)
                    .unwrap_or_else(|| closed(format!("lost {name}: {}", wire::explain(&status)))),
                Err(_) => closed(format!("{name} did not answer in time")),
            };
            if !failure.retryable {
                break;
            }
        }
        Err(failure)
    }
}

fn closed(message: String) -> MhsError {
    MhsError::new(Code::TransportClosed, message)
        .remedy("Check that the control members run and that this bench can reach them.")
}
