//! Sequence numbers and gaps (EVT-001, EVT-008).
//!
//! Members share no counter. Each stream that attaches to a subscription gets a range of
//! 2^32 numbers above all earlier ones, so `seq` rises wherever the reader reconnects.

use fabric_facade::methods::EventSeq;
use fabric_schemas::events::{Event, Stream};
use fabric_schemas::{Name, SubscriptionId, Timestamp};
use serde::{Serialize, Serializer};

const RANGE_BITS: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seq(pub u64);

impl Seq {
    pub const FIRST: Self = Self(1);

    /// No event of the first `attachments` streams has a higher number.
    pub fn ceiling(attachments: u32) -> Self {
        Self((u64::from(attachments) << RANGE_BITS).saturating_sub(1))
    }
}

impl Serialize for Seq {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        EventSeq::from(self.0).serialize(serializer)
    }
}

/// The params of `mhs.event`.
#[derive(Debug, Serialize)]
pub struct Numbered {
    pub subscription_id: SubscriptionId,
    pub seq: Seq,
    #[serde(flatten)]
    body: Body,
}

#[derive(Debug, Serialize)]
#[serde(untagged)]
enum Body {
    Event(Event),
    Gap {
        ts: Timestamp,
        stream: Stream,
        #[serde(rename = "type")]
        kind: &'static str,
        from: Seq,
        to: Seq,
        payload: Loss,
    },
}

/// Why events are missing.
#[derive(Debug, Serialize)]
#[serde(tag = "reason", rename_all = "snake_case")]
pub enum Loss {
    /// An earlier stream may have taken events that its reader never got.
    Reconnected,
    /// The reader was too slow, and the bench's queue was full.
    Overflow {
        bench: Name,
        dropped: u64,
        mhs_code: fabric_schemas::Code,
    },
    /// The bench does not answer. Another gap follows when it does.
    Unreachable { bench: Name },
    /// The bench answers again, or has restarted.
    Interrupted { bench: Name },
    /// The reader has lost the right to read the device. It is said once.
    Forbidden { device_id: fabric_schemas::DeviceId },
    /// A later stream carries the subscription from here on.
    TakenOver,
}

/// The numbers of one subscription on one stream.
pub struct Numbering {
    subscription_id: SubscriptionId,
    pub attachment: u32,
    last: u64,
}

impl Numbering {
    pub fn new(subscription_id: SubscriptionId, attachment: u32) -> Self {
        Self {
            subscription_id,
            attachment,
            last: u64::from(attachment.saturating_sub(1)) << RANGE_BITS,
        }
    }

    /// The gap that opens every stream but the first. `seen` is the reader's last event.
    pub fn reconnection(&mut self, seen: Option<Seq>, now: Timestamp) -> Option<Numbered> {
        // No event ever has the number at the foot of a range.
        let foot = self.last;
        let from = seen.map_or(foot, |Seq(seen)| seen.saturating_add(1).min(foot));
        (self.attachment > 1).then(|| self.gap_from(from, Loss::Reconnected, now))
    }

    pub fn event(&mut self, event: Event) -> Numbered {
        self.next(Body::Event(event))
    }

    /// Skips a number for each lost event, or one if nobody counted them.
    pub fn gap(&mut self, loss: Loss, now: Timestamp) -> Numbered {
        let lost = match loss {
            Loss::Overflow { dropped, .. } => dropped.min(1 << (RANGE_BITS - 2)),
            _ => 1,
        };
        let from = self.last + 1;
        self.last += lost;
        self.gap_from(from, loss, now)
    }

    /// Half the range is used. What one more batch adds still fits into the other half.
    pub fn is_spent(&self) -> bool {
        self.last >> (RANGE_BITS - 1) & 1 == 1
    }

    fn gap_from(&mut self, from: u64, payload: Loss, ts: Timestamp) -> Numbered {
        self.next(Body::Gap {
            ts,
            stream: Stream::Control,
            kind: "gap",
            from: Seq(from),
            to: Seq(self.last),
            payload,
        })
    }

    fn next(&mut self, body: Body) -> Numbered {
        self.last += 1;
        Numbered {
            subscription_id: self.subscription_id.clone(),
            seq: Seq(self.last),
            body,
        }
    }
}

#[cfg(test)]
mod tests {
    use fabric_schemas::json::{self, MAX_SAFE_INTEGER};

    use super::*;

    #[test]
    fn a_stream_is_spent_before_it_can_reach_the_next_range() {
        let mut numbering = Numbering::new(SubscriptionId::generate(), 2);
        while !numbering.is_spent() {
            let (bench, dropped) = (Name::literal("b1"), u64::MAX);
            let gap = numbering.gap(
                Loss::Overflow {
                    bench,
                    dropped,
                    mhs_code: fabric_schemas::Code::Backpressure,
                },
                Timestamp::default(),
            );
            assert!(Seq::ceiling(1) < gap.seq && gap.seq < Seq::ceiling(2));
        }
    }

    #[test]
    fn a_number_that_a_double_would_round_is_written_as_text() {
        assert_eq!(json::to_value(&Seq(MAX_SAFE_INTEGER)), MAX_SAFE_INTEGER);
        assert_eq!(json::to_value(&Seq(1 << 53)), "9007199254740992");
    }
}
