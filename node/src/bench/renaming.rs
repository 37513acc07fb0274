//! A stop, a lockout, a budget and an unknown outcome belong to the instrument, not to its name.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fabric_drivers::Place;
use fabric_schemas::{DeviceId, InstanceId};

use crate::context::Context;
use crate::device::Seat;
use crate::envelope::Ledger;
use crate::journal::Entry;

/// Where the instrument of each device in service is. None for one that lives in this process.
pub type Places = BTreeMap<DeviceId, Option<Place>>;

/// False if either is unknown.
pub fn is_same_place(a: &Option<Place>, b: &Option<Place>) -> bool {
    (a.as_ref().zip(b.as_ref())).is_some_and(|(a, b)| a.is_same_as(b))
}

fn is_at(ledger: &Ledger, place: &Option<Place>) -> bool {
    is_same_place(&ledger.place, place)
}

/// Gives each device that is new at its place what held back the names that have left that place.
pub fn follow_instruments(
    bench: &Context,
    seats: &mut BTreeMap<DeviceId, Arc<Seat>>,
    places: &Places,
) {
    let has_left = |id: &DeviceId, ledger: &Ledger| {
        ledger.place.is_some() && !places.get(id).is_some_and(|now| is_at(ledger, now))
    };
    let departed = seats.iter().filter_map(|(id, seat)| {
        seat.update(|live| has_left(id, &live.ledger).then(|| (id.clone(), live.ledger.clone())))
    });
    let departed: Vec<_> = departed.collect();
    let save = |id, ledger: &Ledger| {
        drop(
            bench
                .journal
                .submit(Entry::checkpoint(), Some((id, ledger))),
        )
    };

    let mut succeeded = BTreeSet::new();
    for (id, place) in places {
        seats.entry(id.clone()).or_default().update(|live| {
            let is_new_here = !is_at(&live.ledger, place);
            let formers = departed.iter().filter(|(_, it)| is_at(it, place));
            for (former_id, former) in formers.filter(|_| is_new_here) {
                tracing::warn!(device = %id, "it takes over the instrument of {former_id}");
                live.ledger
                    .succeed(former_id, former, InstanceId::generate());
                succeeded.insert(former_id);
            }
            if live.ledger.place != *place {
                live.ledger.place.clone_from(place);
                save(id, &live.ledger);
            }
        });
    }
    // Last, so that a crash in between leaves a latch with both names and not with neither.
    for id in succeeded.into_iter().filter(|id| !places.contains_key(*id)) {
        seats[id].update(|live| {
            live.ledger.vacate();
            save(id, &live.ledger);
        });
    }
}
