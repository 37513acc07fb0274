//! The queue in which an instrument keeps its errors until it is asked for them.

use super::Terminal;
use crate::wire::{Fault, Transport, number, quote};

/// An error queue that is longer than this is taken never to end.
const MAX_QUEUED_ERRORS: usize = 64;

/// The code in `-113,"Undefined header"`, `0 No Error` or `:SYST:ERR 0, No error`.
fn code(entry: &str) -> Option<f64> {
    let head = entry.split([',', ';', '"']).next()?;
    let words = Vec::from_iter(head.split_whitespace());
    let whole = |word: &&str| number(word).filter(|code| code.fract() == 0.0);
    match words.as_slice() {
        // The first may be the query's header, or the instrument's address.
        [first, second] => whole(second).or(whole(first)),
        words => words.iter().find_map(whole),
    }
}

impl Terminal {
    /// Empties the error queue, and returns what was in it.
    pub(super) async fn take_errors(&mut self) -> Result<Vec<String>, Fault> {
        let (settings, mut errors) = (self.settings.clone(), Vec::new());
        let Some(query) = &settings.error_queue else {
            return Ok(errors);
        };
        while errors.len() < MAX_QUEUED_ERRORS {
            let entry = self.query(query, settings.timeout_ms).await?;
            let is_empty = match &settings.no_error {
                Some(no_error) => Some(no_error.matches(&entry)),
                None => code(&entry).map(|code| code == 0.0),
            };
            match is_empty {
                Some(true) => return Ok(errors),
                Some(false) => errors.push(entry),
                None => {
                    self.mark_out_of_step();
                    let (query, entry) = (quote(query), quote(&entry));
                    return Err(Fault::Garbled(format!(
                        "answered {query} with {entry}, which has no error code; \
                         if that means no error, put it in the profile's `no_error`"
                    )));
                }
            }
        }
        let why = format!("has over {MAX_QUEUED_ERRORS} errors in its queue");
        Err(Fault::Garbled(why))
    }

    /// Empties the error queue, so that older errors are not blamed on the next command.
    pub(super) async fn log_old_errors(&mut self) -> Result<(), Fault> {
        for error in self.take_errors().await? {
            let address = self.bus.address();
            tracing::info!(%address, error, "from the instrument's error queue");
        }
        Ok(())
    }
}
