//! Turns at one connection: first come, first served, except that a stop goes ahead of all.

use tokio::sync::{Mutex, MutexGuard, watch};

pub struct Turns<T> {
    connection: Mutex<T>,
    stops: watch::Sender<Stops>,
}

#[derive(Clone, Copy, Default)]
struct Stops {
    begun: Epoch,
    unfinished: usize,
}

/// How many stops have begun.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Epoch(u64);

/// Keeps everything but stops away from the connection while it lives.
pub struct StopPriority<'a>(&'a watch::Sender<Stops>);

impl Drop for StopPriority<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|stops| stops.unfinished -= 1);
    }
}

impl<T> Turns<T> {
    pub fn new(connection: T) -> Self {
        Self {
            connection: Mutex::new(connection),
            stops: watch::Sender::default(),
        }
    }

    pub fn epoch(&self) -> Epoch {
        self.stops.borrow().begun
    }

    /// Runs `work` unless a stop has begun since `epoch`, and drops it when one does.
    /// Whoever takes a turn must do so inside this, or a stop would wait for them.
    pub async fn until_stop<R>(&self, epoch: Epoch, work: impl Future<Output = R>) -> Option<R> {
        tokio::select! {
            biased;
            () = self.when(|stops| stops.begun != epoch) => None,
            result = work => Some(result),
        }
    }

    pub async fn take(&self) -> MutexGuard<'_, T> {
        self.when(|stops| stops.unfinished == 0).await;
        self.connection.lock().await
    }

    /// The connection, unless somebody is using it.
    pub fn peek(&self) -> Option<MutexGuard<'_, T>> {
        self.connection.try_lock().ok()
    }

    /// Takes the connection for a stop, from whoever has it or waits for it.
    pub async fn take_for_stop(&self) -> (MutexGuard<'_, T>, StopPriority<'_>) {
        self.stops.send_modify(|stops| {
            stops.begun.0 += 1;
            stops.unfinished += 1;
        });
        let precedence = StopPriority(&self.stops);
        (self.connection.lock().await, precedence)
    }

    async fn when(&self, condition: impl FnMut(&Stops) -> bool) {
        // The sender is ours, so the channel cannot close.
        let _ = self.stops.subscribe().wait_for(condition).await;
    }
}
