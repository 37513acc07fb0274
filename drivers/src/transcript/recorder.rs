//! Writing down what passes on a line, in the form of a transcript.

use std::collections::BTreeMap;

use super::Bytes;
use crate::Direction;

#[derive(Default)]
pub struct Recorder {
    greeting: Bytes,
    /// Each request, and all that came before the next.
    exchanges: Vec<(Bytes, Bytes)>,
}

impl Recorder {
    pub fn note(&mut self, direction: Direction, bytes: &[u8]) {
        match (direction, self.exchanges.last_mut()) {
            (Direction::Sent, _) => self.exchanges.push((bytes.to_vec(), Bytes::new())),
            (Direction::Received, Some((_, reply))) => reply.extend(bytes),
            (Direction::Received, None) => self.greeting.extend(bytes),
        }
    }

    /// The transcript's text. With `is_binary`, every byte is in hexadecimal.
    pub fn text(&self, is_binary: bool) -> String {
        let line = |mark: char, bytes: &[u8]| match bytes {
            [] => String::new(),
            _ => format!("{mark} {}\n", escape(bytes, is_binary)),
        };
        let mut text = line('<', &self.greeting);
        let mut first_replies = BTreeMap::new();
        for (request, reply) in &self.exchanges {
            // A request that gets another reply than at first may depend on the one before it, as
            // the second step of an exchange does.
            let is_as_before = *first_replies.entry(request).or_insert(reply) == reply;
            text += &line(if is_as_before { '>' } else { '+' }, request);
            text += &line('<', reply);
        }
        text
    }
}

/// Bytes as a transcript writes them.
pub fn escape(bytes: &[u8], is_binary: bool) -> String {
    let spell = |(index, byte): (usize, &u8)| match byte {
        _ if is_binary => format!("\\x{byte:02x}"),
        b' ' if index == 0 || index + 1 == bytes.len() => "\\x20".to_owned(),
        b'"' | b'\'' => char::from(*byte).to_string(),
        _ => byte.escape_ascii().to_string(),
    };
    bytes.iter().enumerate().map(spell).collect()
}
