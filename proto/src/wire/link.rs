//! The conversions for `link.proto`.

use std::collections::BTreeMap;

use fabric_evidence::SealedBatch;
use fabric_schemas::SessionId;
use fabric_schemas::owner::SessionState;
use fabric_schemas::receipt::DeviceStop;

use super::types::MAX_BODIES_BYTES;
use super::{Wire, WireError, field};
use crate::reply::MemberReply;
use crate::{
    Appended, FormerChain, Hello, LineageCursor, LineagePage, Question, Tail, Welcome, message,
    oneof, pb,
};

message!(Hello => pb::Hello { version, genesis, manifests, stops, custody, run, is_untold });
message!(Welcome => pb::Welcome { stops, committed, is_retired });
message!(FormerChain => pb::FormerChain { certificate_pem, genesis, controls });
message!(Vec<DeviceStop> => pb::Stopped[devices]);

impl Wire<pb::Tail> for Tail {
    fn to_wire(&self) -> pb::Tail {
        pb::Tail {
            chain: self.batch.chain.to_wire(),
            after: Some(self.batch.after.to_wire()),
            bodies: self.batch.bodies.clone(),
            signature: Some(self.batch.signature.to_wire()),
            recorded: self.recorded,
        }
    }

    fn from_wire(wire: pb::Tail) -> Result<Self, WireError> {
        let bytes: usize = wire.bodies.iter().map(String::len).sum();
        if bytes > MAX_BODIES_BYTES {
            let cause = format!("they are {bytes} bytes, and {MAX_BODIES_BYTES} is the most");
            return Err(WireError::invalid(cause).within("bodies"));
        }
        let batch = SealedBatch {
            chain: field("chain", wire.chain)?,
            after: field("after", wire.after)?,
            bodies: wire.bodies,
            signature: field("signature", wire.signature)?,
        };
        let recorded = wire.recorded;
        Ok(Self { batch, recorded })
    }
}

oneof!(Appended => pb::Appended, pb::appended::Kind { Recorded(head), Gap(head), Fork(head) });

message!(Vec<SessionId> => pb::SessionIds[ids]);
message!(BTreeMap<SessionId, SessionState> => pb::SessionStates[states]);
oneof!(SessionState => pb::SessionState, pb::session_state::Kind {
    RemainingMs(ms),
    Closed(end),
    Expired,
});

oneof!(Question => pb::Question, pb::question::Kind {
    Inherit(cursor),
    Recall(cursor),
    Archived,
    Forked(reason) = pb::Forked,
    Redescribe,
    HandOver(former),
    Alarms,
});
oneof!(MemberReply => pb::MemberReply, pb::member_reply::Kind {
    Inherited(page) = pb::Inherited,
    Archived(receipts) = pb::Archived,
    Done(nothing),
    Alarms(alarms),
    Recorded(head),
});
message!(LineageCursor => pb::LineageCursor { holder, seq });
message!(LineagePage => pb::LineagePage { receipts, ended_at, next });
