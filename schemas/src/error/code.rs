//! The registered `MHS.*` codes that this product sends, each with its JSON-RPC number, whether
//! the same request may be repeated, and what to do about it.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

macro_rules! codes {
    ($($variant:ident $text:literal $number:literal $retryable:literal $remedy:literal)*) => {
        #[derive(Clone, Debug, PartialEq, Eq, Hash)]
        pub enum Code {
            $($variant,)*
            /// A code from another endpoint or a later version (ERR-009).
            Other(String),
        }

        impl Code {
            pub const KNOWN: &[Self] = &[$(Self::$variant,)*];

            pub fn as_str(&self) -> &str {
                match self {
                    $(Self::$variant => $text,)*
                    Self::Other(text) => text,
                }
            }

            pub fn jsonrpc_number(&self) -> i32 {
                match self {
                    $(Self::$variant => $number,)*
                    Self::Other(_) => -32000,
                }
            }

            pub fn retryable(&self) -> bool {
                match self {
                    $(Self::$variant => $retryable,)*
                    Self::Other(_) => false,
                }
            }

            pub fn remediation(&self) -> &'static str {
                match self {
                    $(Self::$variant => $remedy,)*
                    Self::Other(_) => "Look the code up in the OpenMHS specification.",
                }
            }
        }

        impl From<&str> for Code {
            fn from(text: &str) -> Self {
                match text {
                    $($text => Self::$variant,)*
                    other => Self::Other(other.to_owned()),
                }
            }
        }
    };
}

codes! {
    ParseError "MHS.PROTOCOL.PARSE_ERROR" -32700 false
        "Send one JSON value, in UTF-8, with each key once."
    InvalidRequest "MHS.PROTOCOL.INVALID_REQUEST" -32600 false
        "Send a JSON-RPC 2.0 request with `jsonrpc`, `method` and `id`."
    MethodNotFound "MHS.PROTOCOL.METHOD_NOT_FOUND" -32601 false
        "Check the method's name against the API reference."
    InvalidParams "MHS.PROTOCOL.INVALID_PARAMS" -32602 false
        "Correct the parameter that the message names."
    DeadlineInvalid "MHS.PROTOCOL.DEADLINE_INVALID" -32602 false
        "Add `deadline_ms`, a whole number of 1 or more."
    VersionUnsupported "MHS.PROTOCOL.VERSION_UNSUPPORTED" -32000 false
        "Offer version 1.0 in `protocol_versions`."
    BatchTooLarge "MHS.PROTOCOL.BATCH_TOO_LARGE" -32000 false
        "Send the calls in several batches."
    UnsupportedFeature "MHS.PROTOCOL.UNSUPPORTED_FEATURE" -32000 false
        "Use only what `mhs.hello` lists in `features`."
    SessionUnknown "MHS.SESSION.UNKNOWN" -32011 false
        "Call `mhs.session.open` and use the id that it returns."
    SessionExpired "MHS.SESSION.EXPIRED" -32011 true
        "Open another session, and read the device before acting again."
    SessionClosed "MHS.SESSION.CLOSED" -32011 false
        "Open another session."
    CapabilityNotGranted "MHS.SESSION.CAPABILITY_NOT_GRANTED" -32011 false
        "Open a session that asks for it, or ask an operator for a grant."
    DeviceNotGranted "MHS.SESSION.DEVICE_NOT_GRANTED" -32011 false
        "Open a session that lists this device."
    ModeMismatch "MHS.SESSION.MODE_MISMATCH" -32011 false
        "Open one session for each mode, naming the devices' own mode."
    Unauthenticated "MHS.AUTH.UNAUTHENTICATED" -32012 false
        "Send a valid token as `Authorization: Bearer <token>`."
    TokenExpired "MHS.AUTH.TOKEN_EXPIRED" -32012 true
        "Ask an operator for a new token."
    Forbidden "MHS.AUTH.FORBIDDEN" -32012 false
        "Ask an operator to do this, or to grant it."
    ScopeInsufficient "MHS.AUTH.SCOPE_INSUFFICIENT" -32012 false
        "Use a token whose scopes cover this call."
    TransportInsecure "MHS.AUTH.TRANSPORT_INSECURE" -32012 false
        "Serve over TLS, or listen on loopback only."
    HardwareDisabled "MHS.AUTH.HARDWARE_DISABLED" -32012 false
        "Ask an operator to arm the device."
    DeviceUnknown "MHS.DEVICE.UNKNOWN" -32013 false
        "Take the id from `mhs.devices.list`."
    DeviceBusy "MHS.DEVICE.BUSY" -32013 true
        "Let the running operation end, or cancel it, and try again."
    DeviceOffline "MHS.DEVICE.OFFLINE" -32013 true
        "Put right what the message names, and try again."
    DeviceNotReady "MHS.DEVICE.NOT_READY" -32013 true
        "Try again shortly."
    DeviceFaulted "MHS.DEVICE.FAULTED" -32013 false
        "Clear the fault at the instrument first."
    PreconditionUnmet "MHS.DEVICE.PRECONDITION_UNMET" -32013 false
        "Make the named condition true, and try again."
    DeviceFailed "MHS.DEVICE.FAILED" -32013 false
        "Read the device and inspect the instrument before going on."
    ResourceUnknown "MHS.RESOURCE.UNKNOWN" -32014 false
        "Take the resource's id from `mhs.devices.get`."
    FieldUnknown "MHS.RESOURCE.FIELD_UNKNOWN" -32014 false
        "Name only fields of the resource's state schema."
    NotWritable "MHS.RESOURCE.NOT_WRITABLE" -32014 false
        "Write only writable fields; use a command for the rest."
    StateInvalid "MHS.RESOURCE.STATE_INVALID" -32014 false
        "Check the device's profile against the instrument."
    CapabilityUnknown "MHS.CAPABILITY.UNKNOWN" -32015 false
        "Take the capability's id, with its version, from `mhs.devices.get`."
    NotBound "MHS.CAPABILITY.NOT_BOUND" -32015 false
        "Use a capability and resource that `mhs.devices.get` lists together."
    InputInvalid "MHS.CAPABILITY.INPUT_INVALID" -32015 false
        "Correct the input; `mhs.schema.get` has its schema."
    OutputInvalid "MHS.CAPABILITY.OUTPUT_INVALID" -32015 false
        "Read the device, and report the fault to the driver's author."
    RevisionConflict "MHS.CONFLICT.REVISION" -32016 false
        "Read the device again and decide from its present revision."
    CommandIdReuse "MHS.CONFLICT.COMMAND_ID_REUSE" -32016 false
        "Give each different command its own ULID."
    LeaseConflict "MHS.CONFLICT.LEASE_CONFLICT" -32016 true
        "Wait until the lease ends, and acquire your own."
    SnapshotMismatch "MHS.CONFLICT.SNAPSHOT_MISMATCH" -32016 false
        "Restore only a snapshot that this device gave."
    StateHashConflict "MHS.CONFLICT.STATE_HASH" -32016 false
        "Send the snapshot exactly as it was given."
    OutcomeUnknown "MHS.OUTCOME.UNKNOWN" -32017 false
        "It may have acted. Ask `x-fabric.commands.get`; never resend it under a new id."
    OutcomeTimeout "MHS.OUTCOME.TIMEOUT" -32017 false
        "Read the device. Repeat a command only with the same `command_id`."
    OutcomeAborted "MHS.OUTCOME.ABORTED" -32017 false
        "Read the device and inspect the instrument before going on."
    OperationUnknown "MHS.OPERATION.UNKNOWN" -32018 false
        "Take the id from `mhs.operations.list`."
    NotCancellable "MHS.OPERATION.NOT_CANCELLABLE" -32018 false
        "Let it finish, or call `mhs.safety.estop`."
    ReadOnly "MHS.MODE.READ_ONLY" -32019 false
        "Send commands to the device that was recorded."
    SnapshotUnsupported "MHS.MODE.SNAPSHOT_UNSUPPORTED" -32019 false
        "Use a device whose fidelity contract has `snapshot_restore`."
    RestoreUnsupported "MHS.MODE.RESTORE_UNSUPPORTED" -32019 false
        "Use a simulated device whose fidelity contract has `snapshot_restore`."
    SeedRequired "MHS.FIDELITY.SEED_REQUIRED" -32020 false
        "Give `seed` in the input."
    Backpressure "MHS.LIMIT.BACKPRESSURE" -32021 true
        "Read events faster, or subscribe at a lower `rate_hz`."
    RateExceeded "MHS.LIMIT.RATE_EXCEEDED" -32021 true
        "Wait for `details.retry_after_ms`, and try again."
    SubscriptionLimit "MHS.LIMIT.SUBSCRIPTION_LIMIT" -32021 false
        "Unsubscribe from something first."
    OperationLimit "MHS.LIMIT.OPERATION_LIMIT" -32021 false
        "Let running operations end, or cancel some."
    PayloadTooLarge "MHS.LIMIT.PAYLOAD_TOO_LARGE" -32021 false
        "Stay within `limits.max_request_bytes` of `mhs.hello`."
    ConnectionLimit "MHS.LIMIT.CONNECTION_LIMIT" -32021 true
        "Close what you no longer use, and try again."
    ChainBroken "MHS.EVIDENCE.CHAIN_BROKEN" -32022 false
        "Export again. If that fails too, treat the record as altered."
    SignatureInvalid "MHS.EVIDENCE.SIGNATURE_INVALID" -32022 false
        "Check that the CA file is this facility's. If it is, treat the record as altered."
    EvidenceTruncated "MHS.EVIDENCE.TRUNCATED" -32022 false
        "Export the whole history."
    EvidenceUnknown "MHS.EVIDENCE.UNKNOWN" -32022 false
        "Check the id against an export of the evidence."
    EvidenceSchemaInvalid "MHS.EVIDENCE.SCHEMA_INVALID" -32022 false
        "Export again. If that fails too, treat the record as altered."
    InterlockOpen "MHS.SAFETY.INTERLOCK_OPEN" -32010 false
        "Close the interlock at the equipment, and send the command again."
    EnvelopeViolation "MHS.SAFETY.ENVELOPE_VIOLATION" -32010 false
        "Choose a value within the limits that `mhs.devices.get` shows."
    CumulativeLimit "MHS.SAFETY.CUMULATIVE_LIMIT" -32010 false
        "Ask for less, or wait until earlier use leaves the window."
    PermitInvalid "MHS.SAFETY.PERMIT_INVALID" -32010 false
        "Get a permit for exactly this input with `mhs.safety.permit`."
    ApprovalRequired "MHS.SAFETY.APPROVAL_REQUIRED" -32010 false
        "Ask an operator to approve it, and repeat the call."
    ResetRefused "MHS.SAFETY.RESET_REFUSED" -32010 false
        "Remove the cause that the message names, and reset again."
    SafeStateUnreached "MHS.SAFETY.SAFE_STATE_UNREACHED" -32010 false
        "Press the physical emergency stop and inspect the instrument."
    EstopEngaged "MHS.SAFETY.ESTOP_ENGAGED" -32010 false
        "When it is safe, call `mhs.safety.reset`, and send a new command."
    LimitsUnset "MHS.SAFETY.LIMITS_UNSET" -32010 false
        "Ask an operator to set this bound in the bench's site limits."
    ManifestInvalid "MHS.ADAPTER.MANIFEST_INVALID" -32023 false
        "Correct the device's description."
    DriverFault "MHS.ADAPTER.SHIM_FAILED" -32023 false
        "Read the device, and report the fault to the driver's author."
    Unavailable "MHS.TRANSPORT.UNAVAILABLE" -32026 true
        "Try again, or try another control member."
    TransportClosed "MHS.TRANSPORT.CLOSED" -32026 true
        "Connect again, and read the device before acting."
    TlsRequired "MHS.TRANSPORT.TLS_REQUIRED" -32026 false
        "Use an https:// address."
    TransportProtocol "MHS.TRANSPORT.PROTOCOL_ERROR" -32026 false
        "Check that the address is an OpenMHS endpoint."
    Internal "MHS.INTERNAL.ERROR" -32603 false
        "Tell an operator; the process's log has the cause."
    Overloaded "MHS.INTERNAL.OVERLOADED" -32603 true
        "Wait a moment, and try again."
}

impl Code {
    /// The middle word: `AUTH` in `MHS.AUTH.FORBIDDEN`.
    pub fn area(&self) -> &str {
        self.as_str().split('.').nth(1).unwrap_or_default()
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

crate::schema_as!(Code, String);

impl Serialize for Code {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

impl<'de> Deserialize<'de> for Code {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(String::deserialize(deserializer)?.as_str().into())
    }
}
