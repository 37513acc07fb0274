//! The kinds of change that a command can make (CAP-010).

use crate::manifest::RiskClass;
use crate::receipt::Effect;

/// Each kind, what it means and, if no later command can undo it, why not.
#[rustfmt::skip]
const EFFECTS: [(&str, &str, Option<&str>); 19] = [
    ("computation.execute", "A program runs.", Some("what a program did stays done")),
    ("configuration.write", "A setting changes.", None),
    ("consumable.use", "A consumable is used up.", Some("a used consumable is gone")),
    ("energy.cooling", "Heat is taken away.", Some("what was cooled may have changed for good")),
    ("energy.emission", "Energy is given out.", Some("emitted energy cannot be called back")),
    ("energy.heating", "Heat is added.", Some("what was heated may have changed for good")),
    ("manipulation.grasp", "An object is gripped.", None),
    ("manipulation.release", "An object is let go.", None),
    ("material.move", "A sample or labware changes place.", None),
    ("material.transfer", "Material passes between containers.", Some("what has mixed cannot be parted")),
    ("measurement.capture", "A reading or a picture is taken.", None),
    ("motion.cartesian", "A tool moves through space.", None),
    ("motion.joint", "Joints or axes move.", None),
    ("motion.mobile", "A vehicle drives.", None),
    ("safety.estop", "The device stops and latches.", None),
    ("safety.reset", "A latch is cleared.", None),
    ("sample.state_change", "A sample changes.", Some("a sample does not return to what it was")),
    ("simulation.advance", "A simulated world changes.", None),
    ("state.write", "Fields of a resource are set.", None),
];

/// Whether `kind` is in the vocabulary, or is an extension's `x-<vendor>.<token>` (CAP-032).
pub fn is_effect(kind: &str) -> bool {
    let extension = kind.strip_prefix("x-").and_then(|it| it.split_once('.'));
    extension.is_some_and(|(vendor, token)| !vendor.is_empty() && !token.is_empty())
        || EFFECTS.iter().any(|(known, ..)| *known == kind)
}

/// An effect as a receipt lists it. One outside the vocabulary is taken to be irreversible.
pub fn effect(kind: &str, severity: RiskClass) -> Effect {
    const EXTENSION: (&str, &str, Option<&str>) = (
        "",
        "An effect that the device defines.",
        Some("nothing says that it can be undone"),
    );
    let known = EFFECTS.into_iter().find(|(known, ..)| *known == kind);
    let (_, summary, irreversible_reason) = known.unwrap_or(EXTENSION);
    Effect {
        kind: kind.to_owned(),
        summary: summary.to_owned(),
        reversible: irreversible_reason.is_none(),
        severity,
        irreversible_reason: irreversible_reason.map(str::to_owned),
    }
}
