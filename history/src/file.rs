//! A closed file: plain Parquet, with a row for each sample, sorted by device and field.
//!
//! Its footer lists each row group's first field and digest, and its receipt has the footer's digest.
//! So a query reads only the groups of its field, and has checked every byte that it parses.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use bytes::{Buf, Bytes};
use fabric_schemas::history::{HistoryFile, Selection};
use fabric_schemas::manifest::Quality;
use fabric_schemas::{Digest, Timestamp};
use parquet::basic::{Compression, Encoding, GzipLevel};
use parquet::column::reader::ColumnReaderImpl;
use parquet::data_type::{ByteArray, ByteArrayType, DataType, DoubleType, Int64Type};
use parquet::errors::ParquetError;
use parquet::file::metadata::{KeyValue, ParquetMetaData, ParquetMetaDataReader, RowGroupMetaData};
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};
use parquet::schema::parser::parse_message_type;
use serde::{Deserialize, Serialize};

use crate::table::{Cell, Entry, Series, Table};

/// A flag has both a `value` of 0 or 1 and a `text`. `previous_time` is null wherever the row above
/// tells it, which is nearly everywhere.
const SCHEMA: &str = "message history {
    required int64 time (TIMESTAMP(MILLIS,true));
    required binary device (STRING);
    required binary resource (STRING);
    required binary field (STRING);
    optional double value;
    optional binary text (STRING);
    optional binary unit (STRING);
    required binary quality (STRING);
    optional int64 previous_time (TIMESTAMP(MILLIS,true));
}";

/// In the order of [`SCHEMA`].
#[derive(Clone, Copy)]
enum Column {
    Time,
    Device,
    Resource,
    Field,
    Value,
    Text,
    Unit,
    Quality,
    PreviousTime,
}

const GROUP_ROWS: usize = 8192;
const INDEX_KEY: &str = "labfabric.history.v1";
/// The length of the metadata, and Parquet's magic.
const TAIL_BYTES: u64 = 8;
const QUALITIES: [(Quality, &str); 3] = [
    (Quality::Good, "GOOD"),
    (Quality::Uncertain, "UNCERTAIN"),
    (Quality::Bad, "BAD"),
];

#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("it does not match its digest")]
    Mismatch,
    #[error("it is not a file of history that this build can read")]
    Foreign,
    #[error(transparent)]
    Parquet(#[from] ParquetError),
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Serialize, Deserialize)]
struct Index {
    first: Timestamp,
    last: Timestamp,
    groups: Vec<Group>,
}

#[derive(Serialize, Deserialize)]
struct Group {
    /// Those of its first row.
    device: String,
    field: String,
    bytes: Range<u64>,
    digest: Digest,
}

impl Group {
    fn key(&self) -> (&str, &str) {
        (&self.device, &self.field)
    }
}

pub fn encode(table: &Table) -> Result<Bytes, FileError> {
    let properties = WriterProperties::builder()
        .set_compression(Compression::GZIP(GzipLevel::default()))
        // Noisy readings seldom repeat, and gzip finds those that do.
        .set_column_dictionary_enabled("value".into(), false)
        .set_column_dictionary_enabled("time".into(), false)
        .set_column_encoding("time".into(), Encoding::DELTA_BINARY_PACKED)
        .set_column_dictionary_enabled("previous_time".into(), false)
        .set_column_compression("previous_time".into(), Compression::UNCOMPRESSED)
        .set_column_encoding("previous_time".into(), Encoding::DELTA_BINARY_PACKED)
        .set_statistics_enabled(EnabledStatistics::Chunk)
        .set_offset_index_disabled(true);
    let schema = Arc::new(parse_message_type(SCHEMA)?);
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, Arc::new(properties.build()))?;
    let mut rows = (table.iter()).flat_map(|(series, all)| all.iter().map(move |it| (series, it)));
    let mut groups = Vec::new();
    loop {
        let rows = Vec::from_iter(rows.by_ref().take(GROUP_ROWS));
        let Some((series, _)) = rows.first() else {
            break;
        };
        let start = writer.bytes_written();
        write_group(writer.next_row_group()?, &rows)?;
        writer.flush()?;
        groups.push(Group {
            device: series.device.clone(),
            field: series.field.clone(),
            bytes: start as u64..writer.bytes_written() as u64,
            digest: Digest::of_bytes(&writer.inner()[start..]),
        });
    }
    let (first, last) = table.span().unwrap_or_default();
    let index = serde_json::to_string(&Index {
        first,
        last,
        groups,
    })
    .map_err(io::Error::other)?;
    writer.append_key_value_metadata(KeyValue::new(INDEX_KEY.to_owned(), index));
    Ok(writer.into_inner()?.into())
}

type GroupWriter<'a> = SerializedRowGroupWriter<'a, Vec<u8>>;

fn write_group(mut group: GroupWriter, rows: &[(&Series, &Entry)]) -> Result<(), FileError> {
    let (series, entries) = (rows.iter().map(|it| it.0), rows.iter().map(|it| it.1));
    let times = entries.clone().map(|it| Some(it.at.as_ms().cast_signed()));
    write_column::<Int64Type>(&mut group, times)?;
    write_texts(
        &mut group,
        series.clone().map(|it| Some(it.device.as_str())),
    )?;
    write_texts(
        &mut group,
        series.clone().map(|it| Some(it.resource.as_str())),
    )?;
    write_texts(&mut group, series.clone().map(|it| Some(it.field.as_str())))?;
    write_column::<DoubleType>(&mut group, entries.clone().map(|it| it.cell.number()))?;
    write_texts(&mut group, entries.clone().map(|it| text_of(&it.cell)))?;
    write_texts(&mut group, series.map(|it| it.unit.as_deref()))?;
    write_texts(&mut group, entries.map(|it| name_of(it.quality)))?;
    let previous_time = |(place, (series, entry)): (usize, &(&Series, &Entry))| {
        let above = rows[..place]
            .last()
            .filter(|it| std::ptr::eq(it.0, *series));
        let is_implied = entry.since == implied_since(above.map(|it| it.1), entry.at);
        (!is_implied).then_some(entry.since.as_ms().cast_signed())
    };
    write_column::<Int64Type>(&mut group, rows.iter().enumerate().map(previous_time))?;
    group.close()?;
    Ok(())
}

/// The `since` of a sample at this time, if `above` is the one before it.
fn implied_since(above: Option<&Entry>, at: Timestamp) -> Timestamp {
    let with_value = above.filter(|it| it.cell != Cell::Null);
    with_value.map_or(at, |it| it.at)
}

fn text_of(cell: &Cell) -> Option<&str> {
    match cell {
        Cell::Text(text) => Some(text.as_str()),
        Cell::Flag(true) => Some("true"),
        Cell::Flag(false) => Some("false"),
        Cell::Null | Cell::Number(_) => None,
    }
}

fn name_of(quality: Quality) -> Option<&'static str> {
    QUALITIES.iter().find(|it| it.0 == quality).map(|it| it.1)
}

/// Neighbours are mostly equal, and then share their bytes.
fn write_texts<'a>(
    group: &mut GroupWriter,
    texts: impl Iterator<Item = Option<&'a str>>,
) -> Result<(), FileError> {
    let mut latest = ByteArray::from("");
    let shared = |text: Option<&str>| {
        if latest.data() != text?.as_bytes() {
            latest = text?.into();
        }
        Some(latest.clone())
    };
    write_column::<ByteArrayType>(group, texts.map(shared))
}

fn write_column<T: DataType>(
    group: &mut GroupWriter,
    cells: impl Iterator<Item = Option<T::T>>,
) -> Result<(), FileError> {
    let (mut levels, mut values) = (Vec::new(), Vec::new());
    for cell in cells {
        levels.push(i16::from(cell.is_some()));
        values.extend(cell);
    }
    let mut column = group.next_column()?.ok_or(FileError::Foreign)?;
    let writer = column.typed::<T>();
    let is_optional = writer.get_descriptor().max_def_level() > 0;
    writer.write_batch(&values, is_optional.then_some(&levels[..]), None)?;
    Ok(column.close()?)
}

/// What a receipt says of the file. The caller vouches for these bytes.
pub fn describe(bytes: &Bytes) -> Result<HistoryFile, FileError> {
    let footer = read_footer(bytes)?;
    let (metadata, index) = parse_footer(&footer)?;
    Ok(HistoryFile {
        first: index.first,
        last: index.last,
        samples: metadata.file_metadata().num_rows().cast_unsigned(),
        size_bytes: Length::len(bytes),
        digest: Digest::of_bytes(bytes),
        footer_digest: Digest::of_bytes(&footer),
    })
}

/// The samples of the selected field, at least those of the selected time.
pub fn read(
    source: &impl ChunkReader,
    file: &HistoryFile,
    selection: &Selection,
) -> Result<Table, FileError> {
    let footer = read_footer(source)?;
    if Digest::of_bytes(&footer) != file.footer_digest {
        return Err(FileError::Mismatch);
    }
    let (metadata, index) = parse_footer(&footer)?;
    let key = (selection.device_id.as_str(), selection.field.as_str());
    // The field may begin in the last group that starts before it.
    let first = index
        .groups
        .partition_point(|it| it.key() < key)
        .saturating_sub(1);
    let groups = index.groups.iter().zip(metadata.row_groups()).skip(first);
    let mut table = Table::default();
    for (group, metadata) in groups.take_while(|(it, _)| it.key() <= key) {
        let Range { start, end } = group.bytes;
        let bytes = source.get_bytes(start, end.saturating_sub(start) as usize)?;
        if Digest::of_bytes(&bytes) != group.digest {
            return Err(FileError::Mismatch);
        }
        let bytes = Arc::new(Part { start, bytes });
        GroupReader { bytes, metadata }.read_field(key, &mut table)?;
    }
    Ok(table)
}

fn read_footer(source: &impl ChunkReader) -> Result<Bytes, FileError> {
    let end = source.len();
    let tail_start = end.checked_sub(TAIL_BYTES).ok_or(FileError::Mismatch)?;
    let length = u64::from(source.get_bytes(tail_start, 4)?.get_u32_le()) + TAIL_BYTES;
    let start = end.checked_sub(length).ok_or(FileError::Mismatch)?;
    Ok(source.get_bytes(start, length as usize)?)
}

fn parse_footer(footer: &[u8]) -> Result<(ParquetMetaData, Index), FileError> {
    let metadata =
        ParquetMetaDataReader::decode_metadata(&footer[..footer.len() - TAIL_BYTES as usize])?;
    let mut notes = metadata
        .file_metadata()
        .key_value_metadata()
        .into_iter()
        .flatten();
    let index = notes
        .find(|it| it.key == INDEX_KEY)
        .and_then(|it| it.value.as_deref());
    let index = index
        .and_then(|it| serde_json::from_str(it).ok())
        .ok_or(FileError::Foreign)?;
    Ok((metadata, index))
}

/// Some bytes of a file, at their place in it.
struct Part {
    start: u64,
    bytes: Bytes,
}

impl Length for Part {
    fn len(&self) -> u64 {
        self.start + Length::len(&self.bytes)
    }
}

impl ChunkReader for Part {
    type T = <Bytes as ChunkReader>::T;

    fn get_read(&self, start: u64) -> parquet::errors::Result<Self::T> {
        self.bytes.get_read(start.saturating_sub(self.start))
    }

    fn get_bytes(&self, start: u64, length: usize) -> parquet::errors::Result<Bytes> {
        self.bytes
            .get_bytes(start.saturating_sub(self.start), length)
    }
}

struct GroupReader<'a> {
    bytes: Arc<Part>,
    metadata: &'a RowGroupMetaData,
}

impl GroupReader<'_> {
    fn read_field(
        &self,
        (device, field): (&str, &str),
        table: &mut Table,
    ) -> Result<(), FileError> {
        let all = 0..self.metadata.num_rows() as usize;
        let rows = self.rows_with(Column::Device, device, all)?;
        let rows = self.rows_with(Column::Field, field, rows)?;
        let times = self.cells::<Int64Type>(Column::Time, &rows)?;
        let values = self.cells::<DoubleType>(Column::Value, &rows)?;
        let texts_of = |column| self.cells::<ByteArrayType>(column, &rows);
        let (texts, qualities) = (texts_of(Column::Text)?, texts_of(Column::Quality)?);
        let (resources, units) = (texts_of(Column::Resource)?, texts_of(Column::Unit)?);
        let previous_times = self.cells::<Int64Type>(Column::PreviousTime, &rows)?;
        let time = |ms: i64| Timestamp::from_ms(ms.cast_unsigned());
        let at = |row: usize| time(times[row].unwrap_or_default());
        let entry = |row: usize, above: Option<&Entry>| Entry {
            at: at(row),
            since: previous_times[row].map_or_else(|| implied_since(above, at(row)), time),
            cell: match (values[row], &texts[row]) {
                (Some(number), None) => Cell::Number(number),
                (Some(number), Some(_)) => Cell::Flag(number != 0.0),
                (None, Some(text)) => Cell::Text(string_of(text).into()),
                (None, None) => Cell::Null,
            },
            quality: (QUALITIES.iter().find(|it| is_text(&qualities[row], it.1)))
                .map_or(Quality::Bad, |it| it.0),
        };
        let mut start = 0;
        while start < rows.len() {
            let is_same =
                |row: &usize| resources[*row] == resources[start] && units[*row] == units[start];
            let end = start + (start..rows.len()).take_while(is_same).count();
            let series = Series {
                device: device.to_owned(),
                field: field.to_owned(),
                resource: resources[start].as_ref().map(string_of).unwrap_or_default(),
                unit: units[start].as_ref().map(string_of),
            };
            let mut entries = Vec::with_capacity(end - start);
            for row in start..end {
                entries.push(entry(row, entries.last()));
            }
            table.extend(series, entries);
            start = end;
        }
        Ok(())
    }

    /// Those of the sorted `rows` that have this text in a column.
    fn rows_with(
        &self,
        column: Column,
        text: &str,
        rows: Range<usize>,
    ) -> Result<Range<usize>, FileError> {
        let cells = self.cells::<ByteArrayType>(column, &rows)?;
        let sought = Some(text.as_bytes());
        let before = cells.partition_point(|it| it.as_ref().map(ByteArray::data) < sought);
        let through = cells.partition_point(|it| it.as_ref().map(ByteArray::data) <= sought);
        Ok(rows.start + before..rows.start + through.max(before))
    }

    /// One for each of these rows.
    fn cells<T: DataType>(
        &self,
        column: Column,
        rows: &Range<usize>,
    ) -> Result<Vec<Option<T::T>>, FileError> {
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        let column = self.metadata.columns().get(column as usize);
        let column = column.filter(|it| it.column_type() == T::get_physical_type());
        let column = column.ok_or(FileError::Foreign)?;
        let total = self.metadata.num_rows() as usize;
        let pages = SerializedPageReader::new(self.bytes.clone(), column, total, None)?;
        let mut reader = ColumnReaderImpl::<T>::new(column.column_descr_ptr(), Box::new(pages));
        let (mut levels, mut values) = (Vec::new(), Vec::new());
        reader.skip_records(rows.start)?;
        reader.read_records(rows.len(), Some(&mut levels), None, &mut values)?;
        // A required column has no levels.
        let is_null = |row: usize| levels.get(row) == Some(&0);
        let mut values = values.into_iter();
        let cell = |row| (!is_null(row)).then(|| values.next()).flatten();
        Ok((0..rows.len()).map(cell).collect())
    }
}

fn is_text(cell: &Option<ByteArray>, text: &str) -> bool {
    cell.as_ref().is_some_and(|it| it.data() == text.as_bytes())
}

fn string_of(bytes: &ByteArray) -> String {
    String::from_utf8_lossy(bytes.data()).into_owned()
}
