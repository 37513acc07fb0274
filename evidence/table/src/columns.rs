//! A table's columns: their order, names and kinds.

use std::collections::{BTreeMap, BTreeSet};

use fabric_schemas::data::{Column, ColumnKind, ColumnRole};
use serde_json::Value;

use crate::call::{Field, Key, Part, Source};
use crate::points::Points;
use crate::{MAX_COLUMNS, TableError};

/// They end every row. `Layout` fills them in this order.
pub const SUMMARY: [(&str, ColumnKind, ColumnRole); 7] = [
    ("quality", ColumnKind::Text, ColumnRole::Quality),
    ("status", ColumnKind::Text, ColumnRole::Status),
    ("problem", ColumnKind::Text, ColumnRole::Status),
    ("mode", ColumnKind::Text, ColumnRole::Status),
    ("started_at", ColumnKind::Time, ColumnRole::Time),
    ("ended_at", ColumnKind::Time, ColumnRole::Time),
    ("receipts", ColumnKind::Text, ColumnRole::Receipts),
];

/// The keys that need a column, each with the kind of its values unless all were null.
#[derive(Default)]
pub struct Sightings(BTreeMap<Key, Option<ColumnKind>>);

impl Sightings {
    pub fn note(&mut self, key: &Key, value: &Value) -> Result<(), TableError> {
        // A field that was always good needs no column to say so.
        if matches!(key, Key::Quality(_)) && *value == "GOOD" {
            return Ok(());
        }
        match self.0.get_mut(key) {
            Some(kind) => *kind = common_kind(*kind, kind_of(value)),
            None => drop(self.0.insert(key.clone(), kind_of(value))),
        }
        match self.0.len() > MAX_COLUMNS {
            true => Err(TableError::TooWide),
            false => Ok(()),
        }
    }
}

/// A receipt writes 2.0 as 2, so whole numbers say nothing of a field's type.
fn kind_of(value: &Value) -> Option<ColumnKind> {
    let is_number = |item: &Value| item.is_number() || item.is_null();
    Some(match value {
        Value::Null => return None,
        Value::Bool(_) => ColumnKind::Boolean,
        Value::Number(_) => ColumnKind::Number,
        Value::Array(items) if items.iter().all(is_number) => ColumnKind::Numbers,
        _ => ColumnKind::Text,
    })
}

fn common_kind(a: Option<ColumnKind>, b: Option<ColumnKind>) -> Option<ColumnKind> {
    match (a, b) {
        (Some(a), Some(b)) if a != b => Some(ColumnKind::Text),
        _ => a.or(b),
    }
}

pub struct Columns {
    pub list: Vec<Column>,
    pub places: BTreeMap<Key, usize>,
    /// The first column numbers the runs.
    pub counts_runs: bool,
}

impl Columns {
    pub fn new(points: &Points, sightings: &Sightings, counts_runs: bool) -> Self {
        let mut seen = BTreeSet::new();
        let keys = points.shapes.iter().flat_map(|shape| &shape.keys);
        let mut keys: Vec<_> =
            (keys.filter(|key| sightings.0.contains_key(*key) && seen.insert(*key))).collect();
        keys.sort_by_key(|key| match role(key) {
            ColumnRole::Measured => ColumnRole::Set,
            other => other,
        });

        // The keys of one step share a column, from wherever its routine was run.
        let names = Names::new(points, &keys);
        let mut groups: Vec<(Column, Vec<&Key>)> = Vec::new();
        for key in keys {
            let column = names.column(key);
            match groups.iter_mut().find(|(other, _)| *other == column) {
                Some((_, keys)) => keys.push(key),
                None => groups.push((column, vec![key])),
            }
        }

        let (mut list, mut places) = (Vec::new(), BTreeMap::new());
        if counts_runs {
            list.push(fixed(("run_number", ColumnKind::Integer, ColumnRole::Run)));
        }
        for (mut column, keys) in groups {
            let kinds = keys.iter().filter_map(|key| sightings.0.get(*key).copied());
            column.kind = kinds.fold(None, common_kind).unwrap_or(ColumnKind::Number);
            places.extend(keys.into_iter().map(|key| (key.clone(), list.len())));
            list.push(column);
        }
        list.extend(SUMMARY.map(fixed));
        make_names_unique(&mut list);
        Self {
            list,
            places,
            counts_runs,
        }
    }
}

fn fixed((name, kind, role): (&str, ColumnKind, ColumnRole)) -> Column {
    Column {
        name: name.to_owned(),
        kind,
        role,
        unit: None,
    }
}

fn role(key: &Key) -> ColumnRole {
    match key {
        Key::Loop(_) => ColumnRole::Loop,
        Key::Label(_) => ColumnRole::Label,
        Key::Value(field) if field.part == Part::Output => ColumnRole::Measured,
        Key::Value(_) => ColumnRole::Set,
        Key::Quality(_) => ColumnRole::Quality,
    }
}

/// Programs count on the names of loops and of the fixed columns, so others give way to those.
fn make_names_unique(columns: &mut [Column]) {
    let mut by_right: Vec<_> = columns.iter_mut().collect();
    by_right.sort_by_key(|it| (it.role != ColumnRole::Loop, it.role == ColumnRole::Label));
    let mut taken = BTreeSet::new();
    for column in by_right {
        let wanted = column.name.clone();
        let mut copies = 1;
        while !taken.insert(column.name.clone()) {
            copies += 1;
            column.name = format!("{wanted} ({copies})");
        }
    }
}

/// Gives each field the shortest name that tells it from the others.
struct Names<'a> {
    ambiguous_steps: &'a BTreeSet<String>,
    fields: Vec<&'a Field>,
}

impl<'a> Names<'a> {
    fn new(points: &'a Points, keys: &[&'a Key]) -> Self {
        let fields = keys.iter().copied().filter_map(|key| match key {
            Key::Value(field) => Some(field),
            _ => None,
        });
        Self {
            ambiguous_steps: &points.ambiguous_steps,
            fields: fields.collect(),
        }
    }

    /// Its kind is yet to be found.
    fn column(&self, key: &Key) -> Column {
        let (name, unit) = match key {
            Key::Loop(name) | Key::Label(name) => (name.clone(), None),
            Key::Quality(field) => (format!("{}.quality", self.of(field)), None),
            Key::Value(field) => match &field.unit {
                Some(unit) => (format!("{} [{unit}]", self.of(field)), Some(unit.clone())),
                None => (self.of(field), None),
            },
        };
        Column {
            name,
            kind: ColumnKind::Text,
            role: role(key),
            unit,
        }
    }

    fn of(&self, field: &Field) -> String {
        let mut words = Vec::new();
        match &field.source {
            Source::Step { name, route } => {
                let is_ambiguous = self.ambiguous_steps.contains(name);
                words.push(if is_ambiguous { route } else { name }.as_str());
                words.extend((field.part == Part::Input).then_some("input"));
            }
            Source::Device {
                device,
                resource,
                action,
            } => {
                let (mut needs_resource, mut needs_action) = (false, false);
                for other in &self.fields {
                    if let Source::Device {
                        device: other_device,
                        resource: other_resource,
                        action: other_action,
                    } = &other.source
                        && (other_device, other.part, &other.path)
                            == (device, field.part, &field.path)
                    {
                        needs_resource |= other_resource != resource;
                        needs_action |= other_resource == resource && other_action != action;
                    }
                }
                words.push(device.path());
                words.extend(needs_resource.then_some(resource.as_str()));
                words.extend(needs_action.then_some(action.as_str()));
                words.extend(match field.part {
                    Part::Written => Some("set"),
                    Part::Input => Some("input"),
                    Part::Output => None,
                });
            }
        }
        words.push(&field.path);
        words.join(".")
    }
}
