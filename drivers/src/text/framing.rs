//! Between bytes on the line and the text of commands and replies: where a reply ends, its
//! encoding, and the frame around it. There is no I/O here.

use std::sync::Arc;

use super::checksum::Spelling;
use super::settings::{ADDRESS, CHECKSUM, Encoding, ReplyLength, Settings, TEXT};
use crate::wire::{Piece, Template, latin1};

pub const FLOW_CONTROL: [u8; 2] = [0x11, 0x13];

pub struct Framing {
    settings: Arc<Settings>,
    /// What `{address}` stands for.
    address: String,
    ends: Vec<Vec<u8>>,
    /// How many bytes of a reply's frame follow its terminator.
    trailer_bytes: Option<usize>,
    /// A serial driver hands on a byte with the wrong parity as NUL.
    has_parity: bool,
    drops_flow_control: bool,
}

/// Where the first reply in some bytes ends.
pub struct End {
    /// Without its terminator.
    pub at: usize,
    /// With its terminator.
    pub length: usize,
    /// The next bytes could make this a longer prompt.
    pub may_grow: bool,
}

/// A reply without its frame.
#[derive(Default)]
pub struct Heard {
    pub text: String,
    /// What is wrong with it, as in "which has …".
    pub damage: Option<&'static str>,
}

impl End {
    /// For a reply that has no terminator.
    pub fn after(length: usize) -> Self {
        Self {
            at: length,
            length,
            may_grow: false,
        }
    }
}

impl Framing {
    /// With `means_flow_control`, XON and XOFF are part of what the instrument says.
    pub fn new(
        settings: Arc<Settings>,
        address: String,
        has_parity: bool,
        means_flow_control: bool,
    ) -> Self {
        let ends = settings.reply_ends().into_iter();
        let ends = ends.map(|end| end.replace(&format!("{{{ADDRESS}}}"), &address));
        let has_raw_bytes = settings.is_binary()
            || (settings.checksum).is_some_and(|it| it.spelling == Spelling::Bytes);
        let mut framing = Self {
            ends: ends.map(|end| settings.bytes(&end)).collect(),
            trailer_bytes: None,
            has_parity: has_parity && !has_raw_bytes,
            drops_flow_control: !means_flow_control && !has_raw_bytes,
            address,
            settings,
        };
        framing.trailer_bytes = framing.measure_trailer();
        framing
    }

    /// A reply's frame may hold the terminator, as in STX, text, ETX, checksum.
    fn measure_trailer(&self) -> Option<usize> {
        let frame = self.settings.reply_frame.as_ref()?;
        let (_, tail) = frame.around(TEXT)?;
        let [end] = self.ends.as_slice() else {
            return None;
        };
        let (before, _) = tail.around(CHECKSUM)?;
        let at = memchr::memmem::find(&self.wrap(&before, &self.address, b""), end)?;
        Some(self.wrap(&tail, &self.address, b"").len() - at - end.len())
    }

    /// All that is sent for a command.
    pub fn encode(&self, command: &str) -> Vec<u8> {
        let mut line = self.settings.bytes(command);
        if let Some(frame) = &self.settings.send_frame {
            line = self.wrap(frame, &self.address, &line);
        }
        line.extend(self.settings.bytes(&self.settings.send_terminator));
        line
    }

    fn wrap(&self, frame: &Template, address: &str, text: &[u8]) -> Vec<u8> {
        let mut bytes = Vec::new();
        for part in frame.pieces() {
            let more = match part {
                Piece::Text(literal) | Piece::Bytes(literal) => self.settings.bytes(literal),
                Piece::Placeholder(name) => match (name.as_str(), self.settings.checksum) {
                    (ADDRESS, _) => address.into(),
                    (CHECKSUM, Some(checksum)) => checksum.after(&bytes),
                    _ => text.into(),
                },
            };
            bytes.extend(more);
        }
        bytes
    }

    /// Appends what came outside a block of binary data.
    pub fn take_in(&self, inbox: &mut Vec<u8>, bytes: &[u8]) {
        let is_kept = |byte: &&u8| !self.drops_flow_control || !FLOW_CONTROL.contains(byte);
        inbox.extend(bytes.iter().filter(is_kept));
    }

    /// `searched` bytes are known to hold no whole reply, so that a long one is searched only once.
    pub fn find_end(&self, inbox: &[u8], searched: usize) -> Option<End> {
        if let Some(length) = self.settings.reply_length {
            let length = match length {
                ReplyLength::Fixed(length) => length.into(),
                ReplyLength::Counted { at, plus } => {
                    let at = usize::from(at);
                    (usize::from(*inbox.get(at)?) + usize::from(plus)).max(at + 1)
                }
            };
            return (length <= inbox.len()).then(|| End::after(length));
        }
        let trailer = self.trailer_bytes.unwrap_or(0);
        let longest = self.ends.iter().map(Vec::len).max()?;
        let from = searched.saturating_sub(longest + trailer).min(inbox.len());
        let found = self.ends.iter().filter_map(|end| {
            let at = from + memchr::memmem::find(&inbox[from..], end)?;
            Some((at, at + end.len()))
        });
        let (at, length) = found.min_by_key(|(at, length)| (*at, std::cmp::Reverse(*length)))?;
        if self.trailer_bytes.is_some() {
            return (length + trailer <= inbox.len()).then(|| End::after(length + trailer));
        }
        let missing = |end: &Vec<u8>| {
            end.strip_prefix(&inbox[at..])
                .map(|it| it.trim_ascii().len())
        };
        Some(End {
            may_grow: self.ends.iter().any(|end| missing(end) > Some(0)),
            at,
            length,
        })
    }

    /// The reply at the start of `inbox`. None if it is another unit's, or one that comes unasked.
    pub fn decode(&self, inbox: &[u8], end: &End) -> Option<Heard> {
        let bytes = &inbox[..end.at];
        let mut heard = Heard {
            text: self.text(bytes),
            damage: None,
        };
        if self.has_parity && bytes.contains(&0) {
            heard.text = self.untrimmed(bytes).trim().into();
            heard.damage = Some("a byte with the wrong parity");
        } else if let Some(frame) = &self.settings.reply_frame
            && !heard.text.is_empty()
        {
            match self.unwrap(frame, bytes) {
                Some((address, _)) if address != self.address => return None,
                Some((_, text)) => heard.text = self.text(text),
                None if self.settings.is_refusal(&heard.text) => {}
                None => heard.damage = Some("a wrong frame or checksum"),
            }
        }
        if self
            .settings
            .unasked
            .iter()
            .any(|it| it.matches(&heard.text))
        {
            return None;
        }
        if self.settings.keep_prompt {
            let prompt = self.text(&inbox[end.at..end.length]);
            heard.text = format!("{} {prompt}", heard.text).trim().into();
        }
        Some(heard)
    }

    /// The address and the text for which `frame` gives just these bytes.
    fn unwrap<'a>(&self, frame: &Template, bytes: &'a [u8]) -> Option<(String, &'a [u8])> {
        let length = |part: &Template| self.wrap(part, &self.address, b"").len();
        let (head, tail) = frame.around(TEXT)?;
        let is_hex = (self.settings.checksum).is_some_and(|it| it.spelling == Spelling::Hex);
        let fit = |bytes: &'a [u8]| {
            let text = bytes.get(length(&head)..bytes.len().checked_sub(length(&tail))?)?;
            let address = match frame.around(ADDRESS) {
                Some((before, _)) => {
                    let at = self.wrap(&before, &self.address, text).len();
                    latin1(bytes.get(at..at + self.address.len())?)
                }
                None => self.address.clone(),
            };
            let expected = self.wrap(frame, &address, text);
            let fits = expected == bytes || is_hex && expected.eq_ignore_ascii_case(bytes);
            fits.then_some((address, text))
        };
        let mut trimmings = vec![bytes];
        if !self.settings.is_binary() {
            trimmings.splice(..0, [bytes.trim_ascii(), bytes.trim_ascii_start()]);
        }
        trimmings.into_iter().find_map(fit)
    }

    /// Without the blanks around it, unless those are data.
    pub fn text(&self, bytes: &[u8]) -> String {
        let text = self.untrimmed(bytes);
        match self.settings.is_binary() {
            true => text,
            false => trimmed(&text).into(),
        }
    }

    pub fn untrimmed(&self, bytes: &[u8]) -> String {
        match self.settings.encoding {
            Encoding::Utf8 => String::from_utf8_lossy(bytes).into(),
            Encoding::Latin1 | Encoding::Binary => latin1(bytes),
        }
    }
}

pub fn trimmed(text: &str) -> &str {
    text.trim_matches(|c: char| c.is_whitespace() || c == '\0')
}
