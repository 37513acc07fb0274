//! What members say to each other. Each request names the type that answers it.

use std::time::Duration;

use bytes::Bytes;
use fabric_control_core::coordinator::HeldStop;
use fabric_control_core::state::{NodeId, Run};
use fabric_link::{PeerError, Peers};
use fabric_schemas::chain::Head;
use fabric_schemas::receipt::DeviceStop;
use fabric_schemas::stop::StopOrder;
use fabric_schemas::{Code, MhsError, Name};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::raft::{RaftCall, Stamped};
use crate::store::{FORMAT, Shelved, check_format};

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// `to` keeps a member that took over a name from answering for its former holder.
    Raft { to: NodeId, call: RaftCall },
    /// Where the sender's record starts, and committed runs, ahead of a snapshot.
    /// Answer: the `seq` at which the record now ends.
    Backfill(Head, Vec<Run>),
    /// To the leader. Answer: `Committed`.
    Propose(Stamped),
    /// To the leader. Answer: `Confirmed`.
    Confirm,
    /// Answer: nothing, once the entry with this index is applied.
    AwaitApplied(u64),
    /// A facility stop that is not known to be committed. Answer: nothing.
    Offer(#[serde(with = "as_json")] Box<HeldStop>),
    /// A facility stop for a bench that the sender cannot reach. Answer: `Relayed`.
    StopBench(Name, #[serde(with = "as_json")] StopOrder),
    /// Answer: the set of benches that are linked there.
    Benches,
    /// Answer: `Holdings`.
    Holdings,
    /// Answer: the file's size and its next bytes from this offset, or None.
    Read(Shelved, u64),
}

/// A bench's answer to a stop, as another member passes it back.
#[derive(Serialize, Deserialize)]
pub struct Relayed(#[serde(with = "as_json")] pub Vec<DeviceStop>);

pub async fn ask<T: DeserializeOwned>(
    peers: &Peers,
    to: &Name,
    request: &Request,
    within: Duration,
) -> Result<T, MhsError> {
    let message = encode(&(FORMAT, request))?;
    let answer = match request {
        Request::Offer(_) | Request::StopBench(..) => peers.urgent(to, message, within).await,
        _ => peers.call(to, message, within).await,
    };
    match answer {
        Ok(answer) => postcard::from_bytes(&answer).map_err(unreadable),
        Err(PeerError::Refused(refusal)) => Err(refusal),
        Err(error) => Err(MhsError::new(Code::Unavailable, format!("{to}: {error}"))),
    }
}

pub fn encode(message: &impl Serialize) -> Result<Bytes, MhsError> {
    Ok(postcard::to_stdvec(message).map_err(unreadable)?.into())
}

pub fn decode(message: &[u8]) -> Result<Request, MhsError> {
    let (format, request) = postcard::take_from_bytes(message).map_err(unreadable)?;
    check_format("a member's message", format).map_err(unreadable)?;
    postcard::from_bytes(request).map_err(unreadable)
}

fn unreadable(error: impl ToString) -> MhsError {
    let message = format!(
        "members cannot understand each other: {}",
        error.to_string()
    );
    MhsError::new(Code::TransportProtocol, message).remedy("Upgrade the older of the two.")
}

/// For the contract's types, whose optional and open members only JSON can carry.
pub mod as_json {
    use serde::de::{DeserializeOwned, Error};
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(value: &impl Serialize, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(fabric_schemas::json::to_raw(value).get())
    }

    pub fn deserialize<'de, T: DeserializeOwned, D: Deserializer<'de>>(
        from: D,
    ) -> Result<T, D::Error> {
        serde_json::from_str(&String::deserialize(from)?).map_err(D::Error::custom)
    }
}
