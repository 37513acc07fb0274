//! Paging through `x-fabric.evidence.search`.

use fabric_schemas::{Code, MhsError, json};

use super::{BULK_PATIENCE, Client, parse};
use crate::search::{Found, Query, SEARCH_METHOD};

impl Client {
    /// One page. For the next, pass its `cursor`, which is always lower than the last.
    pub async fn search(&self, query: &Query) -> Result<Found, MhsError> {
        let params = json::to_value(query);
        let found: Found = parse(&self.call_raw(SEARCH_METHOD, params, BULK_PATIENCE).await?)?;
        if query.cursor.is_some() && found.cursor >= query.cursor {
            let message = "a page of a search says that more follows, but gets no further";
            return Err(MhsError::new(Code::TransportProtocol, message));
        }
        Ok(found)
    }
}
