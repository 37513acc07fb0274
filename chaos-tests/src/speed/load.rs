//! The load generator: connections that each send the next request when the last is answered.

use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures::future::try_join_all;
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper::client::conn::http1::{SendRequest, handshake};
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::table::{ms, quantile};
use crate::PATIENCE;

/// One HTTP/1.1 connection, opened when it is first needed and again after a failure.
pub struct Connection {
    address: SocketAddr,
    bearer: Option<String>,
    sender: Option<SendRequest<Full<Bytes>>>,
}

impl Connection {
    pub fn to(address: SocketAddr, token: Option<&str>) -> Self {
        Self {
            address,
            bearer: token.map(|token| format!("Bearer {token}")),
            sender: None,
        }
    }

    /// A POST if there is a body. Any status but 200 is an error.
    pub async fn send(&mut self, path: &str, body: Option<String>) -> anyhow::Result<String> {
        let mut sender = match self.sender.take().filter(|it| !it.is_closed()) {
            Some(sender) => sender,
            None => {
                let socket = TcpStream::connect(self.address).await?;
                socket.set_nodelay(true)?;
                let (sender, driver) = handshake(TokioIo::new(socket)).await?;
                tokio::spawn(driver);
                sender
            }
        };
        let mut request = Request::builder()
            .method(if body.is_some() { "POST" } else { "GET" })
            .uri(path)
            .header(HOST, "localhost")
            .header(CONTENT_TYPE, "application/json");
        if let Some(bearer) = &self.bearer {
            request = request.header(AUTHORIZATION, bearer);
        }
        let request = request.body(Full::from(body.unwrap_or_default()))?;
        sender.ready().await?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        let text = String::from_utf8(body.collect().await?.to_bytes().into())?;
        self.sender = Some(sender);
        ensure!(head.status == 200, "{path}: {}: {text}", head.status);
        Ok(text)
    }
}

/// One connection's work.
pub struct Caller {
    pub connection: Connection,
    pub path: &'static str,
    /// Makes the request with this number.
    pub body: Box<dyn FnMut(u64) -> String>,
    /// What only the answer to a request that succeeded holds.
    pub success: &'static str,
}

impl Caller {
    async fn call(&mut self, number: u64) -> anyhow::Result<()> {
        let body = (self.body)(number);
        let answer = self.connection.send(self.path, Some(body)).await?;
        ensure!(answer.contains(self.success), "{answer}");
        Ok(())
    }

    /// Calls while `goes_on`. Only where there is `patience` may calls fail, or take longer.
    async fn work(
        &mut self,
        goes_on: &impl Fn() -> bool,
        patience: Option<Duration>,
    ) -> anyhow::Result<Vec<(Instant, f64)>> {
        let mut successes = Vec::new();
        for number in (0..).take_while(|_| goes_on()) {
            let began = Instant::now();
            let answer = timeout(patience.unwrap_or(PATIENCE), self.call(number)).await;
            match answer.context("no answer").flatten() {
                Ok(()) => successes.push((Instant::now(), ms(began.elapsed()))),
                Err(error) if patience.is_none() => return Err(error),
                Err(_) => tokio::task::yield_now().await,
            }
        }
        Ok(successes)
    }
}

/// The calls that succeeded: when each was answered, and after how many milliseconds.
pub struct Served {
    began: Instant,
    calls: Vec<(Instant, f64)>,
}

pub async fn drive(
    callers: &mut [Caller],
    goes_on: impl Fn() -> bool,
    patience: Option<Duration>,
) -> anyhow::Result<Served> {
    let began = Instant::now();
    let working = callers.iter_mut().map(|it| it.work(&goes_on, patience));
    let calls = try_join_all(working).await?.concat();
    Ok(Served { began, calls })
}

/// Any call that fails ends the benchmark.
pub async fn drive_for(callers: &mut [Caller], length: Duration) -> anyhow::Result<Served> {
    let began = Instant::now();
    drive(callers, || began.elapsed() < length, None).await
}

impl Served {
    pub fn count(&self) -> usize {
        self.calls.len()
    }

    pub fn latency_ms(&self, share: f64) -> f64 {
        quantile(&Vec::from_iter(self.calls.iter().map(|it| it.1)), share)
    }

    /// Over the time until now, which thus includes whatever was awaited since.
    pub fn per_second(&self) -> f64 {
        self.calls.len() as f64 / self.began.elapsed().as_secs_f64()
    }

    /// For one connection, until now.
    pub fn longest_pause_ms(&self) -> f64 {
        let answered = self.calls.iter().map(|it| it.0);
        let moments = [self.began].into_iter().chain(answered);
        let moments = Vec::from_iter(moments.chain([Instant::now()]));
        let pauses = moments.windows(2).map(|pair| ms(pair[1] - pair[0]));
        pauses.fold(0.0, f64::max)
    }
}
