//! IEEE 488.2 blocks of definite length: `#`, one digit, that many digits of length, the bytes.

use std::path::Path;

use fabric_envelope::instrument::Blob;
use tokio::time::Instant;

use super::{Exchange, Expecting};
use crate::spool::Spool;
use crate::wire::{BLOCK_MARK, Fault, MAX_BLOCK_BYTES, Reply, millis, quote};

const MAX_BLOCKS: usize = 64;

impl Exchange {
    /// Asks for a reply that has blocks in it. Its text has [`BLOCK_MARK`] in place of each.
    /// The timeout is for each piece, so a long block may take its time on a slow line.
    pub async fn blocks(
        &mut self,
        query: &str,
        timeout_ms: u32,
        spool_dir: Option<&Path>,
    ) -> Result<Reply, Fault> {
        self.send_query(query).await.map_err(Fault::Unanswered)?;
        self.expecting = Expecting::Blocks;
        let (mut text, mut blocks) = (String::new(), Vec::<Blob>::new());
        // The latest line that came ahead of any block, such as an echo.
        let mut lead = String::new();
        let mut deadline = Instant::now() + millis(timeout_ms);
        loop {
            let is_echoing = blocks.is_empty() && self.echo.strip(&mut self.inbox);
            let end = self
                .framing
                .find_end(&self.inbox, 0)
                .filter(|_| !is_echoing);
            let line = &self.inbox[..end.as_ref().map_or(self.inbox.len(), |end| end.length)];
            let mark = memchr::memchr(b'#', line).filter(|_| !is_echoing);
            if let Some(mark) = mark {
                if let Some((start, length)) = self.header(query, mark, &blocks)? {
                    text += &self.between_blocks(&self.inbox[..mark]);
                    text.push(BLOCK_MARK);
                    self.inbox.drain(..start);
                    let spool = Spool::new(spool_dir);
                    blocks.push(self.block(query, length, timeout_ms, spool).await?);
                    deadline = Instant::now() + millis(timeout_ms);
                    continue;
                }
            } else if let Some(end) = end {
                if !blocks.is_empty() {
                    text += &self.between_blocks(&self.inbox[..end.at]);
                    self.inbox.drain(..end.length);
                    break;
                }
                lead = self.cut(&end).map(|heard| heard.text).unwrap_or(lead);
                if self.settings.is_refusal(&lead) || self.settings.means_no_value(&lead) {
                    text = lead;
                    break;
                }
                continue;
            }
            let idle_gap = self.settings.idle_gap_ms.filter(|_| !blocks.is_empty());
            let idle_at = idle_gap.map(|gap| self.heard_at + millis(gap));
            let received = self.receive(idle_at.unwrap_or(deadline)).await;
            match received.map_err(Fault::Unanswered)? {
                true => {}
                false if idle_at.is_some() => {
                    let rest = std::mem::take(&mut self.inbox);
                    text += &self.between_blocks(&rest);
                    break;
                }
                false if blocks.is_empty() && !lead.is_empty() && lead != query => {
                    return Err(no_block(query, &lead));
                }
                false => return Err(self.give_up(query, timeout_ms)),
            }
        }
        let rest = std::mem::take(&mut self.inbox);
        self.framing.take_in(&mut self.inbox, &rest);
        self.note_reply();
        Ok(Reply {
            blocks,
            ..text.trim().to_owned().into()
        })
    }

    fn between_blocks(&self, bytes: &[u8]) -> String {
        let mut kept = Vec::new();
        self.framing.take_in(&mut kept, bytes);
        self.framing.untrimmed(&kept).replace(BLOCK_MARK, "?")
    }

    async fn block(
        &mut self,
        query: &str,
        length: usize,
        timeout_ms: u32,
        mut block: Spool,
    ) -> Result<Blob, Fault> {
        loop {
            let part = self.inbox.len().min(length - block.size());
            block.add(&self.inbox[..part]).await;
            self.inbox.drain(..part);
            if block.size() == length {
                return Ok(block.finish());
            }
            let received = self.receive(Instant::now() + millis(timeout_ms)).await;
            if !received.map_err(Fault::Unanswered)? {
                self.asked_at = Instant::now();
                let (query, came) = (quote(query), block.size());
                return Err(Fault::Unanswered(format!(
                    "fell silent after {came} of the {length} bytes of its block for {query}"
                )));
            }
        }
    }

    /// Where the bytes start and how many they are, once the whole header has come.
    fn header(
        &self,
        query: &str,
        mark: usize,
        earlier: &[Blob],
    ) -> Result<Option<(usize, usize)>, Fault> {
        let no_block = || no_block(query, &self.framing.text(&self.inbox));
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
        let total = length + earlier.iter().map(Blob::size).sum::<usize>();
        if total > MAX_BLOCK_BYTES || earlier.len() == MAX_BLOCKS {
            return Err(Fault::Garbled(format!(
                "offered a block of {length} bytes; the limit is 32 MiB, in up to {MAX_BLOCKS} blocks"
            )));
        }
        Ok(Some((start, length)))
    }
}

fn no_block(query: &str, heard: &str) -> Fault {
    let (query, heard) = (quote(query), quote(heard));
    Fault::Garbled(format!(
        "answered {query} with {heard}, which is not a block of definite length"
    ))
}
