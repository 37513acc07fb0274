//! What a panic does to a bench.

/// Runs something that the bench cannot do without. After a panic in it, the bench would look alive
/// and carry out no stop. So the process ends, and its next start recovers as from any crash.
pub(crate) fn abort_on_panic<T>(part: &str, run: impl FnOnce() -> T) -> T {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(run)).unwrap_or_else(|_| {
        tracing::error!("{part} has panicked; the process ends, and must be started again");
        std::process::abort()
    })
}
