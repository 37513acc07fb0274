//! Fair queueing. While every turn is taken, a freed one goes to the waiting lane that holds the
//! fewest for its weight, so a flood waits behind itself and nobody else waits behind it.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use fabric_schemas::{Code, MhsError};
use parking_lot::Mutex;
use tokio::sync::oneshot;

const TURNS: usize = 128;
/// In one lane. It leaves the other principals most of the endpoint's open calls.
const MAX_WAITING: usize = 512;

/// A principal, and whether these are its calls that no limit refuses.
pub type LaneId = (String, bool);

#[derive(Default)]
pub struct Turns(Mutex<Queue>);

#[derive(Default)]
struct Queue {
    lanes: HashMap<LaneId, Lane>,
    taken: usize,
    arrivals: u64,
}

#[derive(Default)]
struct Lane {
    weight: u32,
    taken: u32,
    /// Each with its place among all arrivals.
    waiting: VecDeque<(u64, oneshot::Sender<Turn>)>,
}

pub struct Turn {
    turns: Arc<Turns>,
    lane: LaneId,
}

impl Turns {
    /// The place in the queue is taken at once. The future only waits for it.
    pub fn take(
        self: &Arc<Self>,
        lane: LaneId,
        weight: u32,
    ) -> impl Future<Output = Result<Turn, MhsError>> + use<> {
        let (give, given) = oneshot::channel();
        {
            let queue = &mut *self.0.lock();
            queue.arrivals += 1;
            let lane = queue.lanes.entry(lane).or_default();
            lane.weight = weight;
            if lane.waiting.len() < MAX_WAITING {
                lane.waiting.push_back((queue.arrivals, give));
            } else {
                drop(give);
            }
        }
        self.hand_out();
        async {
            given.await.map_err(|_| {
                let message = format!("this principal already has {MAX_WAITING} calls waiting");
                MhsError::new(Code::Backpressure, message).detail("retry_after_ms", 1000)
            })
        }
    }

    fn hand_out(self: &Arc<Self>) {
        let next = self.0.lock().next();
        if let Some((lane, give)) = next {
            // If its caller has just left, dropping the turn passes it on.
            drop(give.send(Turn {
                turns: self.clone(),
                lane,
            }));
        }
    }
}

impl Queue {
    fn next(&mut self) -> Option<(LaneId, oneshot::Sender<Turn>)> {
        if self.taken >= TURNS {
            return None;
        }
        self.lanes.retain(|_, lane| {
            while lane
                .waiting
                .pop_front_if(|(_, give)| give.is_closed())
                .is_some()
            {}
            lane.taken > 0 || !lane.waiting.is_empty()
        });
        let waiting = (self.lanes.iter_mut()).filter(|(_, lane)| !lane.waiting.is_empty());
        let (id, lane) = waiting.min_by_key(|(_, lane)| {
            let share = (u64::from(lane.taken) << 20) / u64::from(lane.weight.max(1));
            (share, lane.waiting[0].0)
        })?;
        let (_, give) = lane.waiting.pop_front()?;
        lane.taken += 1;
        self.taken += 1;
        Some((id.clone(), give))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        {
            let queue = &mut *self.turns.0.lock();
            queue.taken -= 1;
            if let Some(lane) = queue.lanes.get_mut(&self.lane) {
                lane.taken -= 1;
            }
        }
        self.turns.hand_out();
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use futures::future::BoxFuture;

    use super::*;

    type Waiting = VecDeque<BoxFuture<'static, Result<Turn, MhsError>>>;

    fn queue(turns: &Arc<Turns>, who: &str, weight: u32, calls: usize) -> Waiting {
        let take = |_| turns.take((who.to_owned(), false), weight).boxed();
        (0..calls).map(take).collect()
    }

    /// The turns that have come to the calls at the front.
    fn served(waiting: &mut Waiting) -> Vec<Turn> {
        let mut next = || {
            let turn = waiting.front_mut()?.now_or_never()?;
            waiting.pop_front();
            turn.ok()
        };
        std::iter::from_fn(&mut next).collect()
    }

    #[test]
    fn a_flood_holds_another_principal_up_for_one_call_only() {
        let turns = Arc::default();
        let mut flood = queue(&turns, "flood", 1, TURNS + MAX_WAITING + 1);
        let mut running = served(&mut flood);
        assert_eq!(running.len(), TURNS);
        let refused = flood.pop_back().unwrap().now_or_never().unwrap();
        assert!(refused.is_err_and(|error| error.code == Code::Backpressure));

        let mut other = queue(&turns, "other", 1, 1);
        assert!(served(&mut other).is_empty());
        running.pop();
        let others_turn = served(&mut other);
        assert_eq!((others_turn.len(), served(&mut flood).len()), (1, 0));
    }

    #[test]
    fn busy_principals_share_by_weight_and_every_waiting_call_is_served() {
        let turns = Arc::default();
        let earlier = served(&mut queue(&turns, "earlier", 1, TURNS));
        let mut lanes =
            [("light", 1), ("heavy", 3)].map(|(who, weight)| queue(&turns, who, weight, 400));
        drop(earlier);
        let running = lanes.each_mut().map(served);
        assert_eq!(running.each_ref().map(Vec::len), [TURNS / 4, 3 * TURNS / 4]);
        drop(running);
        for _ in 0..800 {
            lanes.iter_mut().for_each(|lane| drop(served(lane)));
        }
        assert!(lanes.iter().all(VecDeque::is_empty));
        assert!(turns.0.lock().lanes.is_empty());
    }
}
