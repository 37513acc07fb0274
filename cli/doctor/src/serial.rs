//! A bench's serial ports. None is opened: that resets some boards, and disturbs a running bench.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use fabric_config::BenchConfig;
use fabric_schemas::Name;
use nix::unistd::{AccessFlags, access};

use crate::finding::{Check, Finding};

/// The kernel numbers these in the order in which they appear.
const UNSTABLE_NAMES: [&str; 2] = ["ttyUSB", "ttyACM"];

pub fn check(bench: &BenchConfig) -> Vec<Finding> {
    let mut owners = BTreeMap::new();
    let ports = (bench.devices.iter()).filter_map(|it| Some((&it.name, it.serial_port()?)));
    ports
        .map(|(device, path)| check_port(device, path, &mut owners))
        .collect()
}

/// `owners` holds the devices seen so far, by their port's device number.
fn check_port<'a>(
    device: &'a Name,
    path: &'a str,
    owners: &mut BTreeMap<u64, (&'a Name, &'a str)>,
) -> Finding {
    const FIND_IT: &str = "Plug it in, and correct `address`; `labfabric ports` lists ports.";
    let says = |what: &str| format!("{device}: {path} {what}");
    let port = match fs::metadata(path) {
        Ok(port) if port.file_type().is_char_device() => port,
        Ok(_) => return Check::Serial.problem(says("is not a serial port"), FIND_IT),
        Err(error) => {
            return Check::Serial.problem(says(&format!("cannot be found: {error}")), FIND_IT);
        }
    };
    // Units of one bus name it alike, which the bench's own check of its file allows.
    if let Some((other, _)) = owners
        .insert(port.rdev(), (device, path))
        .filter(|it| it.1 != path)
    {
        let message = says(&format!("is also the port of {other}"));
        return Check::Serial.problem(
            message,
            "Give each device its own `address`, or Modbus units the same one.",
        );
    }
    if access(path, AccessFlags::R_OK | AccessFlags::W_OK).is_err() {
        let remedy = format!(
            "Add the bench's user to the port's group, and log in again: \
             `sudo usermod -aG $(stat -Lc %G {path}) USER`."
        );
        return Check::Serial.problem(says("is closed to this user"), remedy);
    }
    let name = path.rsplit('/').next().unwrap_or_default();
    if UNSTABLE_NAMES.iter().any(|start| name.starts_with(start)) {
        return Check::Serial.warning(
            says("may be another adapter's name after a restart"),
            "Use its name under /dev/serial/by-path in `address`.",
        );
    }
    Check::Serial.ok(says("can be read and written"))
}
