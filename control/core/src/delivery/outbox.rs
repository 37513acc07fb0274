//! The notifications that wait for one receiver, and which of them go into its next message.
//!
//! They go in order, and all in one message, until the receiver refuses one for good. That may be
//! for its size, for one notification in it, or because the receiver takes nothing at present. So
//! the message is halved until it is taken, and a notification that is refused alone lets later ones
//! go first. It is given up only if the receiver has taken one of those, and still refuses it.

use fabric_schemas::ReceiptId;
use fabric_schemas::notify::Notification;

use super::news::News;

/// How often a notification is tried after a later one has been taken.
const LAST_TRIES: u32 = 3;

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    InLine,
    /// It was refused alone, and waits for a later one to be tried.
    SetAside,
    /// A later one has been taken. It goes alone, so that a refusal is about nothing else.
    Overtaken {
        refusals: u32,
    },
}

struct Waiting {
    news: News,
    /// The `seq` before its run of receipts.
    after: u64,
    standing: Standing,
}

#[derive(Default)]
pub struct Outbox {
    waiting: Vec<Waiting>,
    /// The most that a message holds, from a refusal until none waits.
    most: Option<usize>,
}

impl Outbox {
    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Whether what was due as one message is leaving in several.
    pub fn is_split(&self) -> bool {
        self.most.is_some()
    }

    /// The `seq` up to which nothing waits, unless nothing waits at all.
    pub fn first_after(&self) -> Option<u64> {
        self.waiting.first().map(|it| it.after)
    }

    pub fn push(&mut self, news: News, after: u64) {
        self.waiting.push(Waiting {
            news,
            after,
            standing: Standing::InLine,
        });
    }

    pub fn retain(&mut self, is_wanted: impl Fn(&News) -> bool) {
        self.waiting.retain(|it| is_wanted(&it.news));
        if self.waiting.is_empty() {
            self.most = None;
        }
    }

    pub fn message(&mut self) -> Vec<Notification> {
        if self.next().is_empty() {
            for waiting in &mut self.waiting {
                waiting.standing = Standing::InLine;
            }
        }
        let places = self.next().into_iter();
        places
            .map(|it| self.waiting[it].news.notification())
            .collect()
    }

    /// The places of the notifications in the next message.
    fn next(&self) -> Vec<usize> {
        let standing = |place: &usize| self.waiting[*place].standing;
        let places = (0..self.len()).filter(|it| standing(it) != Standing::SetAside);
        let most = match places.clone().next().map(|first| standing(&first)) {
            Some(Standing::Overtaken { .. }) => 1,
            _ => self.most.unwrap_or(usize::MAX),
        };
        places.take(most).collect()
    }

    /// The receiver has taken the [message](Self::message).
    pub fn note_taken(&mut self) {
        for place in self.next().into_iter().rev() {
            self.waiting.remove(place);
        }
        for waiting in &mut self.waiting {
            if waiting.standing == Standing::SetAside {
                waiting.standing = Standing::Overtaken { refusals: 0 };
            }
        }
        self.most = self.most.map(|it| it.saturating_mul(2));
    }

    /// The receiver has refused the [message](Self::message) in a way that may last.
    pub fn note_refused(&mut self) -> Refusal {
        let places = self.next();
        self.most = Some(places.len().div_ceil(2).max(1));
        let [place] = places[..] else {
            return Refusal::Split;
        };
        let waiting = &mut self.waiting[place];
        waiting.standing = match waiting.standing {
            Standing::Overtaken { refusals } if refusals + 1 < LAST_TRIES => Standing::Overtaken {
                refusals: refusals + 1,
            },
            Standing::Overtaken { .. } => {
                let given_up = self.waiting.remove(place).news.notification();
                return Refusal::GivenUp(given_up.receipt_id);
            }
            _ => Standing::SetAside,
        };
        Refusal::Kept
    }
}

/// What has become of a refused message.
pub enum Refusal {
    Split,
    Kept,
    GivenUp(ReceiptId),
}
