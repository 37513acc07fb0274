//! The numbers that an instrument can be sent, where it does not take just any.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a long chain of binary arithmetic may add to a number, as a share of it.
const NOISE: f64 = 1e-12;
/// On very fine steps, noise is still no more than this share of one.
const MOST_NOISE_OF_A_STEP: f64 = 1e-4;
/// The decimal digits that a double always keeps.
const DIGITS: i32 = 15;

/// `size`, `digits` and `float32` are about the instrument's own number: the field's value times
/// `scale`, plus `offset`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Steps {
    /// It is a multiple of this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub size: Option<f64>,
    /// It has at most so many significant digits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digits: Option<u8>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub float32: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scale: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<f64>,
    /// In place of all those: the only values, in the field's unit.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<f64>,
    /// A value between two steps goes to the nearer one, and is not refused.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub round: bool,
}

impl Steps {
    /// The value to send for `value`, or else the nearest that could be sent.
    pub fn fit(&self, value: f64) -> Result<f64, Vec<f64>> {
        let mut around = self.around(value);
        around.retain(|it| it.is_finite());
        around.sort_by(f64::total_cmp);
        around.dedup();
        let distance = |to: f64| (to - value).abs();
        let step = around
            .first()
            .zip(around.last())
            .map(|(below, above)| above - below);
        let step = step.filter(|step| *step > 0.0).unwrap_or(value.abs());
        let noise = (value.abs().max(step) * NOISE).min(step * MOST_NOISE_OF_A_STEP);
        let noise = noise.max(value.abs() * 4.0 * f64::EPSILON);
        let nearest = match around[..] {
            [] => return Ok(value),
            [only] => only,
            [below, .., above] => {
                // Halfway goes away from zero, whatever binary rounding made of the halves.
                let bias = (step * MOST_NOISE_OF_A_STEP).min(noise).copysign(value);
                match distance(above) < distance(below) + bias {
                    true => above,
                    false => below,
                }
            }
        };
        // A value beyond the end of a table is not rounded: that would be clamping.
        match distance(nearest) <= noise || self.round && around.len() > 1 {
            true => Ok(nearest),
            false => Err(around),
        }
    }

    /// The steps on either side of `value`. None if they are finer than a double.
    fn around(&self, value: f64) -> Vec<f64> {
        if !self.values.is_empty() {
            let values = || self.values.iter().copied();
            let below = values().filter(|it| *it <= value).reduce(f64::max);
            let above = values().filter(|it| *it >= value).reduce(f64::min);
            return below.into_iter().chain(above).collect();
        }
        let (scale, offset) = (self.scale.unwrap_or(1.0), self.offset.unwrap_or(0.0));
        let native = value * scale + offset;
        let last_digit = |digits: u8| 10f64.powi(magnitude(native) + 1 - i32::from(digits));
        let sizes = self.size.into_iter().chain(self.digits.map(last_digit));
        let natives = match sizes.reduce(f64::max) {
            Some(size) if (native / size).abs() < 10f64.powi(DIGITS - 1) => {
                let below = (native / size).floor();
                [below * size, (below + 1.0) * size]
            }
            None if self.float32 => {
                let single = native as f32;
                match widen(single) <= native {
                    true => [single, single.next_up()].map(widen),
                    false => [single.next_down(), single].map(widen),
                }
            }
            _ => return Vec::new(),
        };
        let in_unit = |native: f64| {
            let shifted = tidy_as(native - offset, native.abs().max(offset.abs()));
            tidy(shifted / scale)
        };
        natives.map(in_unit).into()
    }
}

/// The power of ten of a number's first digit.
fn magnitude(number: f64) -> i32 {
    let written = format!("{number:e}");
    let exponent = written.split_once('e').and_then(|(_, it)| it.parse().ok());
    exponent.unwrap_or(0)
}

/// A computed number without the noise of binary arithmetic in its last digits.
pub fn tidy(number: f64) -> f64 {
    tidy_as(number, number)
}

/// The same for a sum, whose noise is that of its `largest` term: 273.25 less 273.15 is 0.1.
pub fn tidy_as(number: f64, largest: f64) -> f64 {
    let lost = (magnitude(largest) - magnitude(number)).max(0);
    match usize::try_from(DIGITS - 1 - lost) {
        Ok(decimals) => format!("{number:.decimals$e}").parse().unwrap_or(number),
        Err(_) => 0.0,
    }
}

/// The double that is written with the same digits, so that 0.1 stays 0.1.
pub fn widen(single: f32) -> f64 {
    single.to_string().parse().unwrap_or(f64::NAN)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn fit(steps: &Value, value: f64) -> Result<f64, Vec<f64>> {
        Steps::deserialize(steps).unwrap().fit(value)
    }

    #[test]
    fn noise_is_no_finer_step_and_anything_else_gets_its_neighbours() {
        let tenths = json!({"size": 0.1});
        let kelvin = json!({"size": 0.01, "offset": 273.15});
        let table = json!({"values": [0.002, 0.0005, 0.001]});
        for (steps, value, fitted) in [
            (&tenths, 20.200000000000003, Ok(20.2)),
            (&tenths, 0.1 + 0.2 - 0.3, Ok(0.0)),
            (&tenths, 20.25, Err(vec![20.2, 20.3])),
            (&tenths, -0.01, Err(vec![-0.1, 0.0])),
            (&tenths, 1e15 + 1.0, Ok(1e15 + 1.0)),
            (&kelvin, 0.1, Ok(0.1)),
            (&kelvin, 0.005, Err(vec![0.0, 0.01])),
            (
                &json!({"size": 1e-6}),
                1e7 + 5e-7,
                Err(vec![1e7, 10000000.000001]),
            ),
            (&json!({"digits": 4}), 1234.5, Err(vec![1234.0, 1235.0])),
            (&json!({"digits": 4}), 999.9999999999999, Ok(1000.0)),
            (&json!({"digits": 4}), 0.0, Ok(0.0)),
            (
                &json!({"digits": 4, "size": 0.001}),
                0.0125,
                Err(vec![0.012, 0.013]),
            ),
            (&json!({"float32": true}), 0.1 + 0.2, Ok(0.3)),
            (
                &json!({"float32": true}),
                16777217.0,
                Err(vec![16777216.0, 16777218.0]),
            ),
            (&table, 0.1 * 0.1 * 0.1, Ok(0.001)),
            (&table, 0.0015, Err(vec![0.001, 0.002])),
            (&table, 1.0, Err(vec![0.002])),
        ] {
            assert_eq!(fit(steps, value), fitted, "{steps} {value}");
        }
    }

    #[test]
    fn rounding_takes_the_nearer_step_and_never_clamps() {
        let tenths = json!({"size": 0.1, "round": true});
        for (value, rounded) in [(20.24, 20.2), (20.25, 20.3), (0.35, 0.4), (-0.35, -0.4)] {
            assert_eq!(fit(&tenths, value), Ok(rounded));
        }
        let table = json!({"values": [1, 2, 5], "round": true});
        assert_eq!(fit(&table, 3.0), Ok(2.0));
        assert_eq!(fit(&table, 50.0), Err(vec![5.0]));
    }

    #[test]
    fn each_value_that_is_offered_passes_as_it_is() {
        let mut bits = 7u64;
        for steps in [
            json!({"size": 0.1, "scale": 0.06}),
            json!({"size": 1, "scale": 40.95, "offset": 819}),
            json!({"digits": 4, "scale": 3.6}),
            json!({"float32": true, "offset": 273.15}),
        ] {
            for _ in 0..2000 {
                bits = bits.wrapping_mul(6364136223846793005).wrapping_add(1);
                let value = f64::from((bits >> 32) as i32) / 10f64.powi((bits % 9) as i32 + 3);
                for offered in fit(&steps, value).map_or_else(|around| around, |it| vec![it]) {
                    assert_eq!(fit(&steps, offered), Ok(offered), "{steps} {value}");
                }
            }
        }
    }
}
