//! Flipping bits in a process's files, behind its back.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Context;
use fastrand::Rng;

use super::Host;

const MAX_FLIPS: usize = 8;
const BLOCK_BYTES: usize = 256;

/// Flips a few bits in one file of the data folder, and says which.
pub fn flip_bits(host: Host, folder: &Path, rng: &mut Rng) -> anyhow::Result<String> {
    let is_store = |name: &String| match host {
        Host::Member(_) => name.ends_with(".redb") || name.ends_with(".json"),
        Host::Bench(_) => name.starts_with("journal."),
    };
    let names = fs::read_dir(folder)?.flatten();
    let names = names.filter_map(|entry| entry.file_name().into_string().ok());
    let mut names: Vec<_> = names.filter(is_store).collect();
    names.sort();
    rng.shuffle(&mut names);
    for name in names {
        let path = folder.join(&name);
        let bytes = fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
        // Most of a file is room that was never written to.
        let blocks = bytes.chunks(BLOCK_BYTES).zip((0..).step_by(BLOCK_BYTES));
        let written: Vec<_> = blocks
            .filter(|(it, _)| **it != [0; BLOCK_BYTES][..it.len()])
            .collect();
        if written.is_empty() {
            continue;
        }
        let file = File::options().write(true).open(&path)?;
        let mut offsets = Vec::new();
        for _ in 0..rng.usize(1..=MAX_FLIPS) {
            let (block, start): (&[u8], usize) = written[rng.usize(..written.len())];
            let place = rng.usize(..block.len());
            file.write_all_at(&[block[place] ^ (1 << rng.u8(..8))], (start + place) as u64)?;
            offsets.push(start + place);
        }
        return Ok(format!("{name} at {offsets:?}"));
    }
    anyhow::bail!("{host} has stored nothing")
}
