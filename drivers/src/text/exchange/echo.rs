//! Taking out the echo of a line that was sent, on a port whose profile declares none.
//!
//! Many two-wire RS-485 adapters receive their own transmission, with or without an instrument.

use std::collections::VecDeque;

/// The most lines that a stop can send without reading in between.
const MAX_OWED: usize = 64;

#[derive(Default)]
pub struct Echo {
    /// Whether the port echoes. None until a reply has come with an echo before it, or without.
    is_present: Option<bool>,
    /// The lines sent since the last reply, with their terminators, that have not come back.
    owed: VecDeque<Vec<u8>>,
    was_heard: bool,
}

fn leading_blanks(bytes: &[u8]) -> usize {
    let is_blank = |byte: &&u8| byte.is_ascii_whitespace() || **byte == 0;
    bytes.iter().take_while(is_blank).count()
}

impl Echo {
    /// With `is_declared`, the profile says that the port echoes.
    pub fn new(is_declared: bool) -> Self {
        Self {
            is_present: is_declared.then_some(true),
            ..Self::default()
        }
    }

    /// With `could_be_reply`, the instrument may answer by repeating the line. A copy of it is
    /// then taken for an echo only on a port that is known to echo.
    pub fn expect(&mut self, line: &[u8], could_be_reply: bool) {
        let line = &line[leading_blanks(line)..];
        if self.is_present.unwrap_or(!could_be_reply) && !line.is_empty() {
            self.owed.truncate(MAX_OWED - 1);
            self.owed.push_back(line.into());
        }
    }

    /// Removes echoes from the front. Returns whether what is left may be the start of one.
    pub fn strip(&mut self, inbox: &mut Vec<u8>) -> bool {
        loop {
            let start = leading_blanks(inbox);
            let (rest, mut owed) = (&inbox[start..], self.owed.iter().map(Vec::as_slice));
            let Some(found) = owed.clone().position(|line| rest.starts_with(line)) else {
                return !rest.is_empty() && owed.any(|line| line.starts_with(rest));
            };
            inbox.drain(..start + self.owed[found].len());
            self.owed.drain(..=found);
            self.was_heard = true;
        }
    }

    /// The instrument has answered, so every echo has come that ever will.
    pub fn note_reply(&mut self) {
        if self.was_heard || !self.owed.is_empty() {
            self.is_present = Some(self.was_heard);
        }
        self.owed.clear();
        self.was_heard = false;
    }

    /// The port is out of step, perhaps because it echoes after all.
    pub fn reconsider(&mut self) {
        self.is_present.take_if(|is_present| !*is_present);
    }
}
