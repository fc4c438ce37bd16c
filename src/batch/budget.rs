//! Memory that jobs share.

use parking_lot::{Condvar, Mutex};

/// A number of bytes, lent out in parts.
pub struct MemoryBudget {
    limit: usize,
    lent: Mutex<usize>,
    returned: Condvar,
}

/// Part of a budget, returned when it is dropped.
pub struct MemoryReservation<'a> {
    budget: &'a MemoryBudget,
    bytes: usize,
}

impl MemoryBudget {
    pub fn new(limit: usize) -> Self {
        Self { limit, lent: Mutex::new(0), returned: Condvar::new() }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Waits until so much is free. Whoever needs more than there is gets all of it.
    pub fn borrow(&self, bytes: usize) -> MemoryReservation<'_> {
        let bytes = bytes.min(self.limit);
        let mut lent = self.lent.lock();
        self.returned.wait_while(&mut lent, |lent| bytes > self.limit - *lent);
        *lent += bytes;
        MemoryReservation { budget: self, bytes }
    }
}

impl Drop for MemoryReservation<'_> {
    fn drop(&mut self) {
        *self.budget.lent.lock() -= self.bytes;
        self.budget.returned.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
    use std::thread;

    use super::*;

    #[test]
    fn loans_never_exceed_the_limit_and_a_large_one_is_alone() {
        let (budget, in_use) = (&MemoryBudget::new(10), &AtomicUsize::new(0));
        thread::scope(|scope| {
            for bytes in [3, 4, 5, 6, 25] {
                scope.spawn(move || {
                    for _ in 0..200 {
                        let _loan = budget.borrow(bytes);
                        let others = in_use.fetch_add(bytes, SeqCst);
                        thread::yield_now();
                        in_use.fetch_sub(bytes, SeqCst);
                        assert!(others == 0 || others + bytes <= 10, "{bytes} beside {others}");
                    }
                });
            }
        });
        let _side_by_side = [budget.borrow(4), budget.borrow(6)];
    }
}
