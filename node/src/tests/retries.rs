//! Who may repeat a command id, and what a bench's places are spent on.

use fabric_proto::bench::{Command, MAX_OPEN_COMMANDS};
use fabric_schemas::Code;
use fabric_schemas::principal::{Principal, PrincipalKind};
use fabric_schemas::receipt::Status;

use super::instrument::Next;
use super::rig::{COMPLETED, PATIENCE, Rig, agent, operator, verdict, within};

fn sent_by(rig: &Rig, principal: Principal, command: &Command) -> Command {
    Command {
        by: rig.actor(principal),
        ..command.clone()
    }
}

fn stranger() -> Principal {
    Principal::new("agent:b", PrincipalKind::Agent)
}

#[tokio::test(flavor = "multi_thread")]
async fn another_principals_command_id_neither_acts_nor_shows_its_receipt() {
    let rig = Rig::new(|_| {}).await;
    let dose = rig.dose(5.0);
    let foreign = sent_by(&rig, stranger(), &dose);
    let refused = (Status::Rejected, "MHS.CONFLICT.COMMAND_ID_REUSE");
    let running = rig.start(&dose, Next::Lingers).await;
    assert_eq!(verdict(&rig.send(&foreign).await), refused);
    rig.instrument.finish();
    let first = running.await.unwrap();
    assert_eq!(verdict(&rig.send(&foreign).await), refused);
    for principal in [agent(), operator()] {
        let again = rig.send(&sent_by(&rig, principal, &dose)).await;
        assert_eq!(again.receipt_id, first.receipt_id);
    }
    assert_eq!(rig.instrument.actuations(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_takes_no_place_and_busy_principals_leave_some_to_others() {
    let rig = Rig::new(|_| {}).await;
    let dose = rig.dose(5.0);
    let _running = rig.start(&dose, Next::Lingers).await;
    let capacity = &rig.bench.context.capacity;
    let grab = |who: &str| -> Vec<_> {
        let places = (0..MAX_OPEN_COMMANDS).map_while(|_| capacity.take(who));
        places.collect()
    };
    let _taken = [grab(&agent().id), grab("agent:c")];
    let more = rig.write(1.0);
    let refused = rig.try_send(&more, within(PATIENCE)).await;
    assert_eq!(refused.unwrap_err().code, Code::Overloaded);
    assert!(rig.send(&dose).await.replayed);
    let others = sent_by(&rig, stranger(), &rig.write(1.0));
    assert_eq!(verdict(&rig.send(&others).await), COMPLETED);
}
