//! Paging through `x-fabric.evidence.search`.

use fabric_schemas::{Code, MhsError};

use super::Client;
use crate::methods::{SearchEvidence, SearchPage};

impl Client {
    /// One page. For the next, pass its `cursor`, which is always lower than the last.
    pub async fn search(&self, query: &SearchEvidence) -> Result<SearchPage, MhsError> {
        let found = self.send(query.clone()).await?;
        if query.cursor.is_some() && found.cursor >= query.cursor {
            let message = "a page of a search says that more follows, but gets no further";
            return Err(MhsError::new(Code::TransportProtocol, message));
        }
        Ok(found)
    }
}
