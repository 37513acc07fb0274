//! Reads that no profile makes, so that their answers can be told from any late reply.
//!
//! A profile reads one bit, or 1, 2 or 4 registers.

use tokio_modbus::{Request, Response};

const BITS: u16 = 17;
const WORDS: u16 = 3;

/// Chooses the marker read for one unit. Units ignore some reads, so each kind is tried in turn
/// until one is answered, if only with an exception.
pub struct Markers {
    /// The unit's latest read of anything but an input bit.
    usual: Request<'static>,
    /// How many have gone unanswered.
    ignored: usize,
    answers_inputs: bool,
}

impl Default for Markers {
    fn default() -> Self {
        Self {
            usual: Request::ReadHoldingRegisters(0, 1),
            ignored: 0,
            answers_inputs: false,
        }
    }
}

impl Markers {
    /// The marker to send next. Input bits come first. A unit that ignores those is asked for a
    /// longer run of what it usually reads: starting at that address, or ending there in case its
    /// table does.
    pub fn current(&self) -> Request<'static> {
        let turn = if self.answers_inputs {
            0
        } else {
            self.ignored % 3
        };
        let start = |at: u16, count: u16| match turn {
            1 => at.min(u16::MAX - (count - 1)),
            _ => at.saturating_sub(count - 1),
        };
        match self.usual {
            _ if turn == 0 => Request::ReadDiscreteInputs(0, BITS),
            Request::ReadCoils(at, _) => Request::ReadCoils(start(at, BITS), BITS),
            Request::ReadInputRegisters(at, _) => {
                Request::ReadInputRegisters(start(at, WORDS), WORDS)
            }
            Request::ReadHoldingRegisters(at, _) => {
                Request::ReadHoldingRegisters(start(at, WORDS), WORDS)
            }
            _ => Request::ReadDiscreteInputs(0, BITS),
        }
    }

    pub fn note_request(&mut self, request: &Request<'static>) {
        if is_usual(request) {
            self.usual = request.clone();
        }
    }

    pub fn note_answer(&mut self) {
        self.answers_inputs = matches!(self.current(), Request::ReadDiscreteInputs(..));
    }

    pub fn note_silence(&mut self) {
        self.ignored = self.ignored.saturating_add(1);
    }

    /// Whether an exception to this request may really be a marker's, and the reply still to come.
    pub fn resembles(&self, request: &Request) -> bool {
        matches!(request, Request::ReadDiscreteInputs(..)) || self.ignored > 0 && is_usual(request)
    }
}

fn is_usual(request: &Request) -> bool {
    matches!(
        request,
        Request::ReadCoils(..)
            | Request::ReadInputRegisters(..)
            | Request::ReadHoldingRegisters(..)
    )
}

pub fn answers_one(response: &Response) -> bool {
    match response {
        Response::ReadCoils(bits) | Response::ReadDiscreteInputs(bits) => bits.len() > 8,
        Response::ReadInputRegisters(words) | Response::ReadHoldingRegisters(words) => {
            words.len() == usize::from(WORDS)
        }
        _ => false,
    }
}
