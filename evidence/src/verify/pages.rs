//! Reads an evidence file one page at a time.

use std::io::BufRead;

use fabric_schemas::{Code, MhsError, json};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{check_version, malformed};
use crate::Bundle;

/// The longest text of one page. It leaves room for a full page that was pretty-printed.
pub const MAX_PAGE_TEXT_BYTES: usize = 64 * 1024 * 1024;

/// The pages of an export (JSON Lines), or of one saved result of `mhs.evidence.export`,
/// pretty-printed or not, with or without its JSON-RPC envelope. It ends at the first error.
///
/// Text in memory reads as `read_pages(text.as_bytes())`.
pub fn read_pages(file: impl BufRead) -> impl Iterator<Item = Result<Bundle, MhsError>> {
    let mut file = Some(file);
    let (mut number, mut text) = (0, Vec::new());
    std::iter::from_fn(move || {
        number += 1;
        let page = next_object(file.as_mut()?, &mut text, number)
            .transpose()?
            .and_then(|text| parse_page(text, number));
        if page.is_err() {
            file = None;
        }
        Some(page)
    })
}

/// How far into an object the reading is.
#[derive(Default)]
struct Nesting {
    depth: usize,
    quoted: bool,
    escaped: bool,
}

impl Nesting {
    /// How many of `bytes` it takes to close the object, if they do.
    fn end_in(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut at = 0;
        while at < bytes.len() {
            if !std::mem::take(&mut self.escaped) {
                at += match self.quoted {
                    true => memchr::memchr2(b'"', b'\\', &bytes[at..])?,
                    false => 0,
                };
                match bytes[at] {
                    b'\\' => self.escaped = self.quoted,
                    b'"' => self.quoted = !self.quoted,
                    b'{' => self.depth += 1,
                    b'}' if self.depth == 1 => return Some(at + 1),
                    b'}' => self.depth -= 1,
                    _ => {}
                }
            }
            at += 1;
        }
        None
    }
}

/// The text of the next object, found by its braces so that layout does not matter.
fn next_object<'a>(
    file: &mut impl BufRead,
    text: &'a mut Vec<u8>,
    number: u64,
) -> Result<Option<&'a [u8]>, MhsError> {
    text.clear();
    let (mut nesting, mut read) = (Nesting::default(), 0);
    loop {
        let bytes = file.fill_buf().map_err(|error| {
            MhsError::new(Code::InvalidParams, format!("cannot read it: {error}"))
                .remedy("Check the file.")
        })?;
        let Some(first) = bytes.first() else { break };
        if read >= MAX_PAGE_TEXT_BYTES {
            let limit = MAX_PAGE_TEXT_BYTES >> 20;
            return Err(malformed(format!("page {number} is over {limit} MiB")));
        }
        let bytes = &bytes[..bytes.len().min(MAX_PAGE_TEXT_BYTES - read)];
        let (taken, is_whole) = match first {
            _ if *first == b'{' || !text.is_empty() => {
                let end = nesting.end_in(bytes);
                let taken = end.unwrap_or(bytes.len());
                text.extend_from_slice(&bytes[..taken]);
                (taken, end.is_some())
            }
            // Between pages: white space, and the bytes of UTF-8's byte-order mark.
            b' ' | b'\t' | b'\r' | b'\n' | 0xef | 0xbb | 0xbf => (1, false),
            0xfe | 0xff => return Err(malformed("it is UTF-16; save it as UTF-8")),
            _ => return Err(malformed(format!("page {number} is not a JSON object"))),
        };
        file.consume(taken);
        read += taken;
        if is_whole {
            return Ok(Some(text));
        }
    }
    if text.is_empty() {
        return Ok(None);
    }
    let message = format!("the file is cut off in the middle of page {number}");
    Err(MhsError::new(Code::EvidenceTruncated, message))
}

fn parse_page(text: &[u8], number: u64) -> Result<Bundle, MhsError> {
    #[derive(Deserialize)]
    struct Outline<'a> {
        bundle_version: Option<String>,
        #[serde(borrow)]
        result: Option<&'a RawValue>,
    }
    if let Ok(page) = serde_json::from_slice::<Bundle>(text) {
        return check_version(&page.bundle_version).map(|()| page);
    }
    let unreadable = |error: serde_json::Error| {
        let cause = json::abridge(&error.to_string(), 200);
        malformed(format!("page {number}: {cause}"))
    };
    let outline = |text| serde_json::from_slice::<Outline<'_>>(text).map_err(unreadable);
    let text = match outline(text)? {
        Outline {
            bundle_version: None,
            result: Some(result),
        } => result.get().as_bytes(),
        _ => text,
    };
    // A newer format is refused by name, before its shape can be misreported.
    if let Some(version) = outline(text)?.bundle_version {
        check_version(&version)?;
    }
    serde_json::from_slice(text).map_err(unreadable)
}
