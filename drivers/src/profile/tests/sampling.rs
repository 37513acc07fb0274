//! What a profile's driver asks for a bench's sampler.

use std::collections::BTreeMap;

use fabric_schemas::ResourceId;
use fabric_schemas::manifest::Mode;
use fabric_source::Source;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use super::{NO_TIMEOUT, meter_with, profile_text};
use crate::{Address, Driver, DriverError, Execution, Profile, SampleRead};

const MORE: &str = r#"
[[resource.property]]
name = "errors"
unit = "1"
sample = false
wire.query = "ERR?"

[[resource.property]]
name = "heat"
unit = "Cel"
wire.query = "HEAT?"
"#;

async fn meter() -> (std::sync::Arc<dyn Driver>, TcpListener, SampleRead) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address: Address = format!("tcp://{}", listener.local_addr().unwrap())
        .parse()
        .unwrap();
    let text = profile_text(&[NO_TIMEOUT], &meter_with(MORE));
    let profile = Profile::parse(&Source::new("fake.toml", &text)).unwrap();
    let driver = profile.driver(address, Mode::Hardware).unwrap();
    let description = driver.description();
    let fields = description.sampled_fields(&description.resources[0]);
    let read = SampleRead {
        resource: ResourceId::literal("main"),
        fields: fields.into_values().flatten().collect(),
        exempt: BTreeMap::new(),
    };
    (driver, listener, read)
}

/// Takes one connection, and answers 1 to each of so many queries. `heard` is called before it does.
async fn answer(listener: &TcpListener, queries: usize, heard: impl Fn()) -> Vec<String> {
    let (mut line, mut asked) = (
        BufReader::new(listener.accept().await.unwrap().0),
        Vec::new(),
    );
    for _ in 0..queries {
        let mut query = String::new();
        line.read_line(&mut query).await.unwrap();
        asked.push(query.trim().to_owned());
        heard();
        line.write_all(b"1\n").await.unwrap();
    }
    asked
}

#[tokio::test]
async fn a_sample_leaves_out_a_query_that_has_side_effects() {
    let (driver, listener, read) = meter().await;
    let execution = Execution::unattended();
    let (sample, asked) = tokio::join!(
        driver.sample(&read, &execution),
        answer(&listener, 2, || {})
    );
    assert_eq!(asked, ["LEVEL?", "HEAT?"]);
    assert_eq!(
        json!(sample.unwrap().state),
        json!({"level": 1.0, "heat": 1.0})
    );
}

#[tokio::test]
async fn a_sample_that_must_give_way_ends_after_the_exchange_that_is_under_way() {
    let (driver, listener, read) = meter().await;
    let command_arrives = CancellationToken::new();
    let execution = Execution::new(command_arrives.clone(), drop);
    let instrument = answer(&listener, 1, || command_arrives.cancel());
    let (sample, asked) = tokio::join!(driver.sample(&read, &execution), instrument);
    assert_eq!(asked, ["LEVEL?"]);
    assert_eq!(sample, Err(DriverError::Cancelled));
}

#[tokio::test]
async fn a_failed_sample_keeps_nobody_from_an_instrument_that_has_come_back() {
    let (driver, listener, read) = meter().await;
    let address = listener.local_addr().unwrap();
    drop(listener);
    let failed = driver.sample(&read, &Execution::unattended()).await;
    assert!(
        matches!(failed, Err(DriverError::Unreachable(_))),
        "{failed:?}"
    );
    let listener = TcpListener::bind(address).await.unwrap();
    let instrument = tokio::spawn(async move { answer(&listener, 3, || {}).await });
    assert_eq!(driver.read(&read.resource).await.unwrap().state.len(), 3);
    instrument.await.unwrap();
}
