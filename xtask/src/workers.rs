//! Shares jobs out among threads.

use std::{iter, sync::Mutex, thread};

pub fn cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

/// Does `work` on each of `jobs`, `width` at a time, and returns the results in no particular
/// order.
pub fn share<J, R: Send>(
    jobs: impl Iterator<Item = J> + Send,
    width: usize,
    work: impl Fn(J) -> R + Sync,
) -> Vec<R> {
    let queue = Mutex::new(jobs);
    let worker = || iter::from_fn(|| queue.lock().unwrap().next()).map(&work).collect::<Vec<_>>();
    thread::scope(|scope| {
        let workers: Vec<_> = (0..width).map(|_| scope.spawn(worker)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    })
}
