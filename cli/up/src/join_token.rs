//! Asks the cluster for a token with which one bench or member joins.

use fabric_facade::client::Client;
use fabric_proto::Role;
use fabric_schemas::{MhsError, Name, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::json;

pub const DEFAULT_TTL_S: u64 = 3600;

#[derive(Serialize, Deserialize)]
pub struct Issued {
    pub token: String,
    pub expires_at: Timestamp,
}

pub async fn issue(
    operator: &Client,
    role: Role,
    name: &Name,
    ttl_s: u64,
) -> Result<Issued, MhsError> {
    let params = json!({"role": role, "name": name, "ttl_s": ttl_s});
    operator
        .call_as("x-fabric.join_tokens.create", params)
        .await
}
