//! A table's measurements against what was swept, as SVG that needs no script.

use fabric_schemas::Timestamp;
use fabric_schemas::data::{Column, ColumnKind, ColumnRole};
use maud::{Markup, html};
use serde_json::Value;

use crate::row::text;

/// A longer run keeps the lowest and the highest value of each of this many stretches of rows.
const STRETCHES: u64 = 1000;
const MAX_SERIES: usize = 64;
const MAX_PANELS: usize = 8;
const TICKS: f64 = 5.0;
/// The frame's edges, in a picture of 640 by 300.
const LEFT: f64 = 80.0;
const RIGHT: f64 = 620.0;
const TOP: f64 = 12.0;
const BOTTOM: f64 = 250.0;

#[derive(Clone, Copy)]
struct Point {
    x: f64,
    y: f64,
    is_good: bool,
}

struct Series {
    place: usize,
    /// Each stretch's number, with its lowest and its highest point.
    stretches: Vec<(u64, [Point; 2])>,
}

pub struct Plot {
    columns: Vec<Column>,
    /// The place of the column along the bottom. It is chosen by the first page.
    across: Option<usize>,
    started_ms: Option<f64>,
    series: Vec<Series>,
    rows_per_stretch: u64,
    rows: u64,
}

impl Plot {
    pub fn new(columns: &[Column], total_rows: u64) -> Self {
        let is_plotted = |(_, it): &(usize, &Column)| {
            it.kind == ColumnKind::Number
                && matches!(it.role, ColumnRole::Measured | ColumnRole::History)
        };
        let plotted = columns.iter().enumerate().filter(is_plotted);
        let series = plotted.take(MAX_SERIES).map(|(place, _)| Series {
            place,
            stretches: Vec::new(),
        });
        Self {
            columns: columns.to_vec(),
            across: None,
            started_ms: None,
            series: series.collect(),
            rows_per_stretch: total_rows.div_ceil(STRETCHES).max(1),
            rows: 0,
        }
    }

    /// Whether any column could be plotted.
    pub fn wants_rows(&self) -> bool {
        !self.series.is_empty()
    }

    pub fn add(&mut self, rows: &[Vec<Value>]) {
        self.across = self.across.or_else(|| self.swept(rows));
        let quality = (self.columns.iter()).rposition(|it| it.role == ColumnRole::Quality);
        for row in rows {
            let stretch = self.rows / self.rows_per_stretch;
            self.rows += 1;
            let Some(x) = self.x_of(row) else {
                continue;
            };
            let is_good = quality.is_none_or(|place| row[place] == "GOOD");
            for series in &mut self.series {
                if let Some(y) = row[series.place].as_f64() {
                    series.add(stretch, Point { x, y, is_good });
                }
            }
        }
    }

    /// The loop, label or setting that changes most often, and of equals the first. Otherwise time.
    fn swept(&self, rows: &[Vec<Value>]) -> Option<usize> {
        let changes = |place: usize| {
            let values = Vec::from_iter(rows.iter().filter_map(|row| row[place].as_f64()));
            values.windows(2).filter(|pair| pair[0] != pair[1]).count()
        };
        let is_chosen = |place: &usize| {
            let role = self.columns[*place].role;
            matches!(role, ColumnRole::Loop | ColumnRole::Label | ColumnRole::Set)
        };
        let most = ((0..self.columns.len()).rev().filter(is_chosen)).max_by_key(|it| changes(*it));
        let time = (self.columns.iter()).rposition(|it| it.role == ColumnRole::Time);
        most.filter(|place| changes(*place) > 0).or(time)
    }

    fn x_of(&mut self, row: &[Value]) -> Option<f64> {
        let place = self.across?;
        if self.columns[place].kind != ColumnKind::Time {
            return row[place].as_f64();
        }
        let at_ms = row[place].as_str()?.parse::<Timestamp>().ok()?.as_ms() as f64;
        Some((at_ms - *self.started_ms.get_or_insert(at_ms)) / 1000.0)
    }

    /// Nothing, if the run measured no number. What changed comes first.
    pub fn render(&self) -> Markup {
        let across = match self.across.map(|place| &self.columns[place]) {
            Some(column) if column.kind != ColumnKind::Time => column.name.as_str(),
            _ => "time since the first row [s]",
        };
        let mut series = Vec::from_iter(self.series.iter().filter(|it| !it.stretches.is_empty()));
        series.sort_by_key(|it| it.points().all(|point| point.y == it.stretches[0].1[0].y));
        html! {
            @if !series.is_empty() {
                h2 { "Measurements" }
                @for it in series.iter().take(MAX_PANELS) {
                    (panel(it, across, &self.columns[it.place].name))
                }
                p.aside {
                    "A hollow point is from a row whose quality is not GOOD. "
                    @if self.rows_per_stretch > 1 {
                        "Of every " (self.rows_per_stretch) " rows, the lowest and the highest are shown. "
                    }
                    @if series.len() > MAX_PANELS { "The table has more measurements than these." }
                }
            }
        }
    }
}

impl Series {
    fn add(&mut self, stretch: u64, point: Point) {
        match self.stretches.last_mut().filter(|last| last.0 == stretch) {
            Some((_, [lowest, _])) if point.y < lowest.y => *lowest = point,
            Some((_, [_, highest])) if point.y > highest.y => *highest = point,
            Some(_) => {}
            None => self.stretches.push((stretch, [point; 2])),
        }
    }

    fn points(&self) -> impl Iterator<Item = &Point> {
        let stretches = self.stretches.iter();
        stretches.flat_map(|(_, ends)| &ends[..1 + usize::from(ends[0].y != ends[1].y)])
    }
}

/// From one round number to another, in steps of 1, 2 or 5 times a power of ten.
struct Axis {
    first: f64,
    steps: u32,
    step: f64,
}

impl Axis {
    fn around(values: impl Iterator<Item = f64>) -> Self {
        let widen = |(low, high): (f64, f64), value: f64| (low.min(value), high.max(value));
        let (low, high) = values.fold((f64::MAX, f64::MIN), widen);
        let margin = match high > low {
            true => 0.0,
            false if low == 0.0 => 1.0,
            false => low.abs() / 10.0,
        };
        let (low, high) = (low - margin, high + margin);
        let least = high / TICKS - low / TICKS;
        let power = 10_f64.powf(least.log10().floor());
        let mut steps = [1.0, 2.0, 5.0].into_iter().map(|digit| digit * power);
        let step = steps.find(|it| *it >= least).unwrap_or(10.0 * power);
        let first = (low / step).floor();
        Self {
            first,
            steps: (((high / step).ceil() - first) as u32).clamp(1, 2 * TICKS as u32),
            step,
        }
    }

    /// From 0 to 1.
    fn share(&self, value: f64) -> f64 {
        (value / self.step - self.first) / f64::from(self.steps)
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let exponent = self.step.log10().floor();
        (0..=self.steps).map(move |number| {
            let value = (self.first + f64::from(number)) * self.step;
            let label = match exponent.abs() > 5.0 && value != 0.0 {
                true => format!("{value:.*e}", (value.abs().log10() - exponent) as usize),
                false => format!("{value:.*}", (-exponent).min(5.0) as usize),
            };
            (f64::from(number) / f64::from(self.steps), label)
        })
    }
}

fn panel(series: &Series, across: &str, up: &str) -> Markup {
    let x_axis = Axis::around(series.points().map(|it| it.x));
    let y_axis = Axis::around(series.points().map(|it| it.y));
    let x = |share: f64| format!("{:.1}", LEFT + share * (RIGHT - LEFT));
    let y = |share: f64| format!("{:.1}", BOTTOM - share * (BOTTOM - TOP));
    let (across, up) = (text(across), text(up));
    html! {
        figure {
            figcaption { (up) }
            svg viewBox="0 0 640 300" role="img" aria-label={ (up) " against " (across) } {
                @for (share, label) in x_axis.ticks() {
                    line x1=(x(share)) x2=(x(share)) y1=(TOP) y2=(BOTTOM) {}
                    text x=(x(share)) y=(BOTTOM + 18.0) text-anchor="middle" { (label) }
                }
                @for (share, label) in y_axis.ticks() {
                    line x1=(LEFT) x2=(RIGHT) y1=(y(share)) y2=(y(share)) {}
                    text x=(LEFT - 8.0) y=(y(share)) dy="4" text-anchor="end" { (label) }
                }
                text x=(x(0.5)) y=(BOTTOM + 42.0) text-anchor="middle" { (across) }
                @for point in series.points() {
                    circle.doubtful[!point.is_good] r="2.2"
                        cx=(x(x_axis.share(point.x))) cy=(y(y_axis.share(point.y))) {}
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_long_run_is_thinned_and_keeps_its_spike() {
        let column = |name: &str, role| Column {
            name: name.to_owned(),
            kind: ColumnKind::Number,
            role,
            unit: None,
        };
        let columns = [
            column("outer", ColumnRole::Loop),
            column("<inner>", ColumnRole::Loop),
            column("signal", ColumnRole::Measured),
        ];
        let row = |n: u64| {
            vec![
                json!(n / 500),
                json!(n % 500),
                json!(if n == 77_777 { 9 } else { 1 }),
            ]
        };
        let mut plot = Plot::new(&columns, 100_000);
        for page in 0..100 {
            plot.add(&Vec::from_iter((page * 1000..(page + 1) * 1000).map(row)));
        }
        let spikes = Vec::from_iter(plot.series[0].points().filter(|it| it.y == 9.0));
        assert_eq!(Vec::from_iter(spikes.iter().map(|it| it.x)), [277.0]);
        let page = plot.render().0;
        assert_eq!(page.matches("<circle").count(), 1001);
        assert!(page.contains("signal against &lt;inner&gt;"), "{page}");
    }

    #[test]
    fn an_axis_has_round_ticks_around_any_values() {
        let labels = |values: [f64; 2]| {
            let axis = Axis::around(values.into_iter());
            assert!(
                values
                    .iter()
                    .all(|it| (0.0..=1.0).contains(&axis.share(*it)))
            );
            Vec::from_iter(axis.ticks().map(|(_, label)| label)).join(" ")
        };
        assert_eq!(labels([0.0, 2.99]), "0 1 2 3");
        assert_eq!(labels([21.02, 21.09]), "21.02 21.04 21.06 21.08 21.10");
        assert_eq!(labels([0.0, 0.0]), "-1.0 -0.5 0.0 0.5 1.0");
        assert_eq!(
            labels([1.1e-9, 2.9e-9]),
            "1.0e-9 1.5e-9 2.0e-9 2.5e-9 3.0e-9"
        );
    }
}
