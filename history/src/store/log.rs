//! The samples that are in no closed file yet, as checked frames in one growing file.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;

use fabric_storage::frame::{self, FrameError};
use serde::{Deserialize, Serialize};

use super::{Expectation, Row, put};
use crate::table::Series;

const VERSION: u8 = 1;

/// Postcard stores variants and fields by position, so a change to them needs a new [`VERSION`].
#[derive(Serialize, Deserialize)]
pub enum Record {
    Samples(Row),
    /// A log begins with the fields that were being sampled, so that an outage shows in each.
    Expected(Vec<(Series, Expectation)>),
}

impl Record {
    pub fn to_frame(&self) -> io::Result<Vec<u8>> {
        let payload = postcard::to_stdvec(self).map_err(io::Error::other)?;
        Ok(frame::encode(VERSION, &payload))
    }
}

pub struct Log {
    file: File,
    bytes: u64,
    is_synced: bool,
}

impl Log {
    /// In place of any that has the path.
    pub fn create(path: &Path, frames: &[u8]) -> io::Result<Self> {
        put(path, frames)?;
        Self::resume(path, frames.len())
    }

    fn resume(path: &Path, bytes: usize) -> io::Result<Self> {
        let file = File::options().write(true).open(path)?;
        file.set_len(bytes as u64)?;
        Ok(Self {
            file,
            bytes: bytes as u64,
            is_synced: false,
        })
    }

    /// Hands every sound record to `take`. Returns the log if there is one, and whether more was
    /// wrong with it than a write that a crash cut short.
    pub fn open(path: &Path, mut take: impl FnMut(Record)) -> io::Result<Option<(Self, bool)>> {
        let stored = match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            stored => stored?,
        };
        // A power cut can leave zeros where the last writes should be.
        let written = stored
            .iter()
            .rposition(|byte| *byte != 0)
            .map_or(0, |last| last + 1);
        let (mut sound, mut at, mut is_damaged) = (Vec::new(), 0, false);
        while at < written {
            match frame::decode(&stored[at..]) {
                Ok((frame, rest)) => {
                    let end = stored.len() - rest.len();
                    match postcard::from_bytes(frame.payload)
                        .ok()
                        .filter(|_| frame.version == VERSION)
                    {
                        Some(record) => {
                            take(record);
                            sound.push(at..end);
                        }
                        None => is_damaged = true,
                    }
                    at = end;
                }
                Err(FrameError::CutShort) => break,
                Err(FrameError::BadPayload { frame_bytes }) => {
                    at += frame_bytes;
                    is_damaged |= at <= written;
                }
                Err(FrameError::BadHeader) => {
                    at += 1;
                    is_damaged = true;
                }
            }
        }
        let log = match is_damaged {
            true => Self::create(
                path,
                &Vec::from_iter(sound.into_iter().map(|it| &stored[it])).concat(),
            )?,
            false => Self::resume(path, sound.last().map_or(0, |it| it.end))?,
        };
        Ok(Some((log, is_damaged)))
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// It then survives the end of the process. What a failure left is written over next time.
    pub fn append(&mut self, frame: &[u8]) -> io::Result<()> {
        if let Err(error) = self.file.write_all_at(frame, self.bytes) {
            return self.file.set_len(self.bytes).and(Err(error));
        }
        self.bytes += frame.len() as u64;
        self.is_synced = false;
        Ok(())
    }

    /// It then survives a power cut.
    pub fn sync(&mut self) -> io::Result<()> {
        match std::mem::replace(&mut self.is_synced, true) {
            true => Ok(()),
            false => self.file.sync_data(),
        }
    }
}
