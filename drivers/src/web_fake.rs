//! A scripted HTTP server, for tests.

use std::sync::Arc;

use futures::future::BoxFuture;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use crate::Address;

/// From a request's head, in lower case, and its body, to the body of a 200.
pub trait Script: Fn(String, String) -> BoxFuture<'static, String> + Send + Sync + 'static {}
impl<F: Fn(String, String) -> BoxFuture<'static, String> + Send + Sync + 'static> Script for F {}

pub async fn serve(script: impl Script) -> (Address, AbortOnDropHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    let script = Arc::new(script);
    let serving = tokio::spawn(async move {
        let mut requests = JoinSet::new();
        while let Ok((stream, _)) = listener.accept().await {
            requests.spawn(answer(stream, script.clone()));
        }
    });
    (address.parse().unwrap(), AbortOnDropHandle::new(serving))
}

async fn answer(stream: TcpStream, script: Arc<impl Script>) -> std::io::Result<()> {
    let (mut stream, mut head) = (BufReader::new(stream), String::new());
    while stream.read_line(&mut head).await? > "\r\n".len() {}
    // Like an embedded server, it knows this header in one spelling.
    let length = head
        .lines()
        .find_map(|it| it.strip_prefix("Content-Length: "));
    let mut body = vec![0; length.map_or(0, |it| it.parse().unwrap())];
    stream.read_exact(&mut body).await?;
    let reply = script(head.to_lowercase(), String::from_utf8(body).unwrap()).await;
    let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", reply.len());
    stream.write_all((head + &reply).as_bytes()).await
}
