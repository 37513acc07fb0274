//! What `verify` says of how far the history is proven, and by whom.

use fabric_evidence::{Proof, ProofKind, Stamps, Verified, WarningKind};
use fabric_schemas::display::{count, plain};

pub fn facts(verified: &Verified) -> Vec<(&'static str, String)> {
    let of_kind = |kind| verified.proven.iter().filter(move |it| it.kind == kind);
    // A facility may have hundreds of benches. `--json` lists them all.
    let of_bench = of_kind(ProofKind::Bench).max_by_key(|it| it.seq);
    let shown = of_kind(ProofKind::Authority).chain(of_kind(ProofKind::Witness));
    let shown = shown.chain(of_bench);
    let mut facts = Vec::from_iter(shown.map(|it| ("proven", describe(it, verified))));
    if facts.is_empty() {
        let nobody = "at no time; no time stamp or checkpoint was verified";
        facts.push(("proven", nobody.to_owned()));
    }
    facts.extend(stamps(&verified.stamps).map(|text| ("stamps", text)));
    facts.extend((verified.warnings.iter()).map(|it| ("WARNING", plain(&it.message))));
    facts
}

fn describe(proof: &Proof, verified: &Verified) -> String {
    let (name, benches) = (plain(&proof.by), verified.proven.iter());
    let others = benches.filter(|it| it.kind == ProofKind::Bench && it.seq == proof.seq);
    let mut warnings = verified.warnings.iter();
    let is_misdated =
        warnings.any(|it| it.kind == WarningKind::MisdatedStamp && it.seq == proof.seq);
    let by = match (proof.kind, others.count().saturating_sub(1)) {
        (ProofKind::Authority, _) if is_misdated => {
            format!("the authority {name}, whose date the record CONTRADICTS")
        }
        (ProofKind::Authority, _) => format!("the authority {name}"),
        (ProofKind::Witness, _) => format!("the checkpoint of {name} that you gave"),
        (ProofKind::Bench, 0) => format!("the facility's own bench {name}"),
        (ProofKind::Bench, more) => format!("the facility's own bench {name} and {more} more"),
    };
    let (seq, last, at) = (proof.seq, verified.head.seq, proof.at);
    format!("up to receipt {seq} of {last}, as of {at}, by {by}")
}

fn stamps(stamps: &Stamps) -> Option<String> {
    let (found, verified) = (stamps.found, stamps.verified);
    let Some(Proof { seq, at, .. }) = &stamps.first else {
        return (found > 0)
            .then(|| format!("{found} NOT checked; name their root with --tsa-root"));
    };
    let mut text = format!("{verified} of {found} hold; the first is of {at}, up to receipt {seq}");
    if let Some((seq, wait_ms)) = stamps.longest_wait_seq.zip(stamps.longest_wait_ms) {
        text += &format!(
            "; after it, receipt {seq} waited longest, {}",
            length(wait_ms)
        );
    }
    if let Some(fault) = &stamps.fault {
        text += &format!("; not counted, {}", plain(fault));
    }
    Some(text)
}

fn length(ms: u64) -> String {
    match ms.div_ceil(1000) {
        seconds @ ..=120 => count(seconds, "second"),
        seconds @ ..=7200 => count(seconds.div_ceil(60), "minute"),
        seconds @ ..=172_800 => count(seconds.div_ceil(3600), "hour"),
        seconds => count(seconds.div_ceil(86_400), "day"),
    }
}
