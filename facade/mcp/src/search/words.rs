//! The words of a query, and what else they stand for.

use std::collections::BTreeSet;

const FILLERS: &str = "a an and at by can for from i in is it me my of on or some that the to with";

/// What instruments call it, and what people say for that.
const SYNONYMS: [(&str, &str); 7] = [
    (
        "dose",
        "add dispense inject infuse pipette reagent buffer liquid",
    ),
    ("temperature", "heat warm cool chill hot cold"),
    ("mass", "weigh weight"),
    ("stir", "mix agitate"),
    ("move", "position travel"),
    ("pressure", "vacuum"),
    ("measure", "acquire"),
];

/// A quantity and its units, in lower case: as manifests have them, and as people write them.
const UNITS: [(&str, &str); 12] = [
    (
        "volume",
        "nl ul µl μl ml l microlitre microliter millilitre milliliter litre liter",
    ),
    ("temperature", "cel k c degc celsius kelvin"),
    ("voltage", "uv mv v kv volt millivolt"),
    ("current", "na ua µa ma amp ampere milliamp"),
    ("power", "uw µw mw w kw watt milliwatt"),
    ("position", "nm um µm μm mm cm micron millimetre millimeter"),
    ("mass", "ug µg mg g kg gram milligram"),
    ("pressure", "pa hpa kpa mpa mbar bar torr psi"),
    ("frequency", "hz khz mhz ghz hertz"),
    ("resistance", "ohm kohm"),
    ("speed", "rpm"),
    ("flow", "sccm slpm"),
];

/// The query's own stems, and those of what it means. "Add 50 uL" asks for a dose and a volume.
pub fn meanings(query: &str) -> BTreeSet<String> {
    let mut asked: BTreeSet<_> = stems(query).collect();
    let is_asked = |words: &str| stems(words).any(|word| asked.contains(&word));
    let meant = SYNONYMS.iter().filter(|(_, said)| is_asked(said));
    let mut meant: Vec<_> = meant.map(|(word, _)| *word).collect();
    for word in words(query) {
        let unit = word.trim_start_matches(|c: char| c.is_ascii_digit());
        // A single letter is a unit only after a number.
        if unit.chars().count() > 1 || is_after_number(query, unit) {
            meant.extend(quantity(unit).or_else(|| quantity(unit.strip_suffix('s')?)));
        }
    }
    asked.extend(meant.into_iter().flat_map(stems));
    asked
}

/// What is measured in `unit`.
pub fn quantity(unit: &str) -> Option<&'static str> {
    let unit = unit.to_lowercase();
    let found = (UNITS.iter()).find(|(_, units)| units.split(' ').any(|it| it == unit));
    found.map(|(quantity, _)| *quantity)
}

fn is_after_number(query: &str, unit: &str) -> bool {
    let packed = query.to_lowercase().replace([' ', '°'], "");
    let mut places = packed.match_indices(unit);
    places.any(|(at, _)| packed[..at].ends_with(|c: char| c.is_ascii_digit()))
}

fn words(text: &str) -> impl Iterator<Item = String> {
    let words = text.split(|c: char| !c.is_alphanumeric());
    words.filter(|it| !it.is_empty()).map(str::to_lowercase)
}

/// Words without their English endings, so that "dosing" finds "dose" and "doses".
pub fn stems(text: &str) -> impl Iterator<Item = String> {
    let words = words(text).filter(|word| !FILLERS.split(' ').any(|it| it == word));
    words.map(|word| {
        let mut stem = word.as_str();
        for ending in ["s", "ing", "ed", "er", "ment", "e"] {
            stem = stem
                .strip_suffix(ending)
                .filter(|rest| rest.len() >= 3)
                .unwrap_or(stem);
        }
        stem.to_owned()
    })
}
