//! `labfabric demo`: a tour of a real facility, which checks each thing that it says.

mod caller;

use std::fs::{self, File};
use std::io::BufReader;

use anyhow::{Context, bail, ensure};
use fabric_evidence::{Verified, Verifier, read_pages};
use fabric_facade::methods::GetStatus;
use fabric_schemas::receipt::{Receipt, Status, Verification};
use fabric_schemas::{Code, CommandId, MhsError, ReceiptId, SAFETY_NOTICE};
use fabric_up::{Facility, Readers, Spec, founding, retry};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use self::caller::Caller;
use crate::Interrupted;
use crate::shell::{self, say};

const EVIDENCE_FILE: &str = "evidence.jsonl";
const WRITES_ACROSS_THE_KILL: u32 = 40;

pub async fn run(cancel: CancellationToken) -> anyhow::Result<()> {
    say(SAFETY_NOTICE);
    let folder = tempfile::tempdir().context("cannot create a temporary folder")?;
    let spec = Spec {
        dir: folder.path().to_owned(),
        ..Default::default()
    };
    let mut facility = Facility::open(&spec).await?;
    let outcome = tokio::select! {
        biased;
        () = cancel.cancelled() => Err(Interrupted.into()),
        outcome = tour(&mut facility) => outcome,
    };
    facility.stop().await;
    outcome?;
    let next = shell::command(&["up", "--dir", "lab"]);
    say(format_args!(
        "\nEvery step did what it said. For a facility that stays up, and a link to its console:\n\n  {next}"
    ));
    Ok(())
}

async fn tour(facility: &mut Facility) -> anyhow::Result<()> {
    say("\n1. Starting three control members and three benches, each a process of its own.");
    facility.start().await?;
    let agent = Caller::open(facility.client(founding::AGENT_TOKEN)?).await?;
    let operator = Caller::open(facility.client(founding::OPERATOR_TOKEN)?).await?;
    for bench in operator.client.send(GetStatus {}).await?.benches {
        ensure!(bench.linked, "{} is not linked", bench.name);
        let (name, devices) = (bench.name, bench.devices.len());
        say(format_args!(
            "   {name} found the members by mDNS, and joined with {devices} simulated devices."
        ));
    }
    let written = write_and_read_back(&agent).await?;
    exceed_a_limit(&agent).await?;
    retry_a_dose(&agent).await?;
    kill_the_leader(facility, &agent).await?;
    stop_and_reset(&agent, &operator).await?;
    audit(facility, &operator, written).await
}

/// Fails the tour unless the receipt is as the tour says.
fn expect(receipt: &Receipt, status: Status, code: Option<Code>) -> anyhow::Result<()> {
    let error = receipt.error.as_ref();
    ensure!(
        receipt.status == status && error.map(|error| &error.code) == code.as_ref(),
        "the receipt of {} should be {status}, but is {}: {}",
        receipt.device_id,
        receipt.status,
        error.map_or("it has no error".to_owned(), MhsError::to_string),
    );
    Ok(())
}

fn expect_refusal(receipt: &Receipt, code: Code) -> anyhow::Result<&MhsError> {
    expect(receipt, Status::Rejected, Some(code))?;
    receipt.error.as_ref().context("a refusal gives no reason")
}

async fn write_and_read_back(agent: &Caller) -> anyhow::Result<ReceiptId> {
    say("\n2. An agent sets b2's power supply to 1.5 V. The bench speaks SCPI to it over TCP.");
    let receipt = agent
        .write("b2/psu", "output", json!({"voltage": 1.5}))
        .await?;
    expect(&receipt, Status::Completed, None)?;
    let is_verified = receipt.vendor.fabric.verification == Some(Verification::Verified);
    ensure!(is_verified, "the voltage was not read back");
    let id = receipt.receipt_id;
    say(format_args!(
        "   Completed, and read back from the instrument: receipt {id}."
    ));
    Ok(id)
}

async fn exceed_a_limit(agent: &Caller) -> anyhow::Result<()> {
    say("\n3. It asks for 48 V.");
    let receipt = agent
        .write("b2/psu", "output", json!({"voltage": 48}))
        .await?;
    let reason = expect_refusal(&receipt, Code::EnvelopeViolation)?;
    say(format_args!("   Rejected: {reason}."));
    let voltage = agent.read("b2/psu", "output", "voltage").await?;
    ensure!(voltage == 1.5, "the supply is at {voltage} V");
    say("   The supply is still at 1.5 V.");
    Ok(())
}

async fn retry_a_dose(agent: &Caller) -> anyhow::Result<()> {
    say("\n4. It has b1's pump dose 100 uL over a serial port, then sends the same command again.");
    let command_id = CommandId::generate();
    let first = agent.dose("b1/pump", 100, command_id).await?;
    expect(&first, Status::Completed, None)?;
    let again = agent.dose("b1/pump", 100, command_id).await?;
    let is_replay = again.replayed && again.receipt_id == first.receipt_id;
    ensure!(is_replay, "the retry got a receipt of its own");
    let doses = agent.read("b1/pump", "pump", "doses").await?;
    ensure!(doses == 1.0, "the pump counts {doses} doses");
    say("   The retry got the first receipt back. The pump itself counts 1 dose.");
    Ok(())
}

async fn kill_the_leader(facility: &mut Facility, agent: &Caller) -> anyhow::Result<()> {
    let leader = async || {
        let status = agent.client.send(GetStatus {}).await?;
        status.leader.context("there is no leader")
    };
    let killed = retry(leader).await?;
    say(format_args!(
        "\n5. The leader, {killed}, is killed in the middle of a run of writes."
    ));
    for value in 1..=WRITES_ACROSS_THE_KILL {
        let write = agent.write("b3/register", "main", json!({"value": value}));
        let receipt = if value == WRITES_ACROSS_THE_KILL / 2 {
            let (receipt, kill) = tokio::join!(write, facility.kill(&killed));
            kill.and(receipt)?
        } else {
            write.await?
        };
        expect(&receipt, Status::Completed, None)?;
    }
    say(format_args!(
        "   All {WRITES_ACROSS_THE_KILL} completed: a command does not wait for an election."
    ));
    let successor = retry(async || {
        let leader = leader().await?;
        ensure!(leader != killed, "nobody has taken over from {killed}");
        Ok(leader)
    });
    say(format_args!("   {} is the new leader.", successor.await?));
    Ok(())
}

async fn stop_and_reset(agent: &Caller, operator: &Caller) -> anyhow::Result<()> {
    say("\n6. The agent stops the whole facility.");
    let stop = agent.stop_everything("the demo's stop").await?;
    expect(&stop, Status::Completed, None)?;
    let devices = stop
        .vendor
        .estop
        .context("the stop lists no devices")?
        .devices;
    let are_safe = devices.iter().all(|device| device.safe_state_achieved);
    ensure!(are_safe, "a device did not reach its safe state");
    say(format_args!(
        "   All {} devices are in their safe state.",
        devices.len()
    ));

    let write = async || {
        agent
            .write("b3/register", "main", json!({"value": 0}))
            .await
    };
    let refused = write().await?;
    let reason = expect_refusal(&refused, Code::EstopEngaged)?;
    say(format_args!("   A write is rejected: {reason}."));
    expect(
        &operator.reset("b3/register").await?,
        Status::Completed,
        None,
    )?;
    expect(&write().await?, Status::Completed, None)?;
    say("   An operator resets that device, and the write completes.");
    Ok(())
}

async fn audit(
    facility: &mut Facility,
    operator: &Caller,
    target: ReceiptId,
) -> anyhow::Result<()> {
    say("\n7. The operator exports the evidence, and the facility is shut down.");
    let evidence = retry(async || operator.export().await).await?;
    facility.stop().await;

    let folder = facility.folder();
    let ca_pem = fs::read_to_string(folder.at(founding::CA_FILE))?;
    let verify = |text: &str| -> anyhow::Result<Result<Verified, MhsError>> {
        folder.write(EVIDENCE_FILE, text, Readers::Owner)?;
        let file = BufReader::new(File::open(folder.at(EVIDENCE_FILE))?);
        let mut verifier = Verifier::new(&ca_pem)?;
        let pages = read_pages(file).try_for_each(|page| verifier.page(&page?));
        Ok(pages.and_then(|()| verifier.finish()))
    };
    let Verified {
        receipts, sealed, ..
    } = verify(&evidence)??;
    say(format_args!(
        "   Offline, with only the CA's certificate: {receipts} receipts hold, \
         under the seals of {} benches.",
        sealed.len()
    ));

    say("\n8. Someone edits the file, so that step 2 seems to have set 2.5 V.");
    let Err(finding) = verify(&evidence.replace(r#""voltage":1.5"#, r#""voltage":2.5"#))? else {
        bail!("the edited evidence still verifies");
    };
    let blames_it = finding.details.get("receipt_id") == Some(&json!(target));
    ensure!(blames_it, "the wrong receipt is blamed: {finding}");
    say(format_args!("   Caught: {finding}."));
    Ok(())
}
