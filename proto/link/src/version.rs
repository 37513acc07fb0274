//! Which version of the links' messages two processes speak.
//!
//! They agree in the TLS handshake (ALPN), before either sends anything that the other could
//! misread. Every connection does so: a joiner's, a bench's and a member's.

use std::ops::RangeInclusive;

use rustls::CommonState;

/// A release that changes a message raises the end. It goes on speaking the version before, unless
/// a promise would fail there: a process of version 1 ignores revocations and a command's age.
const SPOKEN: RangeInclusive<u32> = 2..=2;
const PREFIX: &str = "labfabric/";

fn spoken() -> RangeInclusive<u32> {
    fabric_fault_points::link_versions().unwrap_or(SPOKEN)
}

/// Newest first, since a server takes the first of its own that the client offers.
pub fn offers() -> Vec<Vec<u8>> {
    let offer = |version| format!("{PREFIX}{version}").into_bytes();
    spoken().rev().map(offer).collect()
}

/// None if the other side offered no version at all.
pub fn agreed(session: &CommonState) -> Option<u32> {
    let chosen = str::from_utf8(session.alpn_protocol()?).ok()?;
    chosen.strip_prefix(PREFIX)?.parse().ok()
}

/// Why there can be no link, for the side that dialled.
pub fn mismatch() -> String {
    let versions: Vec<_> = spoken().map(|version| version.to_string()).collect();
    format!(
        "it does not speak link version {}; upgrade the older of the two, one release at a time",
        versions.join(" or ")
    )
}
