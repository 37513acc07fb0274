//! The record is told which libraries a device's adapter has loaded.

use serde_json::json;

use crate::context::Context;
use crate::device::Device;
use crate::journal::{Entry, Filing};

const LIBRARIES_LOADED: &str = "x-cap.labfabric.libraries_loaded.v1";

/// It follows the receipt that holds the device's configuration.
pub fn record(device: &mut Device, cx: &mut Context) {
    let Some(software) = device.unrecorded_software.take() else {
        return;
    };
    let mut receipt = device.own_receipt(LIBRARIES_LOADED, json!({}), cx);
    receipt.output = Some(software);
    receipt.state_revision_before = Some(device.record.revision);
    receipt.state_revision_after = Some(device.record.revision);
    let entry = Entry::receipt(receipt, Filing::Note);
    device.record.save(entry, cx);
}
