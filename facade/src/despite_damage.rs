//! What an endpoint still serves once its [integrity](crate::Endpoint::integrity) has failed.
//!
//! Only what makes the lab safer, and what a caller needs to get that far. Wrong data cannot turn
//! any of it into harm.

use fabric_proto::bench::BenchCall;

use crate::methods::{GetStatus, Kind, ListDevices, Method, MethodId};

/// A client needs the list of devices to stop one by its short name.
pub fn serves_method(method: MethodId, switches_off: impl FnOnce() -> bool) -> bool {
    method.info().kind == Kind::Urgent
        || [GetStatus::ID, ListDevices::ID].contains(&method)
        || switches_off()
}

/// The calls that those methods make. Open event streams and downloads pass no method, so a
/// member checks each call as well.
pub fn serves_call(call: &BenchCall) -> bool {
    call.is_urgent() || matches!(call, BenchCall::Command(it) if it.clearance.makes_safe)
}
