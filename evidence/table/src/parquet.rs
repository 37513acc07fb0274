//! A table as a Parquet file, with a row group for each page.

use std::io::{self, Write};
use std::sync::Arc;

use fabric_schemas::Timestamp;
use fabric_schemas::data::{Column, ColumnKind};
use parquet::basic::{Compression, GzipLevel, LogicalType, Repetition, TimeUnit, Type as Physical};
use parquet::data_type::{BoolType, ByteArray, ByteArrayType, DataType, DoubleType, Int64Type};
use parquet::errors::Result;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{SerializedColumnWriter, SerializedFileWriter};
use parquet::schema::types::{Type, TypePtr};
use serde_json::{Value, json};

/// pandas puts the JSON under this key into the `attrs` of the DataFrame that it reads.
const ATTRIBUTES: &str = "PANDAS_ATTRS";

pub struct Writer<W: Write + Send> {
    file: SerializedFileWriter<W>,
    columns: Vec<Column>,
}

impl<W: Write + Send> Writer<W> {
    pub fn new(file: W, columns: &[Column]) -> io::Result<Self> {
        let fields = columns.iter().map(field).collect::<Result<_>>()?;
        let schema = Type::group_type_builder("table").with_fields(fields);
        let properties =
            WriterProperties::builder().set_compression(Compression::GZIP(GzipLevel::default()));
        let (schema, properties) = (Arc::new(schema.build()?), Arc::new(properties.build()));
        Ok(Self {
            file: SerializedFileWriter::new(file, schema, properties)?,
            columns: columns.to_vec(),
        })
    }

    pub fn add(&mut self, rows: &[Vec<Value>]) -> io::Result<()> {
        if rows.is_empty() {
            return Ok(());
        }
        let mut group = self.file.next_row_group()?;
        for (place, column) in self.columns.iter().enumerate() {
            let Some(mut out) = group.next_column()? else {
                break;
            };
            let cells = rows
                .iter()
                .map(|row| row.get(place).unwrap_or(&Value::Null));
            let cells = &Vec::from_iter(cells);
            match column.kind {
                ColumnKind::Boolean => write::<BoolType>(&mut out, cells, Value::as_bool),
                ColumnKind::Integer => write::<Int64Type>(&mut out, cells, Value::as_i64),
                ColumnKind::Number => write::<DoubleType>(&mut out, cells, Value::as_f64),
                ColumnKind::Numbers => write_lists(&mut out, cells),
                ColumnKind::Text => write::<ByteArrayType>(&mut out, cells, text),
                ColumnKind::Time => write::<Int64Type>(&mut out, cells, milliseconds),
            }?;
            out.close()?;
        }
        group.close()?;
        Ok(())
    }

    /// The file keeps its units, and the `gaps` that say why it is not the whole table.
    pub fn finish(mut self, gaps: &[String]) -> io::Result<()> {
        let units = self.columns.iter().filter_map(|column| {
            let unit = column.unit.clone()?;
            Some((column.name.clone(), Value::String(unit)))
        });
        let attributes = json!({"units": Value::Object(units.collect()), "gaps": gaps});
        let attributes = KeyValue::new(ATTRIBUTES.to_owned(), attributes.to_string());
        self.file.append_key_value_metadata(attributes);
        self.file.close()?;
        Ok(())
    }
}

fn field(column: &Column) -> Result<TypePtr> {
    let optional = |name: &str, physical, logical| {
        let field = Type::primitive_type_builder(name, physical).with_logical_type(logical);
        (field.with_repetition(Repetition::OPTIONAL).build()).map(Arc::new)
    };
    let name = column.name.as_str();
    match column.kind {
        ColumnKind::Boolean => optional(name, Physical::BOOLEAN, None),
        ColumnKind::Integer => optional(name, Physical::INT64, None),
        ColumnKind::Number => optional(name, Physical::DOUBLE, None),
        ColumnKind::Text => optional(name, Physical::BYTE_ARRAY, Some(LogicalType::String)),
        ColumnKind::Time => {
            let in_utc = LogicalType::timestamp(true, TimeUnit::MILLIS);
            optional(name, Physical::INT64, Some(in_utc))
        }
        ColumnKind::Numbers => {
            let items = Type::group_type_builder("list")
                .with_repetition(Repetition::REPEATED)
                .with_fields(vec![optional("element", Physical::DOUBLE, None)?]);
            let list = Type::group_type_builder(name)
                .with_repetition(Repetition::OPTIONAL)
                .with_logical_type(Some(LogicalType::List))
                .with_fields(vec![Arc::new(items.build()?)]);
            list.build().map(Arc::new)
        }
    }
}

fn text(cell: &Value) -> Option<ByteArray> {
    cell.as_str().map(ByteArray::from)
}

fn milliseconds(cell: &Value) -> Option<i64> {
    let time: Timestamp = cell.as_str()?.parse().ok()?;
    time.as_ms().try_into().ok()
}

fn write<T: DataType>(
    out: &mut SerializedColumnWriter<'_>,
    cells: &[&Value],
    read: fn(&Value) -> Option<T::T>,
) -> Result<usize> {
    let values = Vec::from_iter(cells.iter().copied().map(read));
    let defined = Vec::from_iter(values.iter().map(|it| i16::from(it.is_some())));
    let values = Vec::from_iter(values.into_iter().flatten());
    out.typed::<T>().write_batch(&values, Some(&defined), None)
}

/// Parquet says how much is there by levels: 0 no list, 1 an empty one, 2 a null in it, 3 a number.
fn write_lists(out: &mut SerializedColumnWriter<'_>, cells: &[&Value]) -> Result<usize> {
    let (mut values, mut defined, mut repeated) = (Vec::new(), Vec::new(), Vec::new());
    for cell in cells {
        let items = cell.as_array().map(Vec::as_slice).unwrap_or_default();
        if items.is_empty() {
            defined.push(i16::from(cell.is_array()));
            repeated.push(0);
        }
        for (place, item) in items.iter().enumerate() {
            values.extend(item.as_f64());
            defined.push(2 + i16::from(item.is_number()));
            repeated.push(i16::from(place > 0));
        }
    }
    (out.typed::<DoubleType>()).write_batch(&values, Some(&defined), Some(&repeated))
}
