//! What a write has to read of its device, before it acts and afterwards.
//!
//! Each field costs an exchange on the instrument's cable. A write names what it changes, so it
//! asks only for what its checks and its receipt need. An action can change anything, and reads
//! everything.

use fabric_envelope::contract::Checked;
use fabric_schemas::CapabilityId;
use fabric_schemas::manifest::same_value;

use super::job::{Job, setting_of};
use crate::context::{Context, Stamp};
use crate::device::{Device, Fields};
use crate::envelope::{self, Part};

/// A simulation that takes snapshots promises exact hashes, so it is always read whole.
fn is_plain_write(job: &Job, device: &Device) -> bool {
    let fidelity = device.description().fidelity.as_ref();
    job.binding.capability_id == CapabilityId::CONFIGURE
        && !fidelity.is_some_and(|it| it.snapshot_restore)
}

/// Beside the fields of its slew limits and preconditions. None stands for all.
pub fn before(job: &Job, checked: &Checked, device: &Device, cx: &Context) -> Option<Fields> {
    let (binding, known) = (&job.binding, device.instrument.known());
    let is_step = job.part == Part::RampStep;
    let can_carry = job.part == Part::Whole && known.is_complete(device.contract(), cx);
    if !is_plain_write(job, device) || !(is_step || can_carry) {
        return None;
    }
    let mut fields = Fields::default();
    // An output that has tripped refuses the write.
    if is_step || device.ledger().output.on_since.is_some() {
        for (resource, safe) in &device.description().fabric.safe_values {
            fields.add(resource, safe.keys());
        }
    }
    for (resource, field) in envelope::settings_put_to_work(device.contract(), binding, checked) {
        fields.add(resource, [field]);
    }
    // An instrument that is switched off must not be sent a command, whose outcome would then be
    // unknown. Any question shows whether it is there.
    let is_asked = !fields.is_empty() || !device.open[job.id].gates.is_empty();
    // If nothing seems to change, only the instrument can tell whether the revision must advance.
    let differs = |(input, sent): (&String, &serde_json::Value)| {
        let setting = known.carried(&binding.resource, setting_of(binding, input));
        setting.is_some_and(|it| !envelope::may_show(binding, input, sent, it))
    };
    if is_step || !is_asked || !checked.fields().iter().any(differs) {
        fields.add(&binding.resource, settings(job, checked));
    }
    Some(fields)
}

/// For a command that has completed, beside what has been read since it was `answered`. None stands
/// for all.
pub fn after(job: &Job, checked: &Checked, answered: Stamp, device: &Device) -> Option<Fields> {
    if !is_plain_write(job, device) || job.class.long_running {
        return None;
    }
    let (description, known) = (device.description(), device.instrument.known());
    let mut fields = Fields::default();
    let unread = (settings(job, checked))
        .filter(|field| !known.is_read_since(&job.binding.resource, field, answered));
    fields.add(&job.binding.resource, unread);
    // The write may have tripped what is on, or moved a field that only shows what the instrument
    // does. A switch that is off stays off.
    for (id, values) in &description.fabric.safe_values {
        let schema = description.resource(id).map(|it| &it.state_schema);
        let may_have_moved = values.iter().filter(|(field, safe)| {
            let is_switch = schema.is_some_and(|it| it["properties"][*field]["readOnly"] != true);
            let is_off = (known.carried(id, field)).is_some_and(|it| same_value(it, safe));
            !(is_switch && is_off || known.is_read_since(id, field, answered))
        });
        fields.add(id, may_have_moved.map(|(field, _)| field));
    }
    Some(fields)
}

fn settings<'a>(job: &'a Job, checked: &'a Checked) -> impl Iterator<Item = &'a str> {
    let inputs = checked.fields().keys();
    inputs.map(|input| setting_of(&job.binding, input))
}
