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

#[test]
fn the_seeds_of_evidence_are_judged_as_named() {
    try_seeds("evidence", targets::evidence::accepts);
}
