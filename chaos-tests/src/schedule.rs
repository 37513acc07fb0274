//! From a seed to faults. It is a function of the seed alone.

use std::time::Duration;

use fabric_drivers::faults::Fault;
use fabric_fault_points::{CrashPoint, DiskState, Order};
use fastrand::Rng;

use crate::facility::{Flow, Host, Size};
use crate::faults::Step;
use crate::history::Event;

const HOUR_MS: i64 = 3_600_000;
const YEAR_MS: i64 = 365 * 24 * HOUR_MS;
const CLOCK_OFFSETS_MS: [i64; 7] = [
    -100 * YEAR_MS,
    -HOUR_MS,
    -5000,
    5000,
    HOUR_MS,
    5 * YEAR_MS,
    30 * YEAR_MS,
];
const FLAP_MS: std::ops::Range<u64> = 100..900;

/// Events by their time from the start.
pub type Script = Vec<(Duration, Event)>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    Kill,
    Freeze,
    PowerCut,
    TornWrite,
    Partition,
    OneWayPartition,
    FlappingPartition,
    DelayedLinks,
    CutLinks,
    ClockJump,
    Disk(DiskState),
    Crash,
    Instrument,
    KillAll,
    FreezeAll,
    PowerCutAll,
}

/// With how often each strikes. Faults of everything are rare, since nothing happens during them.
const MIX: [(Trouble, usize); 18] = [
    (Trouble::Kill, 5),
    (Trouble::Freeze, 5),
    (Trouble::PowerCut, 5),
    (Trouble::TornWrite, 8),
    (Trouble::Partition, 5),
    (Trouble::OneWayPartition, 5),
    (Trouble::FlappingPartition, 4),
    (Trouble::DelayedLinks, 5),
    (Trouble::CutLinks, 5),
    (Trouble::ClockJump, 8),
    (Trouble::Disk(DiskState::Full), 3),
    (Trouble::Disk(DiskState::WriteError), 3),
    (Trouble::Disk(DiskState::SyncError), 3),
    (Trouble::Crash, 18),
    (Trouble::Instrument, 18),
    (Trouble::KillAll, 1),
    (Trouble::FreezeAll, 1),
    (Trouble::PowerCutAll, 1),
];

impl Trouble {
    pub fn name(self) -> &'static str {
        match self {
            Self::Kill => "SIGKILL",
            Self::Freeze => "SIGSTOP",
            Self::PowerCut => "power cut",
            Self::TornWrite => "torn write",
            Self::Partition => "partition",
            Self::OneWayPartition => "partition, one-way",
            Self::FlappingPartition => "partition, flapping",
            Self::DelayedLinks => "links delayed",
            Self::CutLinks => "links cut",
            Self::ClockJump => "clock jump",
            Self::Disk(DiskState::Full) => "disk full",
            Self::Disk(DiskState::SyncError) => "disk sync error",
            Self::Disk(_) => "disk write error",
            Self::Crash => "crash at a named point",
            Self::Instrument => "instrument fault",
            Self::KillAll => "SIGKILL of all",
            Self::FreezeAll => "SIGSTOP of all",
            Self::PowerCutAll => "power cut of all",
        }
    }
}

pub fn pick<T: Copy>(rng: &mut Rng, from: &[T]) -> T {
    from[rng.usize(..from.len())]
}

/// Faults of every kind, which overlap as they fall.
pub fn storm(rng: &mut Rng, size: Size, length: Duration) -> Script {
    let mix = MIX.iter().flat_map(|(trouble, n)| vec![*trouble; *n]);
    let (mix, mut script, mut at) = (mix.collect::<Vec<_>>(), Script::new(), Duration::ZERO);
    let wrong_clocks = minority_of_clocks(rng, size);
    while at < length {
        let trouble = pick(rng, &mix);
        let victim = match trouble {
            Trouble::ClockJump => pick(rng, &wrong_clocks),
            _ => pick(rng, &size.hosts()),
        };
        // A few outlast the pings of a link (6 s) or a member's authority (10 s).
        let lasts_ms = match rng.u8(..14) {
            // Long enough to meet an election or a restart.
            _ if trouble == Trouble::ClockJump => rng.u64(1000..12_000),
            0 => rng.u64(6500..12_000),
            _ => rng.u64(200..2500),
        };
        let mut others = size.hosts();
        others.retain(|other| *other != victim && (other.is_member() || victim.is_member()));
        rng.shuffle(&mut others);
        if rng.bool() {
            others.truncate(rng.usize(1..=others.len()));
        }
        let episode = Episode {
            trouble,
            victim,
            others,
            lasts: Duration::from_millis(lasts_ms),
        };
        let events = episode.script(rng, size).into_iter();
        script.extend(events.map(|(after, event)| (at + after, event)));
        at += Duration::from_millis(rng.u64(100..2200));
    }
    script.sort_by_key(|(at, _)| *at);
    script
}

/// The facility's time is that of most members, or of a lone member and its benches.
fn minority_of_clocks(rng: &mut Rng, size: Size) -> Vec<Host> {
    match size.members {
        3.. => vec![pick(rng, &size.members()), pick(rng, &size.benches())],
        _ => vec![pick(rng, &size.hosts())],
    }
}

/// One fault, from its beginning to its end.
pub struct Episode {
    pub trouble: Trouble,
    pub victim: Host,
    /// The far ends of the links that it hits.
    pub others: Vec<Host>,
    pub lasts: Duration,
}

impl Episode {
    pub fn script(&self, rng: &mut Rng, size: Size) -> Script {
        let (begin, end) = self.steps(rng, size);
        let mut script = vec![(Duration::ZERO, Event::Fault(self.trouble.name()))];
        let mut add = |at: Duration, steps: &[Step]| {
            script.extend(steps.iter().map(|step| (at, Event::Step(*step))));
        };
        add(Duration::ZERO, &begin);
        if self.trouble == Trouble::FlappingPartition {
            let mut at = Duration::ZERO;
            for steps in [&end, &begin].into_iter().cycle() {
                at += Duration::from_millis(rng.u64(FLAP_MS));
                if at >= self.lasts {
                    break;
                }
                add(at, steps);
            }
        }
        add(self.lasts, &end);
        script
    }

    /// Those that begin it, and those that end it.
    fn steps(&self, rng: &mut Rng, size: Size) -> (Vec<Step>, Vec<Step>) {
        let victim = self.victim;
        let hit = match self.trouble {
            Trouble::KillAll | Trouble::FreezeAll | Trouble::PowerCutAll => size.hosts(),
            _ => vec![victim],
        };
        let each = |step: fn(Host) -> Step| hit.iter().copied().map(step).collect();
        let tell = |order| vec![Step::Tell(victim, order)];
        let outward: Vec<_> = self.others.iter().map(|other| (victim, *other)).collect();
        let inward: Vec<_> = self.others.iter().map(|other| (*other, victim)).collect();
        let both = [&outward[..], &inward].concat();
        let impair = |wires: &[(Host, Host)], flow| {
            let set = |flow| wires.iter().map(move |(a, b)| Step::Wire(*a, *b, flow));
            (set(flow).collect(), set(Flow::Open).collect())
        };
        match self.trouble {
            Trouble::Kill | Trouble::KillAll => (each(Step::Kill), each(Step::Start)),
            Trouble::Freeze | Trouble::FreezeAll => (each(Step::Freeze), each(Step::Thaw)),
            Trouble::PowerCut | Trouble::PowerCutAll => (each(Step::CutPower), each(Step::Start)),
            Trouble::Partition | Trouble::FlappingPartition => impair(&both, Flow::Held),
            Trouble::OneWayPartition => impair(pick(rng, &[&outward, &inward]), Flow::Held),
            Trouble::DelayedLinks => impair(
                &both,
                Flow::Delayed(Duration::from_millis(rng.u64(20..700))),
            ),
            Trouble::CutLinks => {
                // Held first, so that there is something on its way to lose.
                let (begin, open): (_, Vec<_>) =
                    impair(pick(rng, &[&outward, &inward]), Flow::Held);
                let cuts = outward.iter().map(|(a, b)| Step::CutLinks(*a, *b));
                (begin, cuts.chain(open).collect())
            }
            Trouble::ClockJump => (
                tell(Order::Clock(pick(rng, &CLOCK_OFFSETS_MS))),
                tell(Order::Clock(0)),
            ),
            Trouble::Disk(state) => {
                let end = match victim {
                    Host::Bench(_) if rng.bool() => tell(Order::Disk(DiskState::Sound)),
                    _ if rng.bool() => vec![Step::Kill(victim), Step::Start(victim)],
                    _ => vec![Step::CutPower(victim), Step::Start(victim)],
                };
                (tell(Order::Disk(state)), end)
            }
            Trouble::Crash => {
                // A bench has the more points, so it is the more often hit.
                let (victim, point) = match rng.u8(..10) {
                    0..3 => (
                        pick(rng, &size.members()),
                        pick(rng, &CrashPoint::OF_MEMBER),
                    ),
                    _ => (pick(rng, &size.benches()), pick(rng, &CrashPoint::OF_BENCH)),
                };
                let tell = |point| vec![Step::Tell(victim, Order::Crash(point))];
                (tell(Some(point)), tell(None))
            }
            Trouble::TornWrite => {
                let cut = |point| Step::Tell(victim, Order::Crash(point));
                let begin = vec![
                    Step::Tell(victim, Order::Tear),
                    cut(Some(CrashPoint::BeforeSync)),
                ];
                (begin, vec![cut(None)])
            }
            Trouble::Instrument => {
                let step = Step::Instrument(pick(rng, &size.devices()), pick(rng, &Fault::ALL));
                (vec![step], Vec::new())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn storm_of(seed: u64) -> Vec<String> {
        let size = Size {
            members: 3,
            benches: 2,
        };
        let script = storm(&mut Rng::with_seed(seed), size, Duration::from_secs(24));
        script.iter().map(|event| format!("{event:?}")).collect()
    }

    #[test]
    fn a_seed_always_gives_the_same_storm() {
        assert_eq!(storm_of(7), storm_of(7));
        assert_ne!(storm_of(7), storm_of(8));
    }

    #[test]
    fn a_hundred_seeds_hold_every_fault() {
        let all = (1..=100).flat_map(storm_of).collect::<String>();
        let points = CrashPoint::OF_BENCH.iter().chain(&CrashPoint::OF_MEMBER);
        let wanted = (MIX
            .iter()
            .map(|(trouble, _)| format!("{:?}", trouble.name())))
        .chain(points.map(|point| format!("{point:?}")))
        .chain(Fault::ALL.map(|fault| format!("{fault:?}")));
        let missing: BTreeSet<_> = wanted.filter(|name| !all.contains(name)).collect();
        assert_eq!(missing, BTreeSet::new());
    }
}
