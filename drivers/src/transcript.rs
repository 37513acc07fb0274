//! Transcripts: what an instrument was sent and what it answered, as a text file that can stand in
//! for it.

mod playback;
mod recorder;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use fabric_source::{Mistake, Source};

pub use self::playback::Playback;
pub use self::recorder::{Recorder, escape};

type Bytes = Vec<u8>;

/// A query, and for a later step of an exchange, the request that it must follow.
type Question = (Option<Bytes>, Bytes);

/// Each question's replies, which are given in turn.
type Answers = BTreeMap<Question, VecDeque<Bytes>>;

/// How requests and replies travel.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Framing {
    /// As they are written.
    #[default]
    Bytes,
    /// As they are written, but a reply repeats the transaction id of its request.
    ModbusTcp,
    /// A request is a method, a path and a body. A reply is a status and a body.
    Http,
}

/// The length of the transaction id with which a Modbus TCP frame begins.
const TRANSACTION_ID_BYTES: usize = 2;

/// A command's reply, and what the instrument answers once it has had the command.
#[derive(Clone, Debug, Default)]
struct Section {
    reply: Bytes,
    answers: Answers,
}

/// An instrument as a transcript shows it. It changes as it is sent commands.
#[derive(Clone, Debug, Default)]
pub struct Transcript {
    framing: Framing,
    /// What it says unasked on a new connection.
    greeting: Bytes,
    answers: Answers,
    commands: BTreeMap<Bytes, VecDeque<Section>>,
    /// Every request that the file has.
    requests: BTreeSet<Bytes>,
    previous: Option<Bytes>,
}

/// One request of the file, with its mark and its reply.
struct Entry {
    mark: char,
    request: Bytes,
    reply: Bytes,
}

impl Transcript {
    pub fn parse(source: &Source) -> Result<Self, Mistake> {
        let mut transcript = Self::default();
        let mut entries = Vec::new();
        for (index, line) in source.text.split(['\n', '\r']).enumerate() {
            let read = transcript.read_line(line.trim(), &mut entries);
            read.map_err(|why| Mistake {
                line: Some(index + 1),
                ..source.mistake(why)
            })?;
        }
        if entries.is_empty() {
            return Err(source.mistake("it has no request; write one as `> *IDN?\\n`"));
        }
        for entries in entries.chunk_by(|_, next| next.mark != '!') {
            transcript.add_section(entries);
        }
        Ok(transcript)
    }

    fn read_line(&mut self, line: &str, entries: &mut Vec<Entry>) -> Result<(), String> {
        let mut chars = line.chars();
        let (mark, text) = (chars.next().unwrap_or('#'), chars.as_str().trim_start());
        match (mark, text) {
            ('#', _) => {}
            ('@', "modbus-tcp") => self.framing = Framing::ModbusTcp,
            ('@', "http") => self.framing = Framing::Http,
            ('@', other) => {
                return Err(format!(
                    "a transcript of text, Modbus or HTTP can be played, and this is of `{other}`"
                ));
            }
            ('<', _) => match entries.last_mut() {
                Some(entry) => entry.reply.extend(unescape(text)?),
                None => self.greeting.extend(unescape(text)?),
            },
            ('>' | '+' | '!', "") => return Err("write the request after its mark".into()),
            ('>' | '+' | '!', _) => entries.push(Entry {
                mark,
                request: unescape(text)?,
                reply: Bytes::new(),
            }),
            _ => {
                return Err("begin a line with `>` for a query, `+` for its next step, \
                     `!` for a command, `<` for a reply or `#` for a comment"
                    .into());
            }
        }
        Ok(())
    }

    /// `entries` are a command and the queries below it, or the queries above the first command.
    fn add_section(&mut self, entries: &[Entry]) {
        let (mut section, mut command, mut previous) = (Section::default(), None, None);
        for entry in entries {
            let request = self.without_id(&entry.request);
            self.requests.insert(request.clone());
            if entry.mark == '!' {
                section.reply.clone_from(&entry.reply);
                command = Some(request.clone());
            } else {
                let question = (previous.filter(|_| entry.mark == '+'), request.clone());
                let replies = section.answers.entry(question).or_default();
                replies.push_back(entry.reply.clone());
            }
            previous = Some(request);
        }
        match command {
            Some(command) => self.commands.entry(command).or_default().push_back(section),
            None => self.answers = section.answers,
        }
    }

    /// A request as it is compared.
    fn without_id(&self, request: &[u8]) -> Bytes {
        let mut request = request.to_vec();
        if self.framing == Framing::ModbusTcp {
            let id = request.iter_mut().take(TRANSACTION_ID_BYTES);
            id.for_each(|byte| *byte = 0);
        }
        request
    }

    /// The reply, which is empty for silence. None if the transcript does not have this request, or
    /// has it only after a command that has not come.
    fn answer(&mut self, request: &[u8]) -> Option<Bytes> {
        let request = self.without_id(request);
        let previous = self.previous.replace(request.clone());
        if let Some(section) = self.commands.get_mut(&request).and_then(take_turn) {
            self.answers.extend(section.answers);
            return Some(section.reply);
        }
        let questions = [(previous, request.clone()), (None, request)];
        (questions.iter()).find_map(|question| take_turn(self.answers.get_mut(question)?))
    }
}

/// The next of several, or the last one again.
fn take_turn<T: Clone>(turns: &mut VecDeque<T>) -> Option<T> {
    match turns.len() {
        1 => turns.front().cloned(),
        _ => turns.pop_front(),
    }
}

fn unescape(text: &str) -> Result<Bytes, String> {
    let advice = r"after a backslash, write r, n, t, another backslash, or x and two hex digits";
    let (mut bytes, mut written) = (Bytes::new(), text.bytes());
    while let Some(byte) = written.next() {
        if byte != b'\\' {
            bytes.push(byte);
            continue;
        }
        bytes.push(match written.next() {
            Some(b'r') => b'\r',
            Some(b'n') => b'\n',
            Some(b't') => b'\t',
            Some(b'\\') => b'\\',
            Some(b'x') => {
                let mut digit = || char::from(written.next()?).to_digit(16);
                let (high, low) = digit().zip(digit()).ok_or(advice)?;
                (high * 16 + low) as u8
            }
            _ => return Err(advice.into()),
        });
    }
    Ok(bytes)
}
