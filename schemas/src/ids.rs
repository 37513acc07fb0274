//! Identifiers. Each is checked once, where it is parsed.

mod source;

use std::borrow::Borrow;
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use ulid::Ulid;

pub use self::source::{Generated, IdSource, random_bytes};
use crate::{Digest, Timestamp, json};

/// Text that is not the identifier it should be.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct InvalidId {
    text: String,
    expected: &'static str,
}

impl InvalidId {
    fn new(text: &str, expected: &'static str) -> Self {
        let text = json::abridge(text, 80);
        Self { text, expected }
    }
}

/// Display, Debug, serde and a JSON Schema for a type that parses from text.
macro_rules! as_text {
    ($name:ident, $pattern:expr) => {
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(&self.0, f)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        crate::schema_as!($name, String, "pattern" = $pattern);

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                crate::spelled::deserialize(deserializer)
            }
        }
    };
}

macro_rules! text_id {
    ($(#[$doc:meta])* $name:ident, $valid:expr, $pattern:expr, $expected:literal) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(Arc<str>);

        impl $name {
            pub fn as_str(&self) -> &str {
                &self.0
            }

            /// For an identifier written in the source. Panics if it is malformed.
            pub fn literal(text: &'static str) -> Self {
                text.parse().expect("a well-formed identifier")
            }
        }

        impl FromStr for $name {
            type Err = InvalidId;

            fn from_str(text: &str) -> Result<Self, InvalidId> {
                let valid: fn(&str) -> bool = $valid;
                if valid(text) {
                    Ok(Self(text.into()))
                } else {
                    Err(InvalidId::new(text, $expected))
                }
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl PartialEq<&str> for $name {
            fn eq(&self, other: &&str) -> bool {
                self.as_str() == *other
            }
        }

        as_text!($name, $pattern);
    };
}

macro_rules! ulid_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(Ulid);

        impl $name {
            pub fn generate() -> Self {
                Self(Ulid::generate())
            }

            pub fn from_u128(bits: u128) -> Self {
                Self(Ulid(bits))
            }

            pub fn as_u128(self) -> u128 {
                self.0.0
            }
        }

        impl Generated for $name {
            fn from_ulid(ulid: Ulid) -> Self {
                Self(ulid)
            }
        }

        impl FromStr for $name {
            type Err = InvalidId;

            fn from_str(text: &str) -> Result<Self, InvalidId> {
                parse_ulid(text).map(Self).ok_or_else(|| {
                    InvalidId::new(text, "a ULID (26 upper-case Crockford base-32 characters)")
                })
            }
        }

        as_text!($name, "^[0-9A-HJKMNP-TV-Z]{26}$");
    };
}

/// Only the one canonical spelling, so that two texts never name one command.
fn parse_ulid(text: &str) -> Option<Ulid> {
    Ulid::from_string(text)
        .ok()
        .filter(|ulid| ulid.array_to_str(&mut [0; ulid::ULID_LEN]) == text)
}

fn is_word(text: &str, max_len: usize, marks: &[u8]) -> bool {
    let plain = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit();
    text.len() <= max_len
        && text.bytes().next().is_some_and(plain)
        && text
            .bytes()
            .all(|byte| plain(byte) || marks.contains(&byte))
}

fn is_prefixed(text: &str, prefix: &str) -> bool {
    text.strip_prefix(prefix).is_some_and(|rest| {
        (1..=96).contains(&rest.len()) && rest.bytes().all(|byte| byte.is_ascii_alphanumeric())
    })
}

/// The host and the path of an `mhs://` URI.
fn split_uri(text: &str) -> Option<(&str, &str)> {
    let rest = text.strip_prefix("mhs://")?;
    let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
    let printable = text.bytes().all(|byte| byte.is_ascii_graphic())
        || !text.chars().any(|c| c.is_whitespace() || c.is_control());
    (printable && !host.is_empty() && text.len() <= 256).then_some((host, path))
}

fn is_capability(text: &str) -> bool {
    let class = text.strip_prefix("cap.").or(text.strip_prefix("x-cap."));
    class
        .and_then(|class| class.rsplit_once(".v"))
        .is_some_and(|(name, major)| {
            is_word(name, 160, b"_.-")
                && (1..=9).contains(&major.len())
                && major.bytes().all(|digit| digit.is_ascii_digit())
        })
}

text_id!(
    /// The name of a facility, a control member, a bench or a device.
    Name,
    |text| is_word(text, 63, b"-_"),
    "^[a-z0-9][a-z0-9_-]{0,62}$",
    "a name (up to 63 lower-case letters, digits, `-` and `_`, starting with a letter or digit)"
);
text_id!(
    /// `mhs://<facility>`.
    EndpointId,
    |text| split_uri(text).is_some(),
    r"^mhs://[^\s/]+(/\S*)?$",
    "an endpoint id such as mhs://demo"
);
text_id!(
    /// `mhs://<facility>/<bench>/<device>`.
    DeviceId,
    |text| split_uri(text).is_some_and(|(_, path)| !path.is_empty()),
    r"^mhs://[^\s/]+/\S+$",
    "a device id such as mhs://demo/b1/psu"
);
text_id!(
    /// One state document of a device.
    ResourceId,
    |text| is_word(text, 64, b"_.-"),
    "^[a-z0-9][a-z0-9_.-]{0,63}$",
    "a resource id (up to 64 lower-case letters, digits, `_`, `.` and `-`)"
);
text_id!(
    /// A capability class, from the catalogue (`cap.…`) or an extension (`x-cap.…`).
    CapabilityId,
    is_capability,
    CapabilityId::PATTERN,
    "a capability id such as cap.actuation.pump.v1"
);
text_id!(
    SessionId,
    |text| is_prefixed(text, "mhs_s_"),
    "^mhs_s_[A-Za-z0-9]{1,96}$",
    "a session id (mhs_s_…)"
);
text_id!(
    SubscriptionId,
    |text| is_prefixed(text, "sub_"),
    "^sub_[A-Za-z0-9]{1,96}$",
    "a subscription id (sub_…)"
);
text_id!(
    /// A command that may outlast its answer.
    OperationId,
    |text| is_prefixed(text, "op_"),
    "^op_[A-Za-z0-9]{1,96}$",
    "an operation id (op_…)"
);

/// An id that the facility makes up: a prefix and a ULID.
macro_rules! prefixed_id {
    ($(#[$doc:meta])* $name:ident, $prefix:literal, $expected:literal) => {
        text_id!(
            $(#[$doc])*
            $name,
            |text| is_prefixed(text, $prefix),
            concat!("^", $prefix, "[A-Za-z0-9]{1,96}$"),
            $expected
        );

        impl $name {
            pub fn generate() -> Self {
                Self::from_ulid(Ulid::generate())
            }
        }

        impl Generated for $name {
            fn from_ulid(ulid: Ulid) -> Self {
                Self(format!("{}{ulid}", $prefix).into())
            }
        }
    };
}

prefixed_id!(
    /// Names a token. It is not the secret.
    TokenId,
    "tok_",
    "a token's id (tok_…)"
);
prefixed_id!(ApprovalId, "apr_", "an approval's id (apr_…)");
prefixed_id!(PermitId, "permit_", "a permit's id (permit_…)");
prefixed_id!(LeaseId, "lease_", "a lease's id (lease_…)");

ulid_id!(
    /// The caller's idempotency key.
    CommandId
);
ulid_id!(ReceiptId);
ulid_id!(
    /// Changes whenever a device's description does.
    InstanceId
);
ulid_id!(
    /// Tells a stop that is offered again from a new one.
    StopId
);

impl Name {
    /// No bench may take this name: `mhs://<facility>/control` is the cluster's own device.
    pub const CONTROL: &str = "control";
}

impl EndpointId {
    pub fn of(facility: &Name) -> Self {
        Self(format!("mhs://{facility}").into())
    }

    pub fn device(&self, bench: &Name, device: &Name) -> DeviceId {
        DeviceId(format!("{self}/{bench}/{device}").into())
    }

    /// The device that a bench's receipts for its files of history are of.
    pub fn history_device(&self, bench: &Name) -> DeviceId {
        DeviceId(format!("{self}/{bench}/{}", crate::history::HistoryFile::DEVICE).into())
    }

    /// The device that the cluster's own acts are receipts of.
    pub fn control_device(&self) -> DeviceId {
        DeviceId(format!("{self}/{}", Name::CONTROL).into())
    }
}

impl DeviceId {
    /// `bench/device`: the id without its endpoint.
    pub fn path(&self) -> &str {
        split_uri(&self.0).map_or("", |(_, path)| path)
    }

    /// The bench that owns the device, if the id has a facility's shape.
    pub fn bench(&self) -> Option<Name> {
        self.path().split_once('/')?.0.parse().ok()
    }
}

impl CapabilityId {
    /// `actuation.pump` of `cap.actuation.pump.v1`.
    pub fn class_name(&self) -> &str {
        let (_, versioned) = self.as_str().split_once('.').unwrap_or_default();
        versioned.rsplit_once('.').unwrap_or_default().0
    }

    /// The last word of its class, such as `pump`.
    pub fn short_name(&self) -> &str {
        self.class_name().rsplit('.').next().unwrap_or_default()
    }

    /// Whether a person may mean it by this name.
    pub fn is_called(&self, name: &str) -> bool {
        [self.as_str(), self.class_name(), self.short_name()].contains(&name)
    }

    /// Its shape, for JSON Schemas.
    pub const PATTERN: &str = r"^(cap|x-cap)\.[a-z0-9_.-]+\.v[0-9]+$";

    pub const CONFIGURE: &str = "cap.device.configure.v1";
    pub const MOTION_ESTOP: &str = "cap.motion.estop.v1";
    pub const MOTION_STOP: &str = "cap.motion.stop.v1";
    pub const ESTOP: &str = "cap.internal.safety_estop.v1";
    pub const RESET: &str = "cap.internal.safety_reset.v1";
    pub const CALIBRATE: &str = "cap.device.calibrate.v1";
    pub const PERMIT: &str = "cap.internal.safety_permit.v1";
    pub const RESTORE: &str = "cap.internal.restore.v1";
    /// A bench's record of a device's manifest and first state, written when the manifest changes.
    pub const DESCRIBED: &str = "x-cap.labfabric.described.v1";
    /// A device was taken out of its bench's configuration.
    pub const REMOVED: &str = "x-cap.labfabric.removed.v1";
    /// An operator has had a bench go on after damage to its journal.
    pub const RECOVERED: &str = "x-cap.labfabric.recovered.v1";
    /// A bench's record of taking a device to its safe state unasked.
    pub const SAFE_STATE: &str = "x-cap.labfabric.safe_state.v1";
    /// The record of a principal that passed a soft threshold.
    pub const ALERT: &str = "x-cap.labfabric.alert.v1";
    /// An event of an extension profile.
    pub const EVENT: &str = "x-cap.labfabric.event.v1";
    /// A read that was kept.
    pub const READ: &str = "x-cap.labfabric.read.v1";
    pub const LEASE_RENEWED: &str = "x-cap.labfabric.lease_renewed.v1";
    /// What an operator approves by taking responsibility for a session on R3 equipment.
    pub const SUPERVISE: &str = "x-cap.labfabric.supervise.v1";

    /// Whether `pattern`, in which `*` stands for any text, names this class.
    pub fn matches(&self, pattern: &str) -> bool {
        crate::glob::glob(pattern, &self.0)
    }
}

impl SessionId {
    pub fn generate() -> Self {
        let secret = hex::encode(random_bytes::<10>());
        Self(format!("mhs_s_{}{secret}", Ulid::generate()).into())
    }

    /// Stands in a receipt for an act that needs no session.
    pub fn transient() -> Self {
        Self::from_ulid(Ulid::generate())
    }
}

/// As [`SessionId::transient`].
impl Generated for SessionId {
    fn from_ulid(ulid: Ulid) -> Self {
        Self(format!("mhs_s_{ulid}").into())
    }
}

impl SubscriptionId {
    pub fn generate() -> Self {
        Self(format!("sub_{}", hex::encode(random_bytes::<16>())).into())
    }
}

impl OperationId {
    /// The ULID's last 24 bits come from the bench's name, so that any member
    /// can route `mhs.operations.get` without a table of operations.
    const BENCH_MASK: u128 = 0xff_ffff;

    pub fn generate(bench: &Name) -> Self {
        Self::at_bench(bench, Ulid::generate())
    }

    pub fn next(ids: &mut IdSource, bench: &Name, at: Timestamp) -> Self {
        Self::at_bench(bench, ids.ulid(at))
    }

    fn at_bench(bench: &Name, ulid: Ulid) -> Self {
        let bits = ulid.0 & !Self::BENCH_MASK | Self::tag(bench);
        Self(format!("op_{}", Ulid(bits)).into())
    }

    /// A plan's own operation.
    pub fn of_plan(plan: CommandId) -> Self {
        Self(format!("op_{plan}").into())
    }

    /// The plan whose operation it would be.
    pub fn plan(&self) -> Option<CommandId> {
        self.0.strip_prefix("op_")?.parse().ok()
    }

    /// False if `bench` cannot have minted this id. Two benches may share a tag.
    pub fn may_belong_to(&self, bench: &Name) -> bool {
        let ulid = self.0.strip_prefix("op_").and_then(parse_ulid);
        ulid.is_some_and(|ulid| ulid.0 & Self::BENCH_MASK == Self::tag(bench))
    }

    fn tag(bench: &Name) -> u128 {
        let [a, b, c, ..] = Digest::of_bytes(bench.as_str().as_bytes()).0;
        u32::from_be_bytes([0, a, b, c]).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_id_has_one_spelling() {
        assert!("01J8ZQ3V6Y7M2N4P6R8S0T2V4Y".parse::<CommandId>().is_ok());
        for other in [
            "01j8zq3v6y7m2n4p6r8s0t2v4y",
            "81J8ZQ3V6Y7M2N4P6R8S0T2V4Y",
            "",
        ] {
            assert!(other.parse::<CommandId>().is_err(), "{other}");
        }
    }

    #[test]
    fn a_device_id_names_its_bench() {
        let endpoint = EndpointId::of(&Name::literal("demo"));
        let id = endpoint.device(&Name::literal("b1"), &Name::literal("psu"));
        assert_eq!(
            (id.path(), id.bench()),
            ("b1/psu", Some(Name::literal("b1")))
        );
        assert_eq!(endpoint.control_device().bench(), None);
    }

    #[test]
    fn an_operation_id_leads_to_its_bench() {
        let id = OperationId::generate(&Name::literal("b1"));
        assert!(id.may_belong_to(&Name::literal("b1")));
        assert!(!id.may_belong_to(&Name::literal("b2")));
    }
}
