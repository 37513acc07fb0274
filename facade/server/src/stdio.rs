//! The stdio binding (TPT-004 to TPT-009): lines of JSON-RPC, passed on to a facility.

mod relay;

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use self::relay::Relay;
use crate::duplex::Duplex;
use fabric_facade::client::Client;
use fabric_facade::limits::MAX_REQUEST_BYTES;
use fabric_facade::rpc::too_large;

/// How long after the end of the input the calls so far may go on, before they are cancelled.
const GRACE: Duration = Duration::from_secs(5);
/// How long cancelled calls have to answer.
const LAST_ANSWERS: Duration = Duration::from_secs(10);

/// Serves until `input` ends, `output` breaks or `interrupted` returns. It then abandons the
/// sessions that were left open through it, which takes their work and outputs to the safe state.
pub async fn serve(
    client: Client,
    input: impl AsyncRead + Unpin,
    output: impl AsyncWrite + Unpin + Send + 'static,
    interrupted: impl Future<Output = ()>,
) {
    let relay = Arc::new(Relay::new(client));
    let (mut duplex, unsent) = Duplex::new(relay.clone());
    let unheard = CancellationToken::new();
    let guard = unheard.clone().drop_guard();
    let writer = tokio::spawn(async move {
        let _guard = guard;
        if let Err(error) = write(unsent, output).await {
            tracing::warn!(%error, "stdout cannot be written");
        }
    });
    let served = async {
        if let Err(error) = read(input, &mut duplex).await {
            tracing::warn!(%error, "stdin cannot be read");
        }
        let _ = timeout(GRACE, duplex.all_answered()).await;
    };
    // A session may have been opened elsewhere.
    let learning = async {
        relay.learn_stops().await;
        std::future::pending::<Infallible>().await
    };
    tokio::select! {
        never = learning => match never {},
        () = served => {}
        () = interrupted => {}
        () = unheard.cancelled() => {}
    }
    drop(duplex);
    relay.close_sessions().await;
    let _ = timeout(LAST_ANSWERS, writer).await;
    // One may have been opening meanwhile.
    relay.close_sessions().await;
}

async fn read(input: impl AsyncRead + Unpin, duplex: &mut Duplex<Relay>) -> io::Result<()> {
    let (mut input, mut is_skipping) = (BufReader::new(input), false);
    loop {
        let mut line = Vec::new();
        let mut bounded = (&mut input).take(MAX_REQUEST_BYTES as u64 + 1);
        if bounded.read_until(b'\n', &mut line).await? == 0 {
            return Ok(());
        }
        let is_cut = line.pop_if(|last| *last == b'\n').is_none() && line.len() > MAX_REQUEST_BYTES;
        match (is_skipping, is_cut) {
            (false, true) => duplex.refuse(Some(Value::Null), too_large()).await,
            (false, false) if !line.trim_ascii().is_empty() => duplex.accept(line.into()).await,
            _ => {}
        }
        is_skipping = is_cut;
    }
}

async fn write(
    mut unsent: mpsc::Receiver<Bytes>,
    mut output: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    while let Some(message) = unsent.recv().await {
        // In JSON a raw line break can only be white space.
        let line = String::from_utf8_lossy(&message).replace(['\r', '\n'], " ") + "\n";
        output.write_all(line.as_bytes()).await?;
        output.flush().await?;
    }
    Ok(())
}
