//! Runs the fuzz targets on their seeds, so that neither can go stale between fuzzing runs.

#[path = "../../../fuzz/src/lib.rs"]
mod targets;

use std::fs;
use std::path::Path;

/// A seed is accepted unless its name begins with `bad-`.
fn try_seeds(target: &str, accepts: fn(&[u8]) -> bool) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fuzz/seeds");
    let mut verdicts = Vec::new();
    for seed in fs::read_dir(folder.join(target)).unwrap() {
        let seed = seed.unwrap();
        let is_good = !seed.file_name().to_string_lossy().starts_with("bad-");
        let input = fs::read(seed.path()).unwrap();
        assert_eq!(accepts(&input), is_good, "{seed:?}");
        verdicts.push(is_good);
    }
    assert!(verdicts.contains(&true) && verdicts.contains(&false));
}

#[test]
fn the_seeds_of_requests_are_judged_as_named() {
    try_seeds("requests", targets::requests::accepts);
}

#[test]
fn the_seeds_of_site_limits_are_judged_as_named() {
    try_seeds("limits", targets::limits::accepts);
}

#[test]
fn the_seeds_of_replies_are_judged_as_named() {
    try_seeds("replies", targets::replies::accepts);
}

/// A short run of the target on changed seeds, for those who have no fuzzer.
#[test]
fn no_small_change_to_a_reply_breaks_its_reader() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fuzz/seeds/replies");
    let seeds = fs::read_dir(folder).unwrap();
    let mut seeds = Vec::from_iter(seeds.map(|seed| fs::read(seed.unwrap().path()).unwrap()));
    seeds.sort();
    let mut state = 7u64;
    let mut below = |bound: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1);
        (state >> 33) as usize % bound
    };
    let mut accepted = 0;
    for _ in 0..3000 {
        let mut input = seeds[below(seeds.len())].clone();
        for _ in 0..=below(3) {
            let (at, from) = (below(input.len()), below(input.len()));
            match below(4) {
                0 => input[at] = below(256) as u8,
                1 => input.insert(at, input[from]),
                2 if input.len() > 1 => drop(input.remove(at)),
                _ => input[0] = below(256) as u8,
            }
        }
        accepted += usize::from(targets::replies::accepts(&input));
    }
    assert!(accepted > 100, "only {accepted} were accepted");
}

#[test]
fn the_seeds_of_evidence_are_judged_as_named() {
    try_seeds("evidence", targets::evidence::accepts);
}
