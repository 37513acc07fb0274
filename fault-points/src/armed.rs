//! Taking orders from stdin, and carrying them out.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};
use std::{env, process, thread};

use crate::{CrashPoint, EXIT_POWER_CUT, Order, STRUCK, VARIABLE};

static LISTENING: AtomicBool = AtomicBool::new(false);
static CLOCK_OFFSET_MS: AtomicI64 = AtomicI64::new(0);
static CRASH_AT: Mutex<Option<CrashPoint>> = Mutex::new(None);

pub fn listen() {
    let Ok(first) = env::var(VARIABLE) else {
        return;
    };
    LISTENING.store(true, Ordering::Relaxed);
    obey(&first);
    thread::spawn(|| {
        for line in io::stdin().lines().map_while(Result::ok) {
            obey(&line);
        }
        // Whoever gave the orders is gone, and nobody else would end this process.
        process::exit(1);
    });
}

pub fn is_listening() -> bool {
    LISTENING.load(Ordering::Relaxed)
}

fn obey(line: &str) {
    match line.parse() {
        Ok(Order::Clock(offset_ms)) => CLOCK_OFFSET_MS.store(offset_ms, Ordering::Relaxed),
        Ok(Order::Crash(point)) => *lock(&CRASH_AT) = point,
        Ok(Order::PowerCut) => cut_power(Order::PowerCut),
        #[cfg(feature = "database")]
        Ok(Order::Disk(state)) => crate::disk::set(state),
        #[cfg(feature = "database")]
        Ok(Order::Tear) => crate::disk::tear_next(),
        _ => {
            say(&format!("{VARIABLE}: cannot obey {line:?}"));
            process::exit(1);
        }
    }
}

pub fn reach(point: CrashPoint) {
    if is_listening() && *lock(&CRASH_AT) == Some(point) {
        cut_power(Order::Crash(Some(point)));
    }
}

pub fn shift(now: SystemTime) -> SystemTime {
    let offset_ms = CLOCK_OFFSET_MS.load(Ordering::Relaxed);
    let by = Duration::from_millis(offset_ms.unsigned_abs());
    if offset_ms < 0 { now - by } else { now + by }
}

fn cut_power(cause: Order) -> ! {
    // Held to the end, so that no other thread gets a write or a sync through.
    #[cfg(feature = "database")]
    let _dead = crate::disk::drop_unsynced();
    report(cause);
    process::exit(EXIT_POWER_CUT)
}

pub fn report(order: Order) {
    say(&format!("{STRUCK}{order}"));
}

/// In one write, so that no line of the log can land inside it.
fn say(line: &str) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
