//! P10 and P11: an output does not outlive its owner, and an owner is told when it is cut.

use std::time::Instant;

use fabric_drivers::simulated::{Switcher, Switching};

use fabric_schemas::Code;
use fabric_schemas::owner::INTERRUPTED;
use fabric_schemas::receipt::Status;
use serde_json::json;

use super::{Case, Promise, Verdict};
use crate::facility::Change;

use crate::history::{Call, Event};
use crate::request::Request;
use crate::shifts::{Ending, Shift};

/// A shift in which the oven was switched on, with what the oven and the owner saw of it.
struct Story<'a> {
    case: &'a Case<'a>,
    shift: &'a Shift,
    over: Instant,
    /// From the first time that it was switched on.
    log: Vec<&'a Switching>,
    /// Those to switch it on.
    commands: Vec<&'a Call>,
}

pub fn check(case: &Case, verdict: &mut Verdict) {
    for (over, event) in &case.observed.events {
        if let Event::Shift(shift) = event
            && let Some(story) = Story::of(case, shift, *over)
        {
            story.check_told(verdict);
            match shift.is_abandoned {
                true => story.check_switched_off(verdict),
                false => story.check_left_on(verdict),
            }
        }
    }
}

/// Whether its caller cannot know that it is over.
fn is_in_doubt(call: &Call) -> bool {
    call.receipt.is_none() && !call.was_denied()
}

impl<'a> Story<'a> {
    fn of(case: &'a Case<'a>, shift: &'a Shift, over: Instant) -> Option<Self> {
        let log = case.observed.switchings[&shift.oven].iter();
        let log = log.filter(|it| (shift.began..over).contains(&it.at));
        let log: Vec<_> = log.skip_while(|it| it.by != Switcher::Command).collect();
        let calls = case.observed.calls.iter().map(|call| &**call);
        let switches =
            |it: &&Call| matches!(it.request, Request::SwitchOn(oven, ..) if oven == shift.oven);
        let (commands, others): (Vec<_>, Vec<_>) =
            (calls.filter(switches)).partition(|it| it.session.as_ref() == Some(&shift.session));
        // An earlier owner's command that was still on its way may have taken the oven back.
        let is_disputed = others.iter().any(|call| {
            let Request::SwitchOn(_, id, _) = call.request else {
                return false;
            };
            let has_acted = case.recorded(id).any(|it| it.status != Status::Rejected);
            is_in_doubt(call) && has_acted && call.began < over && !was_seen(case, shift, call)
        });
        // A bench that loses its disk stops the oven, and forgets whom to tell.
        let is_forgotten = case
            .losses_after(shift.oven.host(), shift.began)
            .any(|it| it.began < over);
        (!log.is_empty() && !is_disputed && !is_forgotten).then_some(Self {
            case,
            shift,
            over,
            log,
            commands,
        })
    }

    fn subject(&self) -> String {
        let (oven, at) = (self.shift.oven, self.case.time(self.log[0].at));
        format!("{oven}, which was switched on at {at},")
    }

    fn is_on(&self, at: Instant) -> bool {
        self.case.is_on(self.shift.oven, at)
    }

    /// The shift ends only when the oven is off, or the whole facility has had ample time.
    fn check_switched_off(&self, verdict: &mut Verdict) {
        let (subject, ending) = (self.subject(), self.shift.ending);
        // A command whose answer was lost may switch it on just as the shift sees it off.
        let is_unsure =
            self.commands.iter().any(|it| is_in_doubt(it)) && self.log.iter().any(|it| !it.is_on);
        verdict.expect(Promise::P10, !self.is_on(self.over) || is_unsure, || {
            format!("{subject} outlived its owner ({ending:?})")
        });
        if let Some(close) = self
            .confirmed_close()
            .filter(|_| ending == Ending::SessionIsAbandoned)
        {
            verdict.expect(Promise::P10, !self.is_on(close.ended), || {
                let at = self.case.time(close.ended);
                format!(
                    "{subject} was on at {at}, when the answer to its abandonment said otherwise"
                )
            });
        }
    }

    /// The session's close, if the bench has acted on it.
    fn confirmed_close(&self) -> Option<&Call> {
        let close = self.shift.end.as_deref()?;
        let notes = &close.answer.as_ref().ok()?["x-fabric"];
        (notes["unreachable"] == json!([]) && notes["unconfirmed"] == json!([])).then_some(close)
    }

    /// Judged only where nothing else could have had the bench switch it off.
    fn check_left_on(&self, verdict: &mut Verdict) {
        let Some(end) = self.shift.end.as_ref().filter(|it| it.answer.is_ok()) else {
            return;
        };
        let is_plain =
            |it: &&Call| matches!(it.status(), Some(Status::Completed | Status::Rejected));
        if self.shift.cut.is_some() || !self.commands.iter().all(is_plain) || self.was_disturbed() {
            return;
        }
        verdict.expect(Promise::P10, self.is_on(self.over), || {
            let (subject, at) = (self.subject(), self.case.time(end.ended));
            format!("{subject} went off, though its owner ended in order by {at}")
        });
    }

    /// Whether a stop or a restart of the bench may have come into it.
    fn was_disturbed(&self) -> bool {
        let (observed, oven) = (self.case.observed, self.shift.oven);
        let is_stopped = observed.calls.iter().any(|call| {
            let is_own = match call.request {
                Request::Stop(Some(device)) | Request::Safe(device) => device == oven,
                Request::Stop(None) => call.via.is_member() || call.via == oven.host(),
                _ => false,
            };
            // One that was not confirmed and stored may be delivered at any later time.
            let is_over = (call.receipt.as_ref())
                .is_some_and(|it| it.status == Status::Completed && it.evidence.is_some());
            is_own && call.began < self.over && (call.ended > self.shift.began || !is_over)
        });
        let upsets = |(at, event): &(Instant, Event)| match event {
            Event::Process(host, Change::Started) => *host == oven.host() && *at > self.shift.began,

            _ => false,
        };
        let mut events = observed.events.iter().filter(|(at, _)| *at < self.over);
        is_stopped || events.any(upsets)
    }

    /// Each time that the owner goes on after the bench has cut its output, it must have been told.
    fn check_told(&self, verdict: &mut Verdict) {
        let mut cut = None;
        for pair in self.log.windows(2) {
            let (before, now) = (pair[0], pair[1]);
            if now.by == Switcher::Stop && before.by == Switcher::Command {
                cut = Some(now.at);
                *verdict.judged.entry(Promise::P11).or_default() += 1;
            } else if now.by == Switcher::Command
                && let Some(cut) = cut.take()
                && !self.may_know(cut, now.at)
            {
                let (cut, again) = (self.case.time(cut), self.case.time(now.at));
                let breach = format!(
                    "{} was cut at {cut}, and its owner went on at {again} untold",
                    self.subject()
                );
                verdict.breaches.push((Promise::P11, breach));
            }
        }
    }

    /// A plan never goes on: it fails at its next step.
    fn may_know(&self, cut: Instant, again: Instant) -> bool {
        let tells = |call: &Call| match call.was_denied() {
            true => call.error().is_some_and(|error| {
                error.has_reason(INTERRUPTED) || error.code == Code::EstopEngaged
            }),
            // Its own work was cut short, or the answer that told it was lost.
            false => call.status() != Some(Status::Completed),
        };
        let mut calls = self.commands.iter().filter(|it| it.began < again);
        calls.any(|it| it.ended > cut && tells(it) || it.ended <= cut && is_in_doubt(it))
    }
}

/// Whether the oven got this command of an earlier shift before `shift` began.
fn was_seen(case: &Case, shift: &Shift, call: &Call) -> bool {
    let mut log = case.observed.switchings[&shift.oven].iter();
    log.any(|it| it.by == Switcher::Command && (call.began..shift.began).contains(&it.at))
}
