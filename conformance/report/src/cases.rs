//! The suite's tests, in the order in which they run. An id keeps its meaning for good (CON-013).

use super::Level::{self, CL0, CL1, CL2, CL3, CL4};
use super::Profile;

pub struct Case {
    pub id: &'static str,
    pub level: Level,
    pub name: &'static str,
}

/// Those that a claim of `level` rests on.
pub fn cases(profile: Profile, level: Level) -> impl Iterator<Item = Case> {
    let all = CASES
        .iter()
        .map(|&(id, level, name)| Case { id, level, name });
    all.filter(move |case| {
        case.level <= level && (profile == Profile::Bridge || !case.id.starts_with("TADPT"))
    })
}

/// A terminal stop cannot be undone, so it comes last.
#[rustfmt::skip]
const CASES: &[(&str, Level, &str)] = &[
    ("TCAP-001", CL0, "Every manifest fits the device schema"),
    ("CAP-008", CL0, "Every bound class is served, and fits the class schema"),
    ("FID-010", CL0, "A simulation states its fidelity, and hardware states none"),
    ("TPROTO-901", CL1, "The methods of an observable endpoint exist"),
    ("PROTO-001", CL1, "What is not strict JSON is a parse error"),
    ("PROTO-002", CL1, "A request without `jsonrpc` is invalid"),
    ("PROTO-004", CL1, "An answer echoes its request's id"),
    ("PROTO-005", CL1, "A notification gets no answer"),
    ("PROTO-007", CL1, "A batch is answered entry by entry, and an empty one is refused"),
    ("PROTO-010", CL1, "A blocking call without a deadline is refused"),
    ("PROTO-013", CL1, "With no common version, hello fails"),
    ("PROTO-017", CL1, "An unknown method is not found"),
    ("PROTO-043", CL1, "A batch past the advertised size is refused"),
    ("PROTO-019", CL1, "Hello, the list and the descriptor agree"),
    ("PROTO-022", CL1, "A schema comes with its digest, and no path is served"),
    ("MODE-004", CL1, "Hello, the manifest and the safety status show one mode"),
    ("CON-002", CL1, "The served conformance report recomputes"),
    ("PROTO-023", CL1, "Each state fits its schema and its hash, and reading keeps the revision"),
    ("TPT-020", CL1, "Hello, reads and the safety status are prompt"),
    ("MODE-002", CL1, "A session in another mode is refused"),
    ("EVT-001", CL1, "A subscription begins and ends"),
    ("EVT-009", CL1, "Subscriptions past the advertised number are refused"),
    ("TPROTO-902", CL2, "The methods of an actuating endpoint exist"),
    ("SESS-001", CL2, "A session with nothing to grant is refused"),
    ("SESS-006", CL2, "A heartbeat extends a session, and a closed one takes no call"),
    ("SESS-008", CL2, "A capability that was not granted is refused"),
    ("SESS-004", CL2, "Expiry ends a session and cancels its work"),
    ("OP-001", CL2, "A command gives a valid receipt, bound to its input"),
    ("OP-003", CL2, "A repeated command gets its first receipt and does not act"),
    ("OP-004", CL2, "A command id cannot be used for another input"),
    ("OP-005", CL2, "A stale revision is refused"),
    ("OP-007", CL2, "A change advances the revision by one"),
    ("PROTO-027", CL2, "An invalid input gets a rejected receipt"),
    ("PROTO-025", CL2, "A write of an unknown or read-only field is refused"),
    ("OP-011", CL2, "Long work can be followed, and cancels to the safe state"),
    ("OP-013", CL2, "A lost reply makes the outcome unknown"),
    ("EVT-005", CL2, "An event names its subscription, place, time and stream"),
    ("EVT-006", CL2, "A reader that falls behind is told of the backpressure"),
    ("EVT-008", CL2, "Every missing sequence number lies in a gap event"),
    ("TADPT-001", CL2, "On a damaged line, a read gives no wrong value"),
    ("TADPT-002", CL2, "On a damaged line, a receipt never claims what did not happen"),
    ("TPROTO-903", CL3, "The methods of a governed endpoint exist"),
    ("SAFE-050", CL3, "Hello says that MHS is not certified"),
    ("SAFE-001", CL3, "The safety status needs no session, and lists every interlock"),
    ("SAFE-045", CL3, "Hazardous hardware has a stop of its own"),
    ("SAFE-014", CL3, "Every limit is enforced on every side"),
    ("SAFE-030", CL3, "A gated capability needs a permit"),
    ("SAFE-031", CL3, "A permit holds for one input, once"),
    ("SAFE-011", CL3, "An open interlock blocks actuation"),
    ("SAFE-012", CL3, "An unreadable interlock blocks actuation"),
    ("MODE-005", CL3, "A replay device takes no command"),
    ("SAFE-040", CL3, "A stop is prompt, and latches"),
    ("SAFE-041", CL3, "A reset is refused while an interlock is open"),
    ("SAFE-042", CL3, "A stop ends running work, and a reset resumes nothing"),
    ("SAFE-043", CL3, "A reset with nothing latched is refused"),
    ("TADPT-003", CL3, "A stop that the instrument does not confirm is not reported as done"),
    ("EVID-001", CL4, "The exported chain recomputes, and holds refusals too"),
    ("EVID-010", CL4, "Altering, dropping or reordering a receipt is detected"),
    ("EVID-018", CL4, "Receipts are kept for 30 days or more"),
    ("PROTO-035", CL4, "A snapshot restores, and an altered one is refused"),
    ("FID-025", CL4, "The same seed and commands give the same states"),
    ("SAFE-048", CL3, "A terminal stop cannot be reset"),
];
