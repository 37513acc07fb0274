//! Drafts: files that a program wrote, with a mark wherever only a person knows the value.

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::{Mistake, Source};

/// A text that begins with this is a mark. The rest of it says what to write there.
const MARK: &str = "FILL IN:";

/// A mark's offset in the file, and what its reader is told.
type Found = (usize, String);

impl Source {
    /// Fails with every mark that is left, however many, in the order of their lines.
    pub fn refuse_marks(&self) -> Result<(), Mistake> {
        let mut found = Vec::new();
        find_in_table(self.table()?.get_ref(), "", &mut found);
        if found.is_empty() {
            return Ok(());
        }
        found.sort();
        let count = found.len();
        let (mut line, mut counted) = (1, 0);
        let others = found.into_iter().map(|(offset, message)| {
            line += (self.text.get(counted..offset)).map_or(0, |it| it.matches('\n').count());
            counted = offset;
            Mistake {
                line: Some(line),
                ..self.mistake(message)
            }
        });
        Err(Mistake {
            others: others.collect(),
            ..self.mistake(format!(
                "this is a draft; fill in or remove each `{MARK}` ({count} left)"
            ))
        })
    }
}

fn find_in_table(table: &DeTable<'_>, place: &str, found: &mut Vec<Found>) {
    for (key, value) in table.iter() {
        let key: &str = key.get_ref();
        match place.is_empty() {
            true => find(value, key, found),
            false => find(value, &format!("{place}.{key}"), found),
        }
    }
}

fn find(value: &Spanned<DeValue<'_>>, place: &str, found: &mut Vec<Found>) {
    match value.get_ref() {
        DeValue::String(text) => {
            if let Some(advice) = text.strip_prefix(MARK) {
                found.push((value.span().start, format!("{place}: {}", advice.trim())));
            }
        }
        DeValue::Array(items) => items.iter().for_each(|item| find(item, place, found)),
        DeValue::Table(table) => {
            // A reader knows an entry by its name. Its line says which list it is in.
            let name = table.get("name").and_then(|it| it.get_ref().as_str());
            find_in_table(table, name.unwrap_or(place), found);
        }
        _ => {}
    }
}
