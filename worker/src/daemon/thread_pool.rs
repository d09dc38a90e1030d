//! Threads for work that may block, so that the event loop never does.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crossbeam_channel::{Receiver, Sender};
use mio::Waker;

type Task = Box<dyn FnOnce() + Send>;

/// Where results go: a queue, and a way to wake the loop that reads it.
pub struct Mailbox<T> {
    pub sender: Sender<T>,
    pub waker: Waker,
}

impl<T> Mailbox<T> {
    pub fn post(&self, result: T) {
        // Sending and waking fail only when the loop is gone.
        let _ = (self.sender.send(result), self.waker.wake());
    }
}

/// A pool that grows as it is needed.
pub struct ThreadPool<T> {
    mailbox: Arc<Mailbox<T>>,
    tasks: (Sender<Task>, Receiver<Task>),
    unfinished: Arc<AtomicUsize>,
    threads: usize,
    most_threads: usize,
}

impl<T: Send + 'static> ThreadPool<T> {
    pub fn new(mailbox: Arc<Mailbox<T>>, most_threads: usize) -> Self {
        let tasks = crossbeam_channel::unbounded();
        Self { mailbox, tasks, unfinished: Arc::default(), threads: 0, most_threads }
    }

    pub fn run(&mut self, task: impl FnOnce() -> T + Send + 'static) {
        let (mailbox, unfinished) = (self.mailbox.clone(), self.unfinished.clone());
        let task = move || {
            let result = task();
            unfinished.fetch_sub(1, SeqCst);
            mailbox.post(result);
        };
        let all_are_busy = self.unfinished.fetch_add(1, SeqCst) >= self.threads;
        if all_are_busy && self.threads < self.most_threads {
            let tasks = self.tasks.1.clone();
            let thread = std::thread::Builder::new().name("xce-background".into());
            let spawned = thread.spawn(move || tasks.into_iter().for_each(|task| task()));
            self.threads += usize::from(spawned.is_ok());
        }
        match self.threads {
            // If no thread can be started, blocking the loop is better than never running the task.
            0 => task(),
            _ => {
                // The pool holds a receiver, so the queue is never closed.
                let _ = self.tasks.0.send(Box::new(task));
            }
        }
    }
}
