//! Runs futures on one thread and on virtual time. The seed decides which ready task goes next.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::{Duration, Instant};

use fastrand::Rng;
use futures::future::{Either, LocalBoxFuture, poll_fn, select};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// What one poll of a task takes, so that no two things happen at the same moment.
const STEP: Duration = Duration::from_micros(1);
/// The future that [`Executor::block_on`] was given.
const MAIN: TaskId = 0;

type TaskId = u64;
type Ready = Arc<Mutex<Vec<TaskId>>>;

struct Task {
    future: LocalBoxFuture<'static, ()>,
    process: Process,
    waker: Waker,
}

struct Wakeup(TaskId, Ready);

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.1.lock().push(self.0);
    }
}

pub struct Executor {
    began: Instant,
    now: Cell<Instant>,
    rng: RefCell<Rng>,
    tasks: RefCell<BTreeMap<TaskId, Task>>,
    ready: Ready,
    timers: RefCell<BTreeMap<(Instant, u64), Waker>>,
    last_serial: Cell<u64>,
    panics: RefCell<Vec<String>>,
}

impl Executor {
    pub fn new(rng: Rng) -> Rc<Self> {
        // Only differences from it are ever seen.
        let began = Instant::now();
        Rc::new(Self {
            began,
            now: Cell::new(began),
            rng: RefCell::new(rng),
            tasks: RefCell::default(),
            ready: Ready::default(),
            timers: RefCell::default(),
            last_serial: Cell::new(MAIN),
            panics: RefCell::default(),
        })
    }

    pub fn now(&self) -> Instant {
        self.now.get()
    }

    pub fn elapsed(&self) -> Duration {
        self.now() - self.began
    }

    pub fn rng(&self) -> RefMut<'_, Rng> {
        self.rng.borrow_mut()
    }

    /// The message of each panic that has ended a process.
    pub fn panics(&self) -> Vec<String> {
        self.panics.borrow().clone()
    }

    /// A number that is never given twice.
    pub fn serial(&self) -> u64 {
        self.last_serial.update(|last| last + 1);
        self.last_serial.get()
    }

    /// Mostly up to `usual`. One time in fifty it is up to thirty times that.
    pub fn latency(&self, usual: Duration) -> Duration {
        let mut rng = self.rng();
        let spread = if rng.u8(..50) == 0 { 30.0 } else { 1.0 };
        usual.mul_f64(spread * rng.f64())
    }

    pub async fn sleep(&self, length: Duration) {
        self.sleep_until(self.now() + length).await;
    }

    pub async fn sleep_until(&self, at: Instant) {
        let timer = Timer(self, (at, self.serial()));
        poll_fn(|context| {
            if self.now() >= at {
                return Poll::Ready(());
            }
            let waker = context.waker().clone();
            self.timers.borrow_mut().insert(timer.1, waker);
            Poll::Pending
        })
        .await;
    }

    /// None once `deadline` has come. `work` is then not polled again.
    pub async fn timeout_at<T>(
        &self,
        deadline: Instant,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        match select(pin!(self.sleep_until(deadline)), pin!(work)).await {
            Either::Left(_) => None,
            Either::Right((done, _)) => Some(done),
        }
    }

    /// Runs every task until `main` ends, and then drops them all.
    pub fn block_on<T>(&self, main: impl Future<Output = T>) -> T {
        let mut main = pin!(main);
        let waker = self.waker(MAIN);
        waker.wake_by_ref();
        loop {
            let id = self.next_ready();
            if id != MAIN {
                self.poll(id);
            } else if let Poll::Ready(done) = main.as_mut().poll(&mut Context::from_waker(&waker)) {
                drop(self.tasks.take());
                return done;
            }
        }
    }

    fn waker(&self, id: TaskId) -> Waker {
        Arc::new(Wakeup(id, self.ready.clone())).into()
    }

    /// Moves time on by a step or, if nothing is ready, to the next timer.
    fn next_ready(&self) -> TaskId {
        let mut timers = self.timers.borrow_mut();
        self.now.update(|now| now + STEP);
        if self.ready.lock().is_empty() {
            let ((next, _), _) = timers.first_key_value().expect("something is waited for");
            self.now.set(self.now().max(*next));
        }
        while let Some(due) = timers.first_entry().filter(|it| it.key().0 <= self.now()) {
            due.remove().wake();
        }
        let mut ready = self.ready.lock();
        let chosen = self.rng().usize(..ready.len());
        ready.swap_remove(chosen)
    }

    fn poll(&self, id: TaskId) {
        let Some(mut task) = self.tasks.borrow_mut().remove(&id) else {
            return;
        };
        let is_over = task.process.may_step(&task.waker) && self.step(&mut task);
        if !is_over && !task.process.is_dead() {
            self.tasks.borrow_mut().insert(id, task);
        }
    }

    /// Whether the task is over. A panic ends only its process, so that the run leaves a history.
    fn step(&self, task: &mut Task) -> bool {
        let context = &mut Context::from_waker(&task.waker);
        let poll = AssertUnwindSafe(|| task.future.as_mut().poll(context).is_ready());
        catch_unwind(poll).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied());
            let (name, text) = (&task.process.0.name, text.unwrap_or_default());
            self.panics
                .borrow_mut()
                .push(format!("{name} panicked: {text}"));
            task.process.kill();
            true
        })
    }
}

/// Takes its entry out of the timers when the sleep is over or given up.
struct Timer<'a>(&'a Executor, (Instant, u64));

impl Drop for Timer<'_> {
    fn drop(&mut self) {
        self.0.timers.borrow_mut().remove(&self.1);
    }
}

/// Tasks that are frozen together and die together.
#[derive(Clone)]
pub struct Process(Rc<Life>);

struct Life {
    name: String,
    executor: Rc<Executor>,
    ended: CancellationToken,
    /// While it is frozen: the tasks that have become ready meanwhile.
    frozen: RefCell<Option<Vec<Waker>>>,
    steps_left: Cell<Option<u32>>,
}

impl Process {
    pub fn new(executor: &Rc<Executor>, name: impl ToString) -> Self {
        Self(Rc::new(Life {
            name: name.to_string(),
            executor: executor.clone(),
            ended: CancellationToken::new(),
            frozen: RefCell::default(),
            steps_left: Cell::default(),
        }))
    }

    pub fn spawn(&self, future: impl Future<Output = ()> + 'static) {
        let executor = &self.0.executor;
        let id = executor.serial();
        let task = Task {
            future: Box::pin(future),
            process: self.clone(),
            waker: executor.waker(id),
        };
        task.waker.wake_by_ref();
        executor.tasks.borrow_mut().insert(id, task);
    }

    pub fn kill(&self) {
        self.0.ended.cancel();
        let is_dead = |_: &TaskId, task: &mut Task| task.process.is_dead();
        let tasks = &self.0.executor.tasks;
        let dead: Vec<_> = tasks.borrow_mut().extract_if(.., is_dead).collect();
        drop(dead);
    }

    /// It dies just before that many more steps of its tasks, whatever they are doing.
    pub fn crash_after(&self, steps: Option<u32>) {
        self.0.steps_left.set(steps);
    }

    pub fn freeze(&self) {
        self.0.frozen.borrow_mut().get_or_insert_default();
    }

    pub fn thaw(&self) {
        self.0
            .frozen
            .take()
            .into_iter()
            .flatten()
            .for_each(Waker::wake);
    }

    pub fn is_dead(&self) -> bool {
        self.0.ended.is_cancelled()
    }

    pub fn is_running(&self) -> bool {
        !self.is_dead() && self.0.frozen.borrow().is_none()
    }

    pub async fn ended(&self) {
        self.0.ended.cancelled().await;
    }

    fn may_step(&self, task: &Waker) -> bool {
        if let Some(waiting) = &mut *self.0.frozen.borrow_mut() {
            waiting.push(task.clone());
            return false;
        }
        match self.0.steps_left.get() {
            Some(0) => self.kill(),
            left => self.0.steps_left.set(left.map(|steps| steps - 1)),
        }
        !self.is_dead()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_ends_its_process_and_no_other() {
        let executor = Executor::new(Rng::with_seed(1));
        let [faulty, sound] = ["b1", "b2"].map(|name| Process::new(&executor, name));
        faulty.spawn(async { panic!("a broken invariant") });
        executor.block_on(faulty.ended());
        assert!(sound.is_running());
        assert_eq!(executor.panics(), ["b1 panicked: a broken invariant"]);
    }
}
