//! What holds an instrument back follows it to a new name.

use fabric_proto::bench::{BenchCall, Command};
use fabric_proto::orders::Orders;
use fabric_schemas::custody::{DeviceControls, OperatorNote};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, Timestamp};
use serde_json::json;

use super::instrument::Next;
use super::orders::{free, tell};
use super::rig::*;
use crate::event::{Event, Recovery};

fn refusal(rig: &Rig, volume: f64) -> fabric_schemas::MhsError {
    rig.send(&rig.dose(volume)).error.unwrap()
}

#[test]
fn a_latch_a_lockout_a_budget_and_an_unknown_outcome_follow_the_instrument() {
    for by_reload in [false, true] {
        let rig = Rig::new(|device| {
            let budget = json!({ "volume": { "max": 50, "per": "rolling_24h" } });
            device["safety"]["envelope"][DOSE] = budget;
        });
        let lost = rig.dose(40.0);
        rig.instrument.next(Next::ActsUnheard);
        assert_eq!(rig.send(&lost).status, Status::Unknown);
        let lockouts = vec![OperatorNote {
            by: operator().id,
            at: Timestamp::default(),
            reason: serde_json::from_value("a leak".into()).unwrap(),
        }];
        let custody = [(
            rig.device_id(),
            DeviceControls {
                lockouts,
                ..DeviceControls::default()
            },
        )]
        .into();
        tell(&rig, Orders { custody, ..free(1) });
        rig.stop();

        let rig = match by_reload {
            false => rig.renamed("pump2"),
            true => {
                let renamed = config("pump2", rig.instrument.description.clone());
                rig.reconfigure(vec![renamed]).unwrap();
                rig.renamed("pump2")
            }
        };
        let listed: Vec<Receipt> = rig.ask(BenchCall::ListUnsettled).unwrap();
        assert_eq!(listed[0].device_id, rig.device_id());
        assert_eq!(refusal(&rig, 1.0).code, Code::EstopEngaged);
        assert_eq!(verdict(&rig.reset()), COMPLETED);

        // Orders that do not know of the new name yet lift nothing.
        tell(&rig, free(2));
        assert!(refusal(&rig, 1.0).has_reason("locked_out"));
        let handover = rig.ledger().0.standing.custody.handover;
        let custody = [(
            rig.device_id(),
            DeviceControls {
                handover,
                ..DeviceControls::default()
            },
        )]
        .into();
        tell(&rig, Orders { custody, ..free(3) });

        assert_eq!(refusal(&rig, 20.0).code, Code::CumulativeLimit);
        assert!(refusal(&rig, 1.0).has_reason("outcome_unresolved"));
        let again = Command {
            device_id: rig.device_id(),
            ..lost.clone()
        };
        assert!(rig.send(&again).replayed);
        let resolve = BenchCall::Resolve {
            command: rig.about(&lost, operator()),
            applied: true,
            reason: "the vial is full".into(),
        };
        rig.receipt(resolve, within(PATIENCE)).unwrap();
        assert_eq!(verdict(&rig.send(&rig.dose(1.0))), COMPLETED);
        assert_eq!(rig.instrument.actuations(), 2);
    }
}

#[test]
fn a_recovery_counts_what_the_instrument_did_under_its_former_name() {
    let rig = Rig::new(|device| {
        let budget = json!({ "volume": { "max": 50, "per": "rolling_24h" } });
        device["safety"]["envelope"][DOSE] = budget;
    });
    let dose = rig.send(&rig.dose(20.0));
    let rig = rig.renamed("pump2");

    // The receipts show one more dose than the ledger remembers.
    let ended_at = dose.accepted_at;
    let receipts = vec![dose.clone(), dose];
    rig.submit(Event::Recovery(Recovery::Receipts { receipts, ended_at }));
    rig.submit(Event::Recovery(Recovery::Recounted));
    assert_eq!(rig.status().cumulative[0].used, 40.0);
}
