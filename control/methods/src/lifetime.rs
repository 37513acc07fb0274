//! The `ttl_s` of a token, a lease or an override.

use std::time::Duration;

use fabric_facade::invalid_param;
use fabric_schemas::MhsError;

pub fn lifetime(ttl_s: u64, most_s: u64) -> Result<Duration, MhsError> {
    match ttl_s {
        1.. if ttl_s <= most_s => Ok(Duration::from_secs(ttl_s)),
        _ => Err(invalid_param(
            "ttl_s",
            &format!("it is {ttl_s}, not 1 to {most_s}"),
        )),
    }
}
