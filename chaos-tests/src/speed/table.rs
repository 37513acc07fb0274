//! Figures with their spread, as rows of a Markdown table.

use std::fmt;
use std::time::Duration;

/// One value for each round.
#[derive(Clone, Default)]
pub struct Series(pub Vec<f64>);

pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    None,
}

pub fn ms(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1000.0
}

/// The least value that `share` of all do not exceed. NaN if there are none.
pub fn quantile(values: &[f64], share: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let rank = (share * sorted.len() as f64).ceil() as usize;
    sorted.get(rank.max(1) - 1).copied().unwrap_or(f64::NAN)
}

impl Series {
    pub fn of(value: f64) -> Self {
        Self(vec![value])
    }

    pub fn push(&mut self, value: f64) {
        self.0.push(value);
    }

    pub fn median(&self) -> f64 {
        quantile(&self.0, 0.5)
    }

    /// Round by round, so that a noisy moment weighs on both sides.
    fn over(&self, other: &Self) -> Self {
        Self(self.0.iter().zip(&other.0).map(|(a, b)| a / b).collect())
    }
}

impl fmt::Display for Series {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [least, median, most] = [0.0, 0.5, 1.0].map(|share| quantile(&self.0, share));
        let digits = match median {
            100.0.. => 0,
            10.0.. => 1,
            _ => 2,
        };
        write!(f, "{median:.digits$}")?;
        if self.0.len() > 1 {
            write!(f, " ({least:.digits$} to {most:.digits$})")?;
        }
        Ok(())
    }
}

impl Target {
    fn judge(&self, value: f64) -> String {
        let (words, bound, is_met) = match *self {
            Self::AtMost(bound) => ("at most", bound, value <= bound),
            Self::AtLeast(bound) => ("at least", bound, value >= bound),
            Self::None => return String::new(),
        };
        format!("{words} {bound}: {}", if is_met { "met" } else { "MISSED" })
    }
}

pub fn begin() {
    println!("| Measure | Figure | Against | Ratio | Target |\n|---|---|---|---|---|");
}

pub fn figure(measure: &str, own: &Series, target: Target) {
    println!("| {measure} | {own} | | | {} |", target.judge(own.median()));
}

pub fn ratio(measure: &str, own: &Series, (name, other): (&str, &Series), target: Target) {
    let ratio = own.over(other);
    let verdict = target.judge(ratio.median());
    println!("| {measure} | {own} | {name}: {other} | {ratio} | {verdict} |");
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quantile_is_one_of_the_values() {
        let values: Vec<f64> = (1..=200).rev().map(f64::from).collect();
        let found = [0.0, 0.5, 0.99, 1.0].map(|share| quantile(&values, share));
        assert_eq!(found, [1.0, 100.0, 198.0, 200.0]);
    }

    #[test]
    fn a_measure_with_no_values_meets_no_target() {
        let nothing = Series::default().median();
        assert!(Target::AtMost(1.0).judge(nothing).ends_with("MISSED"));
        assert!(Target::AtLeast(1.0).judge(nothing).ends_with("MISSED"));
    }
}
