//! Reads an evidence file one page at a time.

use std::io::{BufRead, Bytes};

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{check_version, malformed};
use crate::evidence::Bundle;
use crate::{Code, MhsError, json};

/// The longest text of one page. It leaves room for a full page that was pretty-printed.
pub const MAX_PAGE_TEXT_BYTES: usize = 64 * 1024 * 1024;

/// The pages of an export (JSON Lines), or of one saved result of `mhs.evidence.export`,
/// pretty-printed or not, with or without its JSON-RPC envelope. It ends at the first error.
///
/// Text in memory reads as `read_pages(text.as_bytes())`.
pub fn read_pages(file: impl BufRead) -> impl Iterator<Item = Result<Bundle, MhsError>> {
    let mut bytes = Some(file.bytes());
    let mut number = 0;
    std::iter::from_fn(move || {
        number += 1;
        let page = next_object(bytes.as_mut()?, number)
            .transpose()?
            .and_then(|text| parse_page(&text, number));
        if page.is_err() {
            bytes = None;
        }
        Some(page)
    })
}

/// The text of the next object, found by its braces so that layout does not matter.
fn next_object(bytes: &mut Bytes<impl BufRead>, number: u64) -> Result<Option<Vec<u8>>, MhsError> {
    let mut text = Vec::new();
    let (mut depth, mut quoted, mut escaped) = (0usize, false, false);
    for (read, byte) in bytes.enumerate() {
        let byte = byte.map_err(|error| {
            MhsError::new(Code::InvalidParams, format!("cannot read it: {error}"))
                .remedy("Check the file.")
        })?;
        if read >= MAX_PAGE_TEXT_BYTES {
            let limit = MAX_PAGE_TEXT_BYTES >> 20;
            return Err(malformed(format!("page {number} is over {limit} MiB")));
        }
        match byte {
            _ if escaped => escaped = false,
            b'\\' if quoted => escaped = true,
            _ if quoted => quoted = byte != b'"',
            b'{' => depth += 1,
            // Between pages: white space, and the bytes of UTF-8's byte-order mark.
            b' ' | b'\t' | b'\r' | b'\n' | 0xef | 0xbb | 0xbf if depth == 0 => continue,
            0xfe | 0xff if depth == 0 => return Err(malformed("it is UTF-16; save it as UTF-8")),
            _ if depth == 0 => {
                return Err(malformed(format!("page {number} is not a JSON object")));
            }
            b'"' => quoted = true,
            b'}' => depth -= 1,
            _ => {}
        }
        text.push(byte);
        if depth == 0 {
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
