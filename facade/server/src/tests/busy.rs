//! A stop does not wait for other callers' processor work.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::lab::{Lab, PSU};
use super::server::{Server, request};
use crate::dispatch::Dispatcher;
use fabric_facade::limits::MAX_BATCH;
use fabric_facade::rpc::STOP_METHOD;

/// Only a failing test waits so long.
const GIVE_UP: Duration = Duration::from_secs(20);

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_stop_is_served_while_another_call_keeps_a_thread() {
    let server = Server::start().await;
    // The server asks for its role as it starts too, and that must not be the call that is held.
    server.user("viewer").ok("mhs.hello", json!({})).await;
    let ((began, has_begun), (release, released)) = (mpsc::channel(), mpsc::channel());
    let released = Mutex::new(released);
    let compute = move || {
        began.send("began").unwrap();
        let waited = released.lock().recv_timeout(GIVE_UP);
        began.send(waited.unwrap_or("gave up")).unwrap();
    };
    (server.lab).arrange(|state| state.during_hello = Some(Arc::new(compute)));
    let (viewer, agent) = (server.user("viewer"), server.user("agent"));
    // Naming a device does not make it the work of one device.
    let params = json!({"device_id": PSU});
    let hello = tokio::spawn(async move { viewer.ok("mhs.hello", params).await });
    assert_eq!(has_begun.recv(), Ok("began"));

    agent.ok(STOP_METHOD, json!({"device_id": PSU})).await;
    release.send("outlasted the stop").unwrap();
    assert_eq!(has_begun.recv(), Ok("outlasted the stop"));
    hello.await.unwrap();
}

#[tokio::test]
async fn a_stop_overtakes_another_callers_batch_even_on_one_thread() {
    let (lab, hellos) = (Lab::new(), Arc::new(AtomicUsize::new(0)));
    let counted = hellos.clone();
    let count = move || _ = counted.fetch_add(1, Ordering::Relaxed);
    lab.arrange(|state| state.during_hello = Some(Arc::new(count)));
    let dispatcher = Dispatcher::new(lab.clone(), &[]);
    let hellos_after = async |token, message: Value| {
        let arrival = dispatcher.identify(token, Instant::now()).await;
        let (arrival, text) = (arrival.unwrap(), message.to_string());
        dispatcher.answer(&arrival, text.as_bytes()).await.unwrap();
        hellos.load(Ordering::Relaxed)
    };
    let batch = vec![request("mhs.hello", json!({})); MAX_BATCH];
    let served = tokio::join!(
        biased;
        hellos_after("viewer", batch.into()),
        hellos_after("agent", request(STOP_METHOD, json!({"device_id": PSU}))),
    );
    assert_eq!((served, lab.take_stops().len()), ((MAX_BATCH, 1), 1));
}
