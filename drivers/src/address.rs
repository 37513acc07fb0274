//! Where an instrument is.

use std::fmt;
use std::str::FromStr;

use fabric_schemas::json;
use reqwest::Url;

const URL_SCHEMES: [&str; 5] = ["http", "https", "mqtt", "mqtts", "opc.tcp"];
/// A VISA resource begins with one of these.
const VISA_INTERFACES: [&str; 8] = [
    "ASRL", "GPIB", "PRLGX", "PXI", "TCPIP", "USB", "VICP", "VXI",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// `host:port`.
    Tcp(String),
    /// The port's absolute path.
    Serial(String),
    /// It has a host, and no credentials, query or fragment.
    Url(Url),
    /// A VISA resource, or a URL of any other scheme. Only an adapter understands it.
    Other(String),
    /// One of several instruments at a TCP address or a serial port.
    Shared(Box<Address>, Station),
}

/// Which instrument is meant, of those on one port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Station {
    /// What `{address}` in its profile's frames stands for.
    Unit(String),
    /// Its primary address behind a Prologix adapter.
    Gpib(u8),
}

impl Station {
    pub(crate) fn is_unit(text: &str) -> bool {
        (1..=8).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric())
    }

    fn parse(query: &str) -> Option<Self> {
        match query.split_once('=')? {
            ("address", unit) => Self::is_unit(unit).then(|| Self::Unit(unit.into())),
            ("gpib", number) => number.parse().ok().filter(|it| *it <= 30).map(Self::Gpib),
            _ => None,
        }
    }
}

impl fmt::Display for Station {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Unit(unit) => write!(f, "address={unit}"),
            Self::Gpib(number) => write!(f, "gpib={number}"),
        }
    }
}

impl Address {
    /// The address without the choice of one instrument on it.
    pub fn port(&self) -> &Self {
        match self {
            Self::Shared(port, _) => port,
            own => own,
        }
    }

    pub fn station(&self) -> Option<&Station> {
        match self {
            Self::Shared(_, station) => Some(station),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} is not an instrument's address; write tcp://host:port or serial:///dev/…, which may \
     end in ?address=A or ?gpib=5 (0 to 30), or a URL of http, https, mqtt, mqtts or opc.tcp with \
     no password or query. An adapter may also take a VISA resource, or a URL of its own scheme"
)]
pub struct InvalidAddress(String);

impl FromStr for Address {
    type Err = InvalidAddress;

    fn from_str(text: &str) -> Result<Self, InvalidAddress> {
        if let Some((port, query)) = text.split_once('?')
            && let Ok(port @ (Self::Tcp(_) | Self::Serial(_))) = port.parse()
        {
            let invalid = InvalidAddress(json::abridge(&format!("{port}?…"), 120));
            return Ok(Self::Shared(
                port.into(),
                Station::parse(query).ok_or(invalid)?,
            ));
        }
        let printable = !text.contains(char::is_control);
        match text.split_once("://") {
            Some(("tcp", peer)) if is_host_and_port(peer) => Ok(Self::Tcp(peer.into())),
            Some(("serial", path)) if printable && path.starts_with('/') && path.len() > 1 => {
                Ok(Self::Serial(path.into()))
            }
            _ if printable && is_for_an_adapter(text) => Ok(Self::Other(text.into())),
            _ => {
                let is_bare = printable && !text.contains(['@', '?', '#']);
                let fits = |url: &Url| URL_SCHEMES.contains(&url.scheme()) && url.has_host();
                let url = Url::parse(text).ok().filter(|url| is_bare && fits(url));
                // What stands before an `@` may be a password, and so may a query.
                let shown = text.rsplit('@').next().and_then(|it| it.split('?').next());
                let shown = json::abridge(shown.unwrap_or_default(), 120);
                url.map(Self::Url).ok_or(InvalidAddress(shown))
            }
        }
    }
}

fn is_for_an_adapter(text: &str) -> bool {
    let has_its_form = match text.split_once("://") {
        Some((scheme, rest)) => {
            let is_plain =
                |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "+-.".contains(c);
            let is_ours = URL_SCHEMES.contains(&scheme) || ["", "tcp", "serial"].contains(&scheme);
            scheme.chars().all(is_plain) && !is_ours && !rest.is_empty()
        }
        None => {
            let text = text.to_ascii_uppercase();
            text.contains("::") && VISA_INTERFACES.iter().any(|it| text.starts_with(it))
        }
    };
    has_its_form && !text.contains(['@', '?'])
}

fn is_host_and_port(peer: &str) -> bool {
    peer.rsplit_once(':').is_some_and(|(host, port)| {
        let plain = |c: char| c.is_ascii_alphanumeric() || ".-_:[]%".contains(c);
        !host.is_empty() && host.chars().all(plain) && port.parse::<u16>().is_ok_and(|p| p > 0)
    })
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(peer) => write!(f, "tcp://{peer}"),
            Self::Serial(path) => write!(f, "serial://{path}"),
            Self::Url(url) => url.fmt(f),
            Self::Other(text) => text.fmt(f),
            Self::Shared(port, station) => write!(f, "{port}?{station}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_reads_back_as_it_was_written() {
        for text in [
            "tcp://psu.lab:5025",
            "tcp://[::1]:23",
            "serial:///dev/a b",
            "mqtt://hub:1883",
            "GPIB0::24::INSTR",
            "tango://db:10000/a/b/c#dbase=no",
            "serial:///dev/bus?address=B",
            "tcp://gpib.lab:1234?gpib=5",
        ] {
            assert_eq!(text.parse::<Address>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn an_incomplete_address_is_refused() {
        for text in [
            "/dev/ttyUSB0",
            "serial://dev/ttyUSB0",
            "tcp://psu",
            "tcp://:5025",
            "tcp://psu:70000",
            "tango://lab:hunter2@db:10000/a/b/c",
            "tcp://gpib.lab:1234?gpib=31",
            "serial:///dev/bus?address=A;B",
            "tcp://psu:1?key=hunter2",
            "http://lab:hunter2@psu",
            "http://psu/?key=hunter2",
        ] {
            let refusal = text.parse::<Address>().unwrap_err().to_string();
            assert!(!refusal.contains("hunter2"), "{refusal}");
        }
    }
}
