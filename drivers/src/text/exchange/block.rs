//! IEEE 488.2 blocks of definite length: `#`, one digit, that many digits of length, the bytes.

use std::future::poll_fn;

use tokio::time::{Instant, timeout_at};

use super::{Exchange, Markers};
use crate::wire::{MAX_BLOCK_BYTES, quote};

/// Room for an echo of the query, or its header, before the block's own.
const MAX_LEAD_BYTES: usize = 1024;

impl Exchange {
    /// The timeout is for each piece, so a long block may take its time on a slow line.
    pub async fn block(&mut self, query: &str) -> Result<Vec<u8>, String> {
        self.send_query(query).await?;
        let length = loop {
            if let Some((start, length)) = self.header(query)? {
                self.inbox.drain(..start);
                break length;
            }
            self.more(query).await?;
        };
        let mut block = Vec::new();
        loop {
            let part = self.inbox.len().min(length - block.len());
            block.extend(self.inbox.drain(..part));
            if block.len() == length {
                break;
            }
            self.more(query).await?;
        }
        // Anything but a terminator means that the length was not the block's.
        if self.settings.reply_end().is_some()
            && self.frame(self.deadline()).await?.as_deref() != Some("")
        {
            let query = quote(query);
            return Err(format!(
                "did not end its block for {query} after {length} bytes"
            ));
        }
        (self.in_step, self.markers) = (true, Markers::default());
        Ok(block)
    }

    /// Where the bytes start and how many they are, once the whole header has come.
    fn header(&self, query: &str) -> Result<Option<(usize, usize)>, String> {
        let no_block = || {
            let (query, heard) = (quote(query), quote(&String::from_utf8_lossy(&self.inbox)));
            format!("answered {query} with {heard}, which is not a block of definite length")
        };
        let Some(mark) = self.inbox.iter().position(|byte| *byte == b'#') else {
            return (self.inbox.len() < MAX_LEAD_BYTES)
                .then_some(None)
                .ok_or_else(no_block);
        };
        let start = match self.inbox.get(mark + 1) {
            Some(digit @ b'1'..=b'9') => mark + 2 + usize::from(digit - b'0'),
            Some(_) => return Err(no_block()),
            None => return Ok(None),
        };
        let Some(digits) = self.inbox.get(mark + 2..start) else {
            return Ok(None);
        };
        let length: usize = String::from_utf8_lossy(digits)
            .parse()
            .map_err(|_| no_block())?;
        if length > MAX_BLOCK_BYTES {
            return Err(format!(
                "offered a block of {length} bytes; the limit is 32 MiB"
            ));
        }
        Ok(Some((start, length)))
    }

    async fn more(&mut self, query: &str) -> Result<(), String> {
        let received = timeout_at(self.deadline(), poll_fn(|cx| self.poll_receive(cx))).await;
        received.unwrap_or_else(|_| {
            self.asked_at = Instant::now();
            Err(self.silence(query, self.settings.timeout_ms))
        })
    }
}
