//! The conversions for `link.proto`.

use std::collections::BTreeMap;

use fabric_schemas::SessionId;
use fabric_schemas::owner::SessionState;
use fabric_schemas::receipt::DeviceStop;

use crate::reply::MemberReply;
use crate::{
    Appended, FormerChain, Hello, LineageCursor, LineagePage, Question, Tail, Welcome, message,
    oneof, pb,
};

message!(Hello => pb::Hello { version, genesis, manifests, stops, custody, run, is_untold });
message!(Welcome => pb::Welcome { stops, committed, is_retired });
message!(FormerChain => pb::FormerChain { certificate_pem, genesis, controls });
message!(Tail => pb::Tail { batch, recorded });
message!(Vec<DeviceStop> => pb::Stopped[devices]);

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
