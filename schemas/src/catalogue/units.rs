//! Checks the spelling of UCUM units. Nothing here, or anywhere, converts one.

use crate::json;

const MAX_UNIT_BYTES: usize = 64;

const PREFIXES: &str = "Y Z E P T G M k h da d c m u n p f a z y Ki Mi Gi Ti";

/// Units that take a prefix.
const METRIC: &str = "m s g rad K C cd mol sr Hz N Pa J W A V F Ohm S Wb Cel T H lm lx Bq Gy Sv \
    l L ar t bar u eV pc [c] [h] [k] [eps_0] [mu_0] [e] [m_e] [m_p] [G] [g] [ly] gf Ky Gal dyn \
    erg P Bi St Mx G Oe Gb sb Lmb ph Ci R RAD REM cal cal_[15] cal_[20] cal_m cal_IT cal_th tex \
    m[H2O] m[Hg] eq osm g% kat U [iU] [IU] Np B B[SPL] B[V] B[mV] B[uV] B[10.nV] B[W] B[kW] st \
    mho bit By Bd";

/// Units that take none. UCUM's apothecary, survey and most of its clinical units are left out.
const PLAIN: &str = "10* 10^ [pi] % [ppth] [ppm] [ppb] [pptr] gon deg ' '' min h d a a_t a_j a_g \
    wk mo mo_s mo_j mo_g AU atm att Ao b circ sph [lbf_av] [in_i] [ft_i] [yd_i] [mi_i] [nmi_i] \
    [kn_i] [sin_i] [sft_i] [cin_i] [cft_i] [mil_i] [gal_us] [qt_us] [pt_us] [foz_us] [gal_br] \
    [gr] [lb_av] [oz_av] [degF] [degR] [Cal] [Btu] [Btu_IT] [HP] [in_i'H2O] [in_i'Hg] [psi] \
    [diop] [drp] [pH] [S] [arb'U] [USP'U] [CFU] [PFU] [FFU] [TCID_50] [EU] [HPF] [LPF]";

/// What people write, in lower case, and the UCUM for it.
const SPELLINGS: [(&str, &str); 17] = [
    ("Cel", "°c ℃ ºc degc cel celsius"),
    ("[degF]", "°f ℉ degf fahrenheit"),
    ("deg", "° degree degrees"),
    ("s", "sec secs second seconds"),
    ("ms", "msec"),
    ("min", "mins minute minutes"),
    ("h", "hr hrs hour hours"),
    ("d", "day days"),
    ("/min", "rpm"),
    ("%", "percent pct"),
    ("Ohm", "ohm ohms"),
    ("V", "v volt volts vdc"),
    ("A", "amp amps"),
    ("W", "w watt watts"),
    ("Hz", "hz hertz"),
    ("mm[Hg]", "mmhg"),
    ("N.m", "n-m"),
];

/// Accepts a case-sensitive UCUM code. The error offers a spelling where one is likely.
pub fn check_unit(unit: &str) -> Result<(), String> {
    let bounded = unit.len() <= MAX_UNIT_BYTES;
    if bounded && is_unit(unit) {
        return Ok(());
    }
    let advice = match bounded.then(|| respell(unit)).flatten() {
        Some(ucum) => format!("did you mean {ucum:?}?"),
        None => "write one such as \"V\", \"uL/s\" or \"Cel\", \"1\" for a pure number, \
                 or \"{cells}\" for a count of something"
            .to_owned(),
    };
    let unit = json::abridge(unit, MAX_UNIT_BYTES);
    Err(format!("{unit:?} is not a known UCUM unit: {advice}"))
}

fn is_unit(unit: &str) -> bool {
    term(unit.strip_prefix('/').unwrap_or(unit)) == Some("")
}

/// Reads components joined by `.` and `/`, and returns the text after them.
fn term(text: &str) -> Option<&str> {
    let mut rest = component(text)?;
    while let Some(next) = rest.strip_prefix(['.', '/']) {
        rest = component(next)?;
    }
    Some(rest)
}

fn component(text: &str) -> Option<&str> {
    let rest = if let Some(inner) = text.strip_prefix('(') {
        term(inner)?.strip_prefix(')')?
    } else if text.starts_with('{') {
        text
    } else {
        let (power, rest) = text.split_at(power_len(text));
        is_power(power).then_some(rest)?
    };
    let Some(annotation) = rest.strip_prefix('{') else {
        return Some(rest);
    };
    let (words, rest) = annotation.split_once('}')?;
    let legal = |c: char| c.is_ascii_graphic() && c != '{';
    words.chars().all(legal).then_some(rest)
}

/// Up to the next operator, which square brackets hide.
fn power_len(text: &str) -> usize {
    let mut bracketed = false;
    let end = text.find(|c| {
        bracketed = c == '[' || bracketed && c != ']';
        !bracketed && "./(){".contains(c)
    });
    end.unwrap_or(text.len())
}

/// A whole number, or a symbol with an optional exponent.
fn is_power(power: &str) -> bool {
    let base = power.trim_end_matches(|c: char| c.is_ascii_digit());
    match base.strip_suffix(['+', '-']) {
        _ if base.is_empty() => power.bytes().any(|digit| digit != b'0'),
        Some(symbol) => base != power && is_symbol(symbol),
        None => is_symbol(base),
    }
}

fn is_symbol(symbol: &str) -> bool {
    let listed = |list: &str, symbol: &str| list.split(' ').any(|known| known == symbol);
    let mut unprefixed = PREFIXES.split(' ').filter_map(|it| symbol.strip_prefix(it));
    listed(PLAIN, symbol) || listed(METRIC, symbol) || unprefixed.any(|it| listed(METRIC, it))
}

fn respell(unit: &str) -> Option<String> {
    let plain = unit
        .trim()
        .replace(['µ', 'μ'], "u")
        .replace(['\u{3a9}', '\u{2126}'], "Ohm")
        .replace(['·', '*'], ".")
        .replace('²', "2")
        .replace('³', "3")
        .replace('^', "");
    let parts: Vec<_> = plain.split('/').map(respell_symbol).collect();
    let ucum = parts.join("/");
    (ucum != unit && is_unit(&ucum)).then_some(ucum)
}

/// Case alone is corrected only from the list: `pa` may be `Pa` or `pA`, and `M` is no metre.
fn respell_symbol(symbol: &str) -> String {
    let lower = symbol.to_lowercase();
    let mut spellings = SPELLINGS.into_iter();
    let usual = spellings.find(|(_, usual)| usual.split(' ').any(|it| it == lower));
    let bracketed = format!("[{symbol}]");
    match usual {
        _ if is_unit(symbol) => symbol.to_owned(),
        Some((ucum, _)) => ucum.to_owned(),
        // One letter in brackets is a physical constant, which nobody means.
        None if symbol.len() > 1 && is_unit(&bracketed) => bracketed,
        None => symbol.to_owned(),
    }
}
