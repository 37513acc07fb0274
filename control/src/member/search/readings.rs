//! Columns that a table takes from history: what a field read at the time of each row.

use std::time::Duration;

use fabric_access::Caller;
use fabric_facade::methods::DataPage;
use fabric_facade::{Directory, invalid_param};
use fabric_proto::bench::Origin;
use fabric_schemas::catalogue::UNIT;
use fabric_schemas::data::{Column, ColumnKind, ColumnRole};
use fabric_schemas::history::{MAX_POINTS, Selection};
use fabric_schemas::manifest::Quality;
use fabric_schemas::{DeviceId, MhsError, ResourceId, Timestamp, json};
use fabric_table::conform;
use serde_json::Value;
use tokio::time::Instant;

use crate::member::history::Histories;

const MAX_READINGS: usize = 32;
/// For all the readings of one page.
const READ_WITHIN: Duration = Duration::from_secs(10);
/// A sample counts for this many periods, because sampling gives way to commands.
const PERIODS_VALID: u32 = 3;

pub struct Sampled {
    device_id: DeviceId,
    resource: ResourceId,
    field: String,
    valid_for: Duration,
    column: Column,
}

/// Finds the fields with these names: `DEVICE.FIELD`, or `DEVICE.RESOURCE.FIELD`.
pub fn find(
    names: &[String],
    caller: &Caller,
    directory: &Directory,
) -> Result<Vec<Sampled>, MhsError> {
    if names.len() > MAX_READINGS {
        return Err(invalid_param(
            "readings",
            &format!("at most {MAX_READINGS}"),
        ));
    }
    let mut found: Vec<Sampled> = Vec::new();
    for name in names {
        let mut fitting = fields_named(name, caller, directory);
        let shown = json::abridge(name, 80);
        if fitting.len() > 1 {
            let cause = format!("{shown:?} fits several fields; write BENCH/DEVICE.RESOURCE.FIELD");
            return Err(invalid_param("readings", &cause));
        }
        let field = fitting.pop().ok_or_else(|| {
            let cause = format!("{shown:?} is no DEVICE.FIELD that has a history");
            invalid_param("readings", &cause)
        })?;
        if found.iter().all(|it| it.column != field.column) {
            found.push(field);
        }
    }
    Ok(found)
}

fn fields_named(name: &str, caller: &Caller, directory: &Directory) -> Vec<Sampled> {
    let mut fitting = Vec::new();
    for (id, device) in directory.iter().filter(|(id, _)| caller.may_read(id)) {
        let short = id.path().rsplit('/').next().unwrap_or_default();
        let mut spellings = [id.as_str(), id.path(), short].into_iter();
        let Some(rest) = spellings.find_map(|it| name.strip_prefix(it)?.strip_prefix('.')) else {
            continue;
        };
        for resource in &device.description.resources {
            let resource_id = &resource.resource_id;
            for (field, schema) in resource.fields() {
                let is_named = rest == field || rest == format!("{resource_id}.{field}");
                let period = (device.description.fabric.sampling).period_of(resource_id, field);
                let column = column(&format!("history.{}.{rest}", id.path()), schema);
                if is_named && let (Some(period), Some(column)) = (period, column) {
                    fitting.push(Sampled {
                        device_id: id.clone(),
                        resource: resource_id.clone(),
                        field: field.clone(),
                        valid_for: period * PERIODS_VALID,
                        column,
                    });
                }
            }
        }
    }
    fitting
}

/// None for an array or an object, which history does not keep.
fn column(name: &str, schema: &Value) -> Option<Column> {
    let types = &schema["type"];
    let is = |name: &str| {
        *types == name
            || types
                .as_array()
                .is_some_and(|all| all.contains(&name.into()))
    };
    let kind = if is("array") || is("object") {
        return None;
    } else if is("number") || is("integer") {
        ColumnKind::Number
    } else if is("boolean") {
        ColumnKind::Boolean
    } else {
        ColumnKind::Text
    };
    let unit = schema[UNIT].as_str();
    Some(Column {
        name: unit.map_or_else(|| name.to_owned(), |unit| format!("{name} [{unit}]")),
        kind,
        role: ColumnRole::History,
        unit: unit.map(str::to_owned),
    })
}

/// Adds a column for each field, with its last sample before the row's end, if that is good.
pub async fn add(
    page: &mut DataPage,
    fields: Vec<Sampled>,
    histories: &Histories,
    caller: &Caller,
) -> Result<(), MhsError> {
    let Some(ended_at) = (page.columns.iter()).rposition(|it| it.role == ColumnRole::Time) else {
        return Ok(());
    };
    let time = |row: &Vec<Value>| row[ended_at].as_str()?.parse::<Timestamp>().ok();
    let rows = page.rows.iter().enumerate();
    let mut times = Vec::from_iter(rows.filter_map(|(place, row)| Some((time(row)?, place))));
    times.sort_unstable();
    let deadline = Instant::now() + READ_WITHIN;
    for field in fields {
        let mut cells = vec![Value::Null; page.rows.len()];
        let mut left = &times[..];
        while let (Some((first, _)), Some((last, _))) = (left.first(), left.last()) {
            let selection = Selection {
                device_id: field.device_id.clone(),
                field: field.field.clone(),
                resource: Some(field.resource.clone()),
                since: first.minus(field.valid_for),
                until: last.plus(Duration::from_millis(1)),
                count: MAX_POINTS,
                is_reduced: false,
            };
            let origin = Origin::of(caller, Instant::now());
            let history = histories.query(selection, origin, deadline).await?;
            let covered =
                left.partition_point(|(at, _)| history.next.is_none_or(|next| *at < next));
            let (answered, rest) = left.split_at(covered.max(1));
            for (at, place) in answered {
                let earlier = history.samples.partition_point(|it| it.at <= *at);
                if let Some(sample) = history.samples[..earlier].last()
                    && sample.quality == Quality::Good
                    && at.since(sample.at) <= field.valid_for
                {
                    cells[*place] = conform(sample.value.clone(), field.column.kind);
                }
            }
            left = rest;
            let name = &field.column.name;
            (page.gaps).extend(
                history
                    .incomplete
                    .iter()
                    .map(|why| format!("{name}: {why}")),
            );
        }
        for (row, cell) in page.rows.iter_mut().zip(cells) {
            row.push(cell);
        }
        page.columns.push(field.column);
    }
    page.gaps.dedup();
    Ok(())
}
