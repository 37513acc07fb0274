//! Arithmetic on numbers as they are written, without the noise of binary fractions.

/// The quotient without the noise of binary division in its last digits.
pub fn divide(native: f64, scale: f64) -> f64 {
    without_noise(native / scale)
}

pub fn multiply(native: f64, factor: f64) -> f64 {
    without_noise(native * factor)
}

fn without_noise(number: f64) -> f64 {
    format!("{number:.14e}").parse().unwrap_or(number)
}

/// The difference of the two as they are written, so that 293.25 less 273.15 is 20.1.
pub fn subtract(native: f64, offset: f64) -> f64 {
    let exact = Decimal::of(native).plus(Decimal::of(-offset));
    let exact = exact.and_then(|it| format!("{}e{}", it.digits, it.exponent).parse().ok());
    exact.unwrap_or(native - offset)
}

/// `digits × 10^exponent`. Two doubles' shortest spellings multiply exactly in it.
#[derive(Clone, Copy)]
pub struct Decimal {
    digits: i128,
    exponent: i32,
}

impl Decimal {
    pub fn of(finite: f64) -> Self {
        let shortest = format!("{finite:e}");
        let parts = shortest.split_once('e').and_then(|(mantissa, exponent)| {
            let decimals = mantissa.split_once('.').map_or(0, |(_, tail)| tail.len());
            Some(Self {
                digits: mantissa.replace('.', "").parse().ok()?,
                exponent: exponent.parse::<i32>().ok()? - decimals as i32,
            })
        });
        parts.expect("JSON's numbers and a checked scale are finite")
    }

    pub fn times(self, other: Self) -> Self {
        Self::shortest(self.digits * other.digits, self.exponent + other.exponent)
    }

    /// None if the sum has too many digits.
    pub fn plus(self, other: Self) -> Option<Self> {
        let exponent = self.exponent.min(other.exponent);
        let aligned = |it: Self| {
            let factor = 10i128.checked_pow(it.exponent.abs_diff(exponent))?;
            it.digits.checked_mul(factor)
        };
        Some(Self::shortest(
            aligned(self)?.checked_add(aligned(other)?)?,
            exponent,
        ))
    }

    fn shortest(mut digits: i128, exponent: i32) -> Self {
        let mut exponent = if digits == 0 { 0 } else { exponent };
        while exponent < 0 && digits % 10 == 0 {
            (digits, exponent) = (digits / 10, exponent + 1);
        }
        Self { digits, exponent }
    }

    pub fn decimals(self) -> usize {
        self.exponent.min(0).unsigned_abs() as usize
    }

    /// How many digits lie from the first to the last that is not zero.
    pub fn significant_digits(self) -> usize {
        self.digits.abs().to_string().trim_end_matches('0').len()
    }

    /// A number with one digit before its point, and the power of ten that makes it this one.
    pub fn scientific(self) -> (Self, i32) {
        let shift = self.digits.abs().checked_ilog10().unwrap_or(0) as i32;
        (Self::shortest(self.digits, -shift), self.exponent + shift)
    }

    /// `decimals` is at least the number's own.
    pub fn with_decimals(self, decimals: usize) -> String {
        let zeros = decimals.saturating_add_signed(self.exponent as isize);
        let digits = format!("{}{}", self.digits.abs(), "0".repeat(zeros));
        let digits = format!("{digits:0>width$}", width = decimals + 1);
        let (whole, fraction) = digits.split_at(digits.len() - decimals);
        let sign = if self.digits < 0 { "-" } else { "" };
        let point = if decimals > 0 { "." } else { "" };
        format!("{sign}{whole}{point}{fraction}")
    }
}
