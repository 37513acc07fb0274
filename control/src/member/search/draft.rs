//! A table in the making: it surveys the record, and then fills pages from it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use fabric_facade::methods::{DataPage, GetData, SearchEvidence};
use fabric_schemas::display::count;
use fabric_schemas::receipt::Receipt;
use fabric_schemas::{Code, CommandId, DeviceId, Labels, MhsError};
use fabric_table::{Layout, Selection, Survey, TableError};

use super::{Reader, WORK_FOR_A_PAGE};
use crate::search::{self, Search};
use crate::store::{Record, StoreError};

const PLAN_STARTED: &str = "x-cap.labfabric.plan_started.v1";

pub struct Draft {
    query: SearchEvidence,
    plan_id: Option<CommandId>,
    /// Absent once there is a layout.
    survey: Option<Survey>,
    layout: Option<Layout>,
    /// The highest `seq` that is left to survey.
    next_seq: Option<u64>,
    /// Whoever may read these may go on with it.
    devices: BTreeSet<DeviceId>,
    receipts: usize,
    unreadable: u64,
    /// The record holds the plan's first receipt, and so all the others.
    has_beginning: bool,
    /// How the plan ended, unless it completed.
    ending: Option<String>,
    first_seq: u64,
    /// Why some of the run may be in the archive.
    archived: Option<&'static str>,
}

pub struct Sheet {
    /// Without its cursor.
    pub page: DataPage,
    pub next_row: usize,
}

impl Draft {
    pub fn new(query: &GetData, selection: Selection, labels: Labels, top: u64) -> Self {
        Self {
            query: SearchEvidence {
                labels,
                since: query.since,
                until: query.until,
                ..SearchEvidence::default()
            },
            plan_id: query.plan_id,
            survey: Some(Survey::new(selection)),
            layout: None,
            next_seq: Some(top),
            devices: BTreeSet::new(),
            receipts: 0,
            unreadable: 0,
            has_beginning: false,
            ending: None,
            first_seq: 1,
            archived: None,
        }
    }

    pub fn devices(&self) -> impl Iterator<Item = &DeviceId> {
        self.devices.iter()
    }

    pub fn receipts(&self) -> usize {
        self.receipts
    }

    pub fn is_laid_out(&self) -> bool {
        self.layout.is_some()
    }

    /// Whether the whole record has been searched for a plan, and has no sign of it.
    pub fn lacks_plan(&self) -> bool {
        let is_narrowed = self.query.since.is_some() || self.query.until.is_some();
        self.receipts == 0 && !self.has_beginning && !is_narrowed && self.first_seq <= 1
    }

    /// One call's work. None while the survey goes on.
    pub fn advance(
        &mut self,
        record: &Record,
        search: &Search,
        reader: &Reader,
        row: usize,
        limit: usize,
    ) -> Result<Result<Option<Sheet>, MhsError>, StoreError> {
        if let Err(refusal) = self.survey(record, search, reader)? {
            return Ok(Err(refusal));
        }
        let Some(layout) = &self.layout else {
            return Ok(Ok(None));
        };
        let rows = layout.page(row, limit);
        let mut receipts = BTreeMap::new();
        search::fetch(record, &layout.receipts_of(rows.clone()), |seq, body| {
            receipts.extend(serde_json::from_str::<Receipt>(body).map(|it| (seq, it)));
        })?;
        let sheet = layout.fill(rows.clone(), &receipts).map(|filled| Sheet {
            next_row: rows.end,
            page: DataPage {
                columns: layout.columns().to_vec(),
                rows: filled,
                csv: None,
                total_rows: Some(layout.total_rows() as u64),
                cursor: None,
                gaps: self.gaps(layout),
                notes: self.notes(layout, reader),
            },
        });
        Ok(sheet.map(Some).map_err(refusal))
    }

    fn survey(
        &mut self,
        record: &Record,
        search: &Search,
        reader: &Reader,
    ) -> Result<Result<(), MhsError>, StoreError> {
        let (began, query) = (Instant::now(), self.query.clone());
        while let Some(top) = self.next_seq {
            let mut taken = Ok(());
            let walked = search.walk(record, &query, &|_| true, top, &mut |seq, body| {
                if taken.is_ok() {
                    taken = self.take(seq, body, reader);
                }
            })?;
            if let Err(error) = taken {
                return Ok(Err(refusal(error)));
            }
            self.next_seq = walked.cursor;
            self.first_seq = walked.first_seq.unwrap_or(top + 1);
            if self.next_seq.is_some() && began.elapsed() > WORK_FOR_A_PAGE {
                return Ok(Ok(()));
            }
        }
        let Some(survey) = self.survey.take() else {
            return Ok(Ok(()));
        };
        if self.first_seq > 1 && !self.has_beginning {
            self.archived = self.find_archived(record, reader)?;
        }
        Ok((survey.finish().map(|it| self.layout = Some(it))).map_err(refusal))
    }

    fn find_archived(
        &self,
        record: &Record,
        reader: &Reader,
    ) -> Result<Option<&'static str>, StoreError> {
        if !record.knows_archived_labels()? {
            return Ok(Some(
                "This member has yet to read the archive, which may hold some of the run",
            ));
        }
        let (since, until) = (self.query.since, self.query.until);
        for (key, value) in self.query.labels.iter() {
            let is_archived = record.archived_under(key, value)?.iter().any(|it| {
                reader.sees(&it.device)
                    && since.is_none_or(|since| it.last >= since)
                    && until.is_none_or(|until| it.first < until)
            });
            if !is_archived {
                return Ok(None);
            }
        }
        Ok(Some(
            "The run's first receipts have left the record for its archive",
        ))
    }

    /// The cluster's receipt of a plan's step is for whoever may read that step's device.
    fn take(&mut self, seq: u64, body: &str, reader: &Reader) -> Result<(), TableError> {
        let Ok(receipt) = serde_json::from_str::<Receipt>(body) else {
            self.unreadable += 1;
            return Ok(());
        };
        self.has_beginning |= self.plan_id.is_some() && receipt.capability_id == PLAN_STARTED;
        let device = fabric_table::subject(&receipt);
        if let Some(plan) = self.plan_id.filter(|_| self.ending.is_none()) {
            self.ending = fabric_table::ending(plan, &receipt, reader.sees(&device));
        }
        let Some(survey) = &mut self.survey else {
            return Ok(());
        };
        if reader.sees(&device) {
            survey.add(seq, body.len(), &receipt)?;
            self.devices.insert(device);
        } else {
            survey.add_hidden(seq, body.len(), &receipt)?;
        }
        self.receipts = survey.receipts();
        Ok(())
    }

    fn gaps(&self, layout: &Layout) -> Vec<String> {
        let mut gaps = Vec::from_iter(self.archived.map(str::to_owned));
        if self.unreadable > 0 {
            gaps.push(format!(
                "{} could not be read",
                count(self.unreadable, "receipt")
            ));
        }
        if layout.unkept_reads > 0 {
            let readings = count(layout.unkept_reads, "reading");
            gaps.push(format!("A bench could not record {readings} of the run"));
        }
        gaps
    }

    fn notes(&self, layout: &Layout, reader: &Reader) -> Vec<String> {
        let mut notes = Vec::from_iter(self.ending.clone());
        if !reader.reads_all {
            notes.push("This token may read only some of the devices".to_owned());
        }
        if self.first_seq > 1 && !self.has_beginning {
            let first = self.first_seq;
            notes.push(format!(
                "Receipts before {first} have left the record for its archive"
            ));
        }
        if layout.has_unnumbered {
            let note = "Some receipts are from a version that recorded neither units nor order, \
                        and are sorted by the times in their command ids";
            notes.push(note.to_owned());
        }
        notes
    }
}

fn refusal(error: TableError) -> MhsError {
    match error {
        TableError::Missing(_) => {
            MhsError::new(Code::EvidenceTruncated, error.to_string()).remedy("Ask for it anew.")
        }
        TableError::TooLong | TableError::TooWide => {
            MhsError::new(Code::InvalidParams, error.to_string())
                .reason("table_too_large")
                .remedy("Ask for a part of it, with more labels or with `since` and `until`.")
        }
    }
}
