//! Numbers, text, ids, digests and times on the wire.

use std::collections::BTreeMap;

use bytes::Bytes;
use ed25519_dalek::VerifyingKey;
use fabric_schemas::extension::{Uri, Version};
use fabric_schemas::reason::Reason;
use fabric_schemas::{
    ApprovalId, CapabilityId, CommandId, DeviceId, Digest, EndpointId, InstanceId, Labels, LeaseId,
    Name, OperationId, PermitId, ReceiptId, ResourceId, SessionId, StopId, SubscriptionId,
    Timestamp, TokenId, json,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Wire, WireError};
use crate::pb;

/// Implements [`Wire`] from two expressions. The second gives a `Result`.
macro_rules! scalars {
    ($($rust:ty),+ => $wire:ty, |$value:ident| $write:expr, |$field:ident| $read:expr) => {$(
        impl Wire<$wire> for $rust {
            fn to_wire(&self) -> $wire {
                let $value = self;
                $write
            }

            fn from_wire($field: $wire) -> Result<Self, WireError> {
                $read
            }
        }
    )+};
}

scalars!(bool => bool, |flag| *flag, |flag| Ok(flag));
scalars!(u32 => u32, |number| *number, |number| Ok(number));
scalars!(u64 => u64, |number| *number, |number| Ok(number));
scalars!(f64 => f64, |number| *number, |number| Ok(number));
scalars!(u8, u16 => u32, |number| u32::from(*number), |number| checked(number));
scalars!(usize => u64, |number| *number as u64, |number| checked(number));
scalars!(Timestamp => u64, |time| time.as_ms(), |ms| Ok(Self::from_ms(ms)));

scalars!(Bytes => Bytes, |bytes| bytes.clone(), |bytes| Ok(bytes));
scalars!(Vec<u8> => Bytes, |bytes| bytes.clone().into(), |bytes| Ok(bytes.into()));
scalars!(Digest => Bytes, |digest| digest.0.to_vec().into(), |bytes| checked(&bytes[..]).map(Self));
scalars!(VerifyingKey => Bytes, |key| key.as_bytes().to_vec().into(), |bytes| checked(&bytes[..]));

scalars!(String => String, |text| text.clone(), |text| Ok(text));
scalars!(Reason, Uri => String, |text| text.to_string(), |text| checked(text));
scalars!(
    ApprovalId, CapabilityId, CommandId, DeviceId, EndpointId, InstanceId, LeaseId, Name,
    OperationId, PermitId, ReceiptId, ResourceId, SessionId, StopId, SubscriptionId, TokenId,
    Version => String,
    |id| id.to_string(),
    |text| text.parse().map_err(WireError::invalid)
);
scalars!(
    Labels => BTreeMap<String, String>,
    |labels| labels.iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect(),
    |map| checked(map)
);
scalars!(() => pb::Nothing, |_unit| pb::Nothing {}, |_nothing| Ok(()));

fn checked<F, T: TryFrom<F, Error: std::fmt::Display>>(field: F) -> Result<T, WireError> {
    T::try_from(field).map_err(WireError::invalid)
}

impl pb::Json {
    pub fn of(document: &impl Serialize) -> Self {
        let text = String::from(Box::<str>::from(json::to_raw(document))).into();
        Self { text }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, WireError> {
        serde_json::from_slice(&self.text).map_err(WireError::invalid)
    }
}
