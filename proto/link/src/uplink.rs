//! A bench's links to the control members, and what it asks of them.

mod answering;
mod renewal;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use fabric_evidence::SealedBatch;
use fabric_proto::pb::{Json, Nothing};
use fabric_proto::{Appended, Question};
use fabric_schemas::chain::Head;
use fabric_schemas::owner::SessionState;
use fabric_schemas::{Code, MhsError, Name, SessionId};
use fabric_trust::Identity;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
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
    favourite: Mutex<Option<Name>>,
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
            favourite: Mutex::default(),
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
        let batch = &request(&batch)?;
        self.ask(|mut member| async move { member.append(batch.clone()).await })
            .await
    }

    /// How long each session has left, or how it ended.
    pub async fn sessions(
        &self,
        ids: Vec<SessionId>,
    ) -> Result<BTreeMap<SessionId, SessionState>, MhsError> {
        let ids = &request(&ids)?;
        self.ask(|mut member| async move { member.sessions(ids.clone()).await })
            .await
    }

    pub async fn consult<T: DeserializeOwned>(&self, question: &Question) -> Result<T, MhsError> {
        let question = &request(question)?;
        self.ask(|mut member| async move { member.consult(question.clone()).await })
            .await
    }

    /// Asks each linked member in turn, until one answers or refuses for good.
    async fn ask<T, F>(&self, send: impl Fn(Client) -> F) -> Result<T, MhsError>
    where
        T: DeserializeOwned,
        F: Future<Output = Result<Response<Json>, Status>>,
    {
        let mut names: Vec<Name> = self.members().borrow().iter().cloned().collect();
        let favourite = self.0.favourite.lock().clone();
        names.sort_by_key(|name| Some(name) != favourite.as_ref());
        let mut failure = closed("no control member is linked".to_owned());
        for name in names {
            let Some(member) = self.0.linked.get(&name) else {
                continue;
            };
            failure = match timeout(ASK_TIMEOUT, send(member)).await {
                Ok(Ok(answer)) => {
                    *self.0.favourite.lock() = Some(name);
                    return wire::decode(&answer.into_inner().text);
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

fn request(document: &impl Serialize) -> Result<Json, MhsError> {
    wire::check_size(wire::encode(document)).map(|text| Json { text })
}

fn closed(message: String) -> MhsError {
    MhsError::new(Code::TransportClosed, message)
        .remedy("Check that the control members run and that this bench can reach them.")
}
