//! A stream of bytes to an instrument: a TCP connection or a serial port.

use std::io;
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::fcntl::FlockArg;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio_serial::{ClearBuffer, SerialPort, SerialStream};
use tokio_util::either::Either;

use crate::Address;

pub type Port = Either<TcpStream, SerialStream>;

/// A profile's `[serial]`.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SerialSettings {
    #[schemars(range(min = 1))]
    pub baud: u32,
    #[schemars(range(min = 5, max = 8))]
    pub data_bits: u8,
    pub parity: Parity,
    #[schemars(range(min = 1, max = 2))]
    pub stop_bits: u8,
    pub flow_control: FlowControl,
    /// Left as the system sets it, if absent.
    pub dtr: Option<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Parity {
    None,
    Even,
    Odd,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FlowControl {
    None,
    XonXoff,
    RtsCts,
}

impl Default for SerialSettings {
    fn default() -> Self {
        Self {
            baud: 9600,
            data_bits: 8,
            parity: Parity::None,
            stop_bits: 1,
            flow_control: FlowControl::None,
            dtr: None,
        }
    }
}

pub async fn open(
    address: &Address,
    serial: &SerialSettings,
    timeout: Duration,
) -> io::Result<Port> {
    match address {
        Address::Tcp(peer) => {
            let stream = tokio::time::timeout(timeout, TcpStream::connect(peer)).await??;
            stream.set_nodelay(true)?;
            Ok(Either::Left(stream))
        }
        Address::Serial(path) => open_serial(path, serial).map(Either::Right),
        Address::Url(_) | Address::Other(_) | Address::Shared(..) => {
            Err(io::ErrorKind::InvalidInput.into())
        }
    }
}

fn open_serial(path: &str, settings: &SerialSettings) -> io::Result<SerialStream> {
    let unsupported = |()| io::Error::from(io::ErrorKind::InvalidInput);
    let mut builder = tokio_serial::new(path, settings.baud)
        .data_bits(settings.data_bits.try_into().map_err(unsupported)?)
        .stop_bits(settings.stop_bits.try_into().map_err(unsupported)?)
        .parity(match settings.parity {
            Parity::None => tokio_serial::Parity::None,
            Parity::Even => tokio_serial::Parity::Even,
            Parity::Odd => tokio_serial::Parity::Odd,
        })
        .flow_control(match settings.flow_control {
            FlowControl::None => tokio_serial::FlowControl::None,
            FlowControl::XonXoff => tokio_serial::FlowControl::Software,
            FlowControl::RtsCts => tokio_serial::FlowControl::Hardware,
        })
        // On a pty, TIOCEXCL outlives a killed bench and shuts out the next. A lock does not.
        .exclusive(false);
    if let Some(dtr) = settings.dtr {
        builder = builder.dtr_on_open(dtr);
    }
    let taken = || io::Error::other("another device or program has locked the port");
    let stream = SerialStream::open(&builder).map_err(|error| match error.kind() {
        tokio_serial::ErrorKind::NoDevice => taken(),
        _ => error.into(),
    })?;
    #[expect(
        deprecated,
        reason = "`Flock` needs `AsFd`, which `SerialStream` lacks"
    )]
    nix::fcntl::flock(stream.as_raw_fd(), FlockArg::LockExclusiveNonblock).map_err(|_| taken())?;
    stream.clear(ClearBuffer::Input)?;
    Ok(stream)
}

/// Drops what has not left this host, so that no command acts long after it was given up.
/// On TCP this takes effect when the connection closes.
pub fn discard_unsent(port: &Port) {
    // It fails only on a port that is gone, which sends nothing more either.
    let _ = match port {
        Either::Left(stream) => stream.set_zero_linger(),
        Either::Right(stream) => stream.clear(ClearBuffer::Output).map_err(io::Error::from),
    };
}

/// A serial port of this machine.
#[derive(Debug, serde::Serialize)]
pub struct SerialPortEntry {
    pub path: String,
    /// Names that stay the same when the machine restarts.
    pub stable_paths: Vec<String>,
    /// What a USB adapter says of itself.
    pub adapter: Option<String>,
}

/// Lists this machine's serial ports without opening any, because that resets some boards.
pub fn serial_ports() -> io::Result<Vec<SerialPortEntry>> {
    let folders = ["/dev/serial/by-path", "/dev/serial/by-id"].map(std::fs::read_dir);
    let links = folders.into_iter().flatten().flatten().flatten();
    let links: Vec<_> = links.map(|entry| entry.path()).collect();
    let mut ports = tokio_serial::available_ports()?;
    ports.sort_by(|a, b| a.port_name.cmp(&b.port_name));
    let entry = |port: tokio_serial::SerialPortInfo| SerialPortEntry {
        stable_paths: (links.iter())
            .filter(|link| link.canonicalize().is_ok_and(|it| it == *port.port_name))
            .map(|link| link.display().to_string())
            .collect(),
        adapter: match port.port_type {
            tokio_serial::SerialPortType::UsbPort(usb) => {
                let words = [usb.manufacturer, usb.product, usb.serial_number];
                Some(Vec::from_iter(words.into_iter().flatten()).join(" "))
            }
            _ => None,
        },
        path: port.port_name,
    };
    Ok(ports.into_iter().map(entry).collect())
}
