//! Asks the cluster for a token with which one bench or member joins.

use fabric_facade::client::Client;
use fabric_facade::methods::{CreateJoinToken, CreatedJoinToken};
use fabric_proto::Role;
use fabric_schemas::{MhsError, Name};

pub const DEFAULT_TTL_S: u64 = 3600;

pub async fn issue(
    operator: &Client,
    role: Role,
    name: &Name,
    ttl_s: u64,
) -> Result<CreatedJoinToken, MhsError> {
    let create = CreateJoinToken {
        role,
        name: name.clone(),
        ttl_s: Some(ttl_s),
    };
    operator.send(create).await
}
