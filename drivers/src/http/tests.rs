use std::sync::Arc;

use fabric_schemas::manifest::Mode;
use fabric_source::Source;
use futures::FutureExt;
use parking_lot::Mutex;

use crate::{DriverError, Profile, web_fake};

const PROPERTY: &str = "property = [{ name = 'level', unit = 'V', wire.query = '/level' }]";
const IDENTITY: &str = "identity = { query = '/name', contains = 'ACME' }";

/// Stops an instrument whose server answers `page` to everything. Returns the requests' heads.
async fn stop(http: &str, resource: &str, page: &str) -> (Result<(), DriverError>, Vec<String>) {
    let heads = Arc::new(Mutex::new(Vec::new()));
    let (log, page) = (heads.clone(), page.to_owned());
    let (address, _server) = web_fake::serve(move |head, _| {
        log.lock().push(head);
        std::future::ready(page.clone()).boxed()
    })
    .await;
    let text = format!(
        "version = 1\nname = 'heater'\ntitle = 'Heater'\nrisk = 'R1'\n\
         [http]\ntimeout_ms = 120000\n{http}\n\
         [[resource]]\nname = 'main'\nkind = 'thermal.zone'\n{resource}\n\
         action = [{{ capability = 'x-cap.lab.heat.v1', wire.send = ['POST /on'] }}]\n\
         [stop]\nsafe_state = 'Off.'\nwire.send = ['POST /off']"
    );
    let profile = Profile::parse(&Source::new("heater.toml", &text)).unwrap();
    let stopped = profile
        .driver(address, Mode::Hardware)
        .unwrap()
        .stop()
        .await;
    (stopped, heads.lock().clone())
}

#[tokio::test]
async fn a_post_with_no_body_states_its_length_and_no_reading_comes_from_a_cache() {
    let (stopped, heads) = stop("", PROPERTY, "0").await;
    assert_eq!(stopped, Ok(()));
    assert!(heads[0].starts_with("post /off"), "{heads:?}");
    assert!(heads[0].contains("\r\ncontent-length: 0\r\n"), "{heads:?}");
    assert!(heads[1].contains("cache-control: no-cache"), "{heads:?}");
}

#[tokio::test]
async fn a_server_that_accepts_anything_does_not_confirm_a_stop() {
    let (stopped, _) = stop("", PROPERTY, "<h1>Queued</h1>").await;
    assert!(matches!(stopped, Err(DriverError::Unknown(_))));
}

#[tokio::test]
async fn with_nothing_else_to_read_the_identity_is_asked_after_a_stop() {
    let (stopped, heads) = stop(IDENTITY, "", "ACME").await;
    assert_eq!(stopped, Ok(()));
    let [.., sent, last] = &heads[..] else {
        panic!("{heads:?}")
    };
    assert!(sent.starts_with("post /off") && last.starts_with("get /name"));
}

#[tokio::test]
async fn a_server_that_knows_one_spelling_of_content_length_gets_the_body() {
    let bodies = Arc::new(Mutex::new(Vec::new()));
    let log = bodies.clone();
    let (address, _server) = web_fake::serve(move |_, body| {
        log.lock().push(body);
        std::future::ready("0".to_owned()).boxed()
    })
    .await;
    let text = "version = 1\nname = 'heater'\ntitle = 'Heater'\nrisk = 'R1'\n\
                http.timeout_ms = 120000\n\
                stop = { safe_state = 'Off.', wire.send = ['POST /off'] }\n\
                [[resource]]\nname = 'main'\nkind = 'thermal.zone'\n\
                [[resource.property]]\nname = 'on'\ntype = 'boolean'\n\
                wire = { query = '/on', set = 'PUT /on' }";
    let profile = Profile::parse(&Source::new("heater.toml", text)).unwrap();
    let rig = crate::rig::Rig::new(profile.driver(address, Mode::Hardware).unwrap());
    rig.write(serde_json::json!({"on": true})).await.unwrap();
    assert_eq!(*bodies.lock(), ["true"]);
}
