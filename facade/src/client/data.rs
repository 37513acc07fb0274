//! Paging through `x-fabric.data.get`.

use fabric_schemas::data::Column;
use fabric_schemas::{Code, MhsError};
use serde_json::Value;

use super::Client;
use crate::methods::GetData;

/// Pages in a row that bring nothing. Each stands for a second or more of a member's work.
const MAX_EMPTY_PAGES: usize = 3600;

/// A table whose rows are still to be read.
pub struct DataPages<'a> {
    pub columns: Vec<Column>,
    pub total_rows: u64,
    /// What the pages so far have said.
    pub gaps: Vec<String>,
    pub notes: Vec<String>,
    client: &'a Client,
    query: GetData,
    /// Those of the page that came last.
    rows: Vec<Vec<Value>>,
}

impl Client {
    /// Returns once the table's columns are known.
    pub async fn data(&self, query: GetData) -> Result<DataPages<'_>, MhsError> {
        let mut pages = DataPages {
            columns: Vec::new(),
            total_rows: 0,
            gaps: Vec::new(),
            notes: Vec::new(),
            client: self,
            query,
            rows: Vec::new(),
        };
        pages.fetch().await?;
        Ok(pages)
    }
}

impl DataPages<'_> {
    /// The rows of the next page, each with a cell for every column. None after the last.
    pub async fn next_rows(&mut self) -> Result<Option<Vec<Vec<Value>>>, MhsError> {
        if self.rows.is_empty() && self.query.cursor.is_some() {
            self.fetch().await?;
        }
        Ok(Some(std::mem::take(&mut self.rows)).filter(|rows| !rows.is_empty()))
    }

    async fn fetch(&mut self) -> Result<(), MhsError> {
        for _ in 0..MAX_EMPTY_PAGES {
            let page = self.client.send(self.query.clone()).await?;
            add_news(&mut self.gaps, page.gaps);
            add_news(&mut self.notes, page.notes);
            self.query.cursor = page.cursor;
            if page.rows.is_empty() && self.query.cursor.is_some() {
                continue;
            }
            let is_same_table = self.columns.is_empty() || self.columns == page.columns;
            if !is_same_table || page.rows.iter().any(|it| it.len() != page.columns.len()) {
                let message = "a page of a table does not fit the table's columns";
                return Err(MhsError::new(Code::TransportProtocol, message));
            }
            self.columns = page.columns;
            self.total_rows = page.total_rows.unwrap_or_default();
            self.rows = page.rows;
            return Ok(());
        }
        let message = "the pages of a table say that more follows, but bring no row";
        Err(MhsError::new(Code::TransportProtocol, message))
    }
}

fn add_news(known: &mut Vec<String>, said: Vec<String>) {
    for remark in said {
        if !known.contains(&remark) {
            known.push(remark);
        }
    }
}
