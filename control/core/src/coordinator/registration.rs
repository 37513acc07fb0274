//! Keeps the cluster's list of a bench's devices equal to what the bench says on its link.

use std::time::Duration;

use fabric_proto::Hello;
use fabric_schemas::{Digest, MhsError};

use super::protocol::{Action, LinkId, Outbox, ProposalPurpose, Timer};
use super::request::Request;
use crate::Context;
use crate::state::{BenchDescription, Change};

const HELLO_WITHIN: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

pub(super) struct Registration {
    link: LinkId,
    description: BenchDescription,
    /// Whether the bench said this just now. After a reload it tells one member of its new
    /// devices, and an older description from this member would then undo that.
    is_fresh: bool,
    /// The cluster's device list when the bench was last asked to repeat its hello.
    listed_when_asked: Option<Digest>,
    request: Request,
}

impl Registration {
    pub fn new(link: LinkId, hello: Hello) -> Self {
        Self {
            description: BenchDescription::of_hello(link.bench.clone(), hello),
            link,
            is_fresh: true,
            listed_when_asked: None,
            request: Request::default(),
        }
    }

    /// It proposes only when the two lists differ.
    pub fn advance(&mut self, cx: Context, out: &mut Outbox) {
        let is_fresh = std::mem::take(&mut self.is_fresh);
        let Some(bench) = cx.state.benches.get(&self.link.bench) else {
            return;
        };
        let genesis = bench.chain.as_ref().map(|chain| &chain.genesis);
        let is_listed = bench.described == Some(self.description.digest)
            && genesis == Some(&self.description.genesis);
        if is_listed || !self.request.begin(cx.now) {
            return;
        }
        if !is_fresh {
            self.listed_when_asked = bench.described;
            return out.push(Action::RepeatHello {
                link: self.link.clone(),
                deadline: cx.now + HELLO_WITHIN,
            });
        }
        if let Err(refusal) = cx.state.check_description(&self.description) {
            return self.on_proposed(Some(refusal), cx, out);
        }
        let change = Change::Describe(Box::new(self.description.clone()));
        let proposal = Box::new(out.proposal(change, cx));
        let purpose = ProposalPurpose::Description(self.link.clone());
        out.push(Action::Propose { purpose, proposal });
    }

    pub fn on_hello(&mut self, hello: Option<Hello>, cx: Context, out: &mut Outbox) {
        // A bench that has just been reloaded is about to register its devices by itself.
        let Some(hello) = hello.filter(|hello| !hello.is_untold) else {
            return self.retry_later(cx, out);
        };
        let name = &self.link.bench;
        let listed = cx.state.benches.get(name).and_then(|bench| bench.described);
        self.description = BenchDescription::of_hello(name.clone(), hello);
        self.is_fresh = listed == self.listed_when_asked;
        self.request.reset();
    }

    pub fn on_proposed(&mut self, refusal: Option<MhsError>, cx: Context, out: &mut Outbox) {
        match refusal {
            Some(refusal) if !refusal.retryable => {
                let bench = &self.link.bench;
                tracing::error!(%bench, %refusal, "the bench's devices were not registered");
                self.request.finish();
            }
            _ => self.retry_later(cx, out),
        }
    }

    fn retry_later(&mut self, cx: Context, out: &mut Outbox) {
        let timer = Timer::Link(self.link.clone());
        self.request.retry(LONGEST_PAUSE, timer, cx, out);
    }
}
