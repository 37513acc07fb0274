//! What must hold for any input to a parser of ours. Each `accepts` panics if it does not.
//!
//! The binary's tests compile this file too and run it on the seeds, so it may use only crates
//! that the binary depends on.

pub mod evidence;
pub mod limits;
pub mod replies;
pub mod requests;

/// An error goes to callers, logs and the record, so it quotes only a little of its cause.
const MAX_MESSAGE_CHARS: usize = 2000;

fn assert_brief(message: &str) {
    let length = message.chars().count();
    assert!(
        (1..=MAX_MESSAGE_CHARS).contains(&length),
        "a message of {length} characters: {message}"
    );
}
