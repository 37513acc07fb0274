//! What holds an instrument back follows it to a new name.

use fabric_proto::bench::{BenchCall, Command};
use fabric_proto::orders::Orders;
use fabric_schemas::custody::{Custody, Tag};
use fabric_schemas::receipt::{Receipt, Status};
use fabric_schemas::{Code, Timestamp};
use serde_json::json;

use super::instrument::Next;
use super::orders::{free, tell};
use super::rig::*;

async fn refusal(rig: &Rig, volume: f64) -> fabric_schemas::MhsError {
    rig.send(&rig.dose(volume)).await.error.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_latch_a_lockout_a_budget_and_an_unknown_outcome_follow_the_instrument() {
    for by_reload in [false, true] {
        let rig = Rig::new(|device| {
            let budget = json!({ "volume": { "max": 50, "per": "rolling_24h" } });
            device["safety"]["envelope"][DOSE] = budget;
        })
        .await;
        let lost = rig.dose(40.0);
        rig.instrument.next(Next::ActsUnheard);
        assert_eq!(rig.send(&lost).await.status, Status::Unknown);
        let lockouts = vec![Tag {
            by: operator().id,
            at: Timestamp::now(),
            reason: serde_json::from_value("a leak".into()).unwrap(),
        }];
        let custody = [(
            rig.device_id(),
            Custody {
                lockouts,
                ..Custody::default()
            },
        )]
        .into();
        tell(&rig, Orders { custody, ..free(1) }).await;
        rig.stop().await;

        let rig = match by_reload {
            false => rig.renamed("pump2").await,
            true => {
                let renamed = fitting("pump2", rig.instrument.clone(), true);
                rig.bench.refit(vec![renamed]).await.unwrap();
                rig.renamed("pump2").await
            }
        };
        assert_eq!(refusal(&rig, 1.0).await.code, Code::EstopEngaged);
        assert_eq!(verdict(&rig.reset().await), COMPLETED);

        // Orders that do not know of the new name yet lift nothing.
        tell(&rig, free(2)).await;
        assert!(refusal(&rig, 1.0).await.has_reason("locked_out"));
        let device = rig.bench.device(&rig.device_id()).unwrap();
        let handover = device.live().ledger.standing.custody.handover;
        let custody = [(
            rig.device_id(),
            Custody {
                handover,
                ..Custody::default()
            },
        )]
        .into();
        tell(&rig, Orders { custody, ..free(3) }).await;

        assert_eq!(refusal(&rig, 20.0).await.code, Code::CumulativeLimit);
        assert!(refusal(&rig, 1.0).await.has_reason("outcome_unresolved"));
        let again = Command {
            device_id: rig.device_id(),
            ..lost.clone()
        };
        assert!(rig.send(&again).await.replayed);
        eventually(async || {
            let listed: Vec<Receipt> = rig.ask(BenchCall::ListUnsettled).await.unwrap();
            listed[0].device_id == rig.device_id()
        })
        .await;
        let resolve = BenchCall::Resolve {
            command: rig.about(&lost, operator()),
            applied: true,
            reason: "the vial is full".into(),
        };
        rig.receipt(resolve, within(PATIENCE)).await.unwrap();
        assert_eq!(verdict(&rig.send(&rig.dose(1.0)).await), COMPLETED);
        assert_eq!(rig.instrument.actuations(), 2);
    }
}
