//! How the parts of a plan's run send requests, get replies and wait.
//!
//! Each part has a `poll` that goes as far as it can, and returns None while it waits. The runner
//! polls a plan again at each event for it. To cancel a part is to drop it: a reply that nobody
//! takes is ignored.

use std::time::{Duration, Instant};

use fabric_plan::PlanId;
use fabric_proto::bench::{BenchCall, CommandRef};
use fabric_schemas::backoff::Backoff;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, DeviceId, MhsError, RawJson};

use super::protocol::{Action, Reply, Request, Ticket};
use crate::Context;
use crate::context::Outbox;

const BENCH_ANSWERS_WITHIN: Duration = Duration::from_secs(10);

pub(super) struct Io<'a> {
    pub cx: Context<'a>,
    pub out: &'a mut Outbox<Action>,
    pub plan: PlanId,
    pub last_ticket: &'a mut u64,
    /// The reply that this event brought, until it is taken.
    pub reply: Option<(Ticket, Result<Reply, MhsError>)>,
    /// The earliest time that a part is waiting for.
    pub wake_at: Instant,
}

impl Io<'_> {
    /// None until that time has come.
    pub fn wait_until(&mut self, at: Instant) -> Option<()> {
        if at > self.cx.now {
            self.wake_at = self.wake_at.min(at);
            return None;
        }
        Some(())
    }

    pub fn backoff(&mut self, first: Duration, longest: Duration) -> Backoff {
        self.out.backoff(first, longest)
    }
}

/// One request and its reply. Once it has given the reply, it can be used for the next request.
#[derive(Default)]
pub(super) struct Exchange {
    not_before: Option<Instant>,
    ticket: Option<Ticket>,
}

impl Exchange {
    /// Delays the next request.
    pub fn pause(&mut self, pause: Duration, io: &Io) {
        self.not_before = Some(io.cx.now + pause);
    }

    /// Whether a request is out.
    pub fn is_waiting(&self) -> bool {
        self.ticket.is_some()
    }

    pub fn poll(
        &mut self,
        io: &mut Io,
        request: impl FnOnce() -> Request,
    ) -> Option<Result<Reply, MhsError>> {
        if let Some(ticket) = self.ticket {
            let (_, reply) = io.reply.take_if(|(to, _)| *to == ticket)?;
            *self = Self::default();
            return Some(reply);
        }
        io.wait_until(self.not_before.unwrap_or(io.cx.now))?;
        *io.last_ticket += 1;
        let ticket = Ticket {
            plan: io.plan,
            number: *io.last_ticket,
        };
        self.ticket = Some(ticket);
        io.out.push(Action::Request(ticket, Box::new(request())));
        None
    }

    /// A call to the bench of `device`.
    pub fn call_bench(
        &mut self,
        io: &mut Io,
        device: &DeviceId,
        call: impl FnOnce() -> BenchCall,
    ) -> Option<Result<Reply, MhsError>> {
        let Some(bench) = device.bench() else {
            return Some(Err(fabric_access::rights::unknown_device(device)));
        };
        let deadline = io.cx.now + BENCH_ANSWERS_WITHIN;
        self.poll(io, || Request::CallBench {
            bench,
            call: call(),
            deadline,
        })
    }

    /// The command's present receipt, if its bench has ever had it.
    pub fn find_command(
        &mut self,
        io: &mut Io,
        command: &CommandRef,
    ) -> Option<Result<Option<Receipt>, MhsError>> {
        let call = || BenchCall::GetCommand(command.clone());
        let reply = self.call_bench(io, &command.device_id, call)?;
        Some(found_command(reply.and_then(Reply::of_bench)))
    }
}

/// Reads the answer to [`BenchCall::GetCommand`]. None if the bench has never had the command.
pub fn found_command(answer: Result<RawJson, MhsError>) -> Result<Option<Receipt>, MhsError> {
    match answer {
        Err(error) if error.has_reason("command_unknown") => Ok(None),
        answer => serde_json::from_str(answer?.get())
            .map(Some)
            .map_err(|error| {
                let message = format!("the bench's receipt cannot be read: {error}");
                MhsError::new(Code::TransportProtocol, message)
            }),
    }
}
