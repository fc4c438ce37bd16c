//! How much of the host's memory this process may have.

use rustix::process::{Resource, getrlimit};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// Bytes of the host's memory, at one moment.
pub struct HostMemory {
    /// What can be allocated without swapping, within the limits of a container, a service or `ulimit`.
    pub free: usize,
    /// What this process holds already.
    resident: usize,
}

impl HostMemory {
    pub fn now() -> Self {
        let (Ok(mut system), Ok(pid)) = (System::new(), sysinfo::get_current_pid()) else {
            return Self { free: usize::MAX, resident: 0 };
        };
        system.refresh_memory();
        let wanted = ProcessRefreshKind::nothing().without_tasks().with_memory();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, wanted);
        let resident = system.process(pid).map_or(0, |process| process.memory());
        // A control group's page cache gives way, so only its processes' own memory counts.
        let in_group = system.process(pid).and_then(|process| process.cgroup_limits());
        let in_group = in_group.map(|limits| limits.total_memory.saturating_sub(limits.rss));
        let in_ulimit = [Resource::As, Resource::Data]
            .map(|resource| getrlimit(resource).current.map(|limit| limit.saturating_sub(resident)));
        let on_machine = (system.total_memory() > 0).then(|| system.available_memory());
        let free = [on_machine, in_group].into_iter().chain(in_ulimit).flatten().min().unwrap_or(u64::MAX);
        let [free, resident] = [free, resident].map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
        Self { free, resident }
    }

    /// The most that the process can hold in all. The allocator keeps what an earlier sequence has freed, so
    /// that counts as resident, and is there for the next.
    pub fn usable(&self) -> usize {
        self.free.saturating_add(self.resident)
    }
}

/// The bytes that can be allocated now.
pub fn free_memory() -> usize {
    HostMemory::now().free
}
