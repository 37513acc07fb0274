//! Keeps long computations off the runtime's threads, which must be free to serve a stop.
//!
//! A stop skips every queue of ours, but it still needs one of those threads to read it, send it
//! on and answer it. A thread that is listing a thousand devices does none of that.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::LazyLock;
use std::task::{Context, Poll};
use std::thread::available_parallelism;

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

/// For routes and tools. They may call a dispatcher, so they cannot share its threads.
pub static OUTSIDE_DISPATCH: LazyLock<Offload> = LazyLock::new(Offload::default);

/// The threads that may compute at once: one for each core but one.
pub struct Offload(Semaphore);

impl Default for Offload {
    fn default() -> Self {
        let cores = available_parallelism().map_or(1, usize::from);
        Self(Semaphore::new((cores - 1).max(1)))
    }
}

impl Offload {
    /// Computes on this thread, after the runtime has handed its other tasks to another.
    pub async fn compute<T>(&self, work: impl FnOnce() -> T) -> T {
        let _thread = self.0.acquire().await;
        match Handle::current().runtime_flavor() {
            RuntimeFlavor::MultiThread => block_in_place(work),
            _ => work(),
        }
    }

    /// Runs `work`, which takes one of the threads only while it computes, and not while it waits.
    /// `work` must not use the same [`Offload`]: it would wait for itself.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            let waker = poll_fn(|context| Poll::Ready(context.waker().clone())).await;
            let step = || work.as_mut().poll(&mut Context::from_waker(&waker));
            match self.compute(step).await {
                Poll::Ready(output) => return output,
                Poll::Pending => futures::pending!(),
            }
        }
    }
}
