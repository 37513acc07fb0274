//! Stored bytes with a version and a checksum of their own.
//!
//! A frame is its payload's length (4 bytes), its version (1), a CRC-32 of those (4), the payload,
//! and a CRC-32 of all that. Numbers are little-endian. The header has its own checksum so that a
//! damaged length cannot pass for a write that was cut short.

const HEADER_BYTES: usize = 9;
const CHECKSUM_BYTES: usize = 4;
/// What a frame adds to its payload.
pub const OVERHEAD: usize = HEADER_BYTES + CHECKSUM_BYTES;

#[derive(Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub version: u8,
    pub payload: &'a [u8],
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("a frame is cut short")]
    CutShort,
    #[error("a frame's header does not match its checksum")]
    BadHeader,
    /// The header is sound, so the next frame begins after `frame_bytes`.
    #[error("a frame does not match its checksum")]
    BadPayload { frame_bytes: usize },
}

/// # Panics
/// If the payload has 4 GiB or more. Everything that is stored has a far lower bound.
pub fn encode(version: u8, payload: &[u8]) -> Vec<u8> {
    let length = u32::try_from(payload.len()).expect("a payload is bounded");
    let mut frame = Vec::with_capacity(payload.len() + OVERHEAD);
    frame.extend(length.to_le_bytes());
    frame.push(version);
    frame.extend(checksum(&frame));
    frame.extend(payload);
    frame.extend(checksum(&frame));
    frame
}

/// The first frame of `bytes`, and what follows it.
pub fn decode(bytes: &[u8]) -> Result<(Frame<'_>, &[u8]), FrameError> {
    let header: &[u8; HEADER_BYTES] = bytes.first_chunk().ok_or(FrameError::CutShort)?;
    without_checksum(header).ok_or(FrameError::BadHeader)?;
    let [a, b, c, d, version, ..] = *header;
    let frame_bytes = OVERHEAD.saturating_add(u32::from_le_bytes([a, b, c, d]) as usize);
    let (frame, rest) = bytes
        .split_at_checked(frame_bytes)
        .ok_or(FrameError::CutShort)?;
    let checked = without_checksum(frame).ok_or(FrameError::BadPayload { frame_bytes })?;
    let payload = &checked[HEADER_BYTES..];
    Ok((Frame { version, payload }, rest))
}

fn checksum(bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    crc32fast::hash(bytes).to_le_bytes()
}

/// None unless `bytes` end with the checksum of the rest.
fn without_checksum(bytes: &[u8]) -> Option<&[u8]> {
    let (content, stated) = bytes.split_last_chunk()?;
    (checksum(content) == *stated).then_some(content)
}
