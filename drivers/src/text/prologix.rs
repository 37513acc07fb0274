//! What a Prologix GPIB adapter must be told, by its user manual.
//!
//! A line that starts with `++` is for the adapter. Any other goes to the instrument that was last
//! addressed. An instrument talks only while the adapter is told to read from it.

use std::time::Duration;

/// Sent when the port is opened. The first line keeps the others, and each change of address, out
/// of the adapter's EPROM. Then: be the controller; read only when told to; mark the last byte
/// with EOI; add nothing to commands or replies; end a read after 100 ms of silence.
///
/// The adapter may take no command during a read. So reads are short, and repeated for a slow
/// reply, and a stop never waits long behind one.
pub const SETUP: &str =
    "++savecfg 0\n++mode 1\n++auto 0\n++eoi 1\n++eos 3\n++eot_enable 0\n++read_tmo_ms 100\n";
pub const READ: &str = "++read eoi\n";
/// After this much silence, a read is over.
pub const READ_ENDS_AFTER: Duration = Duration::from_millis(150);
const ESCAPE: u8 = 0x1B;

pub fn select(address: u8) -> String {
    format!("++addr {address}\n")
}

/// The line that makes the adapter pass on exactly these bytes.
pub fn pass_on(bytes: &[u8]) -> Vec<u8> {
    let mut line = Vec::new();
    for byte in bytes {
        if [b'\r', b'\n', b'+', ESCAPE].contains(byte) {
            line.push(ESCAPE);
        }
        line.push(*byte);
    }
    line.push(b'\n');
    line
}
